"""Still images, decoded no larger than they are needed, and mended where they are slightly damaged."""

import io
import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageFile

from fas.errors import FasError
from fas.media import heif, png
from fas.media.colour import Encoding
from fas.media.formats import HEAD, STILL_FORMATS, format_of
from fas.media.origins import Origin, origin_of, unreadable
from fas.media.pictures import as_shown, upright_size
from fas.threads import cpu_count

MAX_PIXELS = 178_956_970  # Pillow's own limit, which it applies from the header alone
MOST_LOST = 0.1  # of a picture's rows, for it to count as slightly damaged

DECODING_ERRORS = (
    *(OSError, EOFError, SyntaxError, ValueError, TypeError, LookupError, RuntimeError, OverflowError),
    *(struct.error, zlib.error, Image.DecompressionBombError),
)

_PNG_HEAD = 2**16  # bytes, in which its colour chunks are looked for
_JPEG_END = b"\xff\xd9"
_CUT_SHORT = "it is truncated or damaged, and too much of the picture is lost"


class Still:
    """`size` is that of the upright picture at full scale."""

    def __init__(self, name: str, picture: Image.Image) -> None:
        self.name = name
        self.size = picture.size
        self._pictures = {1: picture}  # by how many times smaller they are

    def picture(self, least_side: int | None = None) -> Image.Image:
        """The whole picture. Where that is quicker it comes smaller, but with no side under `least_side`."""
        return self._pictures[1]


class _Jpeg(Still):
    """Decoded on demand, since a JPEG gives a half, a quarter or an eighth of its size for less work."""

    def __init__(self, origin: Origin) -> None:
        self.name = origin.name
        self._pictures = {}
        with decoding(self.name):
            self._content = origin.read()
            self.size = upright_size(open_image(io.BytesIO(self._content), "JPEG"))

    def picture(self, least_side: int | None = None) -> Image.Image:
        most = min(self.size) // least_side if least_side else 1
        shrink = next((factor for factor in (8, 4, 2) if factor <= most), 1)
        if shrink not in self._pictures:
            with decoding(self.name):
                self._pictures[shrink] = as_shown(self._mended(shrink))
        return self._pictures[shrink]

    def _mended(self, shrink: int) -> Image.Image:
        with suppress(OSError):
            return self._decoded(self._content, shrink)
        image = self._decoded(self._content + _JPEG_END, shrink)  # what is missing comes grey
        if image.info.get("progressive"):
            # Each scan adds detail to the whole picture. One must have got to the finest detail of the brightness.
            enough = bool(re.search(rb"\xff\xda\0\x08\x01[\0\x01]..\x3f", self._content, re.DOTALL))
        else:
            # The rows that are lost are those that depend on what is put in their place.
            other = self._decoded(self._content + bytes(range(255)) + _JPEG_END, shrink)
            lost = ImageChops.difference(image, other).getbbox()
            enough = lost is None or lost[1] >= (1 - MOST_LOST) * image.height
        if not enough:
            raise unreadable(self.name, _CUT_SHORT)
        return image

    def _decoded(self, content: bytes, shrink: int) -> Image.Image:
        image = open_image(io.BytesIO(content), "JPEG")
        image.draft(None, (image.width // shrink, image.height // shrink))
        assert isinstance(image, ImageFile.ImageFile)
        image.decodermaxblock = len(content)  # in one piece, libjpeg stays on its fast path
        image.load()
        return image


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Turns the many errors that a bad image raises into one."""
    try:
        yield
    except FasError:
        raise
    except Image.UnidentifiedImageError:
        raise unreadable(name, "its header is truncated or damaged") from None
    except DECODING_ERRORS as error:
        raise unreadable(name, error) from None


def open_image(file: BinaryIO, kind: str) -> Image.Image:
    if kind == "AVIF":
        from PIL import AvifImagePlugin

        AvifImagePlugin.DEFAULT_MAX_THREADS = AvifImagePlugin.DEFAULT_MAX_THREADS or cpu_count()
    return Image.open(file, formats=[kind])


def stated_tags(origin: Origin, kind: str) -> tuple[Encoding | None, bytes | None]:
    """The colour encoding and the clean aperture, where Pillow does not read them."""
    if kind == "AVIF":
        return heif.avif_tags(origin)
    return png.stated_encoding(origin.read(_PNG_HEAD)) if kind == "PNG" else None, None


def open_still(origin: Origin, kind: str) -> Still:
    if kind == "JPEG":
        return _Jpeg(origin)
    with decoding(origin.name):
        if kind == "HEIF":
            return Still(origin.name, as_shown(*heif.read_heif(origin, MAX_PIXELS)))
        image = _loaded_png(origin) if kind == "PNG" else _loaded(origin, kind)
        return Still(origin.name, as_shown(image, *stated_tags(origin, kind)))


def _loaded(origin: Origin, kind: str) -> Image.Image:
    with origin.open() as file, decoding(origin.name):
        image = open_image(file, kind)
        if kind == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType) == 1:  # only a preview
            raise unreadable(origin.name, "it is a camera's raw file. Export it as JPEG")
        image.load()
        return image


def _loaded_png(origin: Origin) -> Image.Image:
    try:
        return _loaded(origin, "PNG")
    except FasError:
        content = png.mended(origin.read(), MOST_LOST, MAX_PIXELS)
        if content is None:
            raise
    return _loaded(Origin(origin.name, content), "PNG")


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """The picture of a file that must be a still, such as a crop."""
    origin = origin_of(path)
    kind = format_of(origin.read(HEAD))
    if kind not in STILL_FORMATS:
        raise unreadable(origin.name, "it is not an image in a known format")
    return open_still(origin, kind).picture()


def as_rgb(image: Image.Image) -> Image.Image:
    """The picture of an image that a caller opened or made."""
    with decoding("the image"):
        if not image.width or not image.height:
            raise ValueError("it has no pixels")
        return as_shown(image)


def model_input(crop: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """[H, W, 3] bytes. Training, evaluation and prediction all resize here."""
    return np.asarray(crop.resize(size[::-1], Image.Resampling.BILINEAR))

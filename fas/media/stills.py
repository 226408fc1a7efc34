"""Any still image as the upright 8-bit RGB picture that a viewer shows."""

import struct
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from fas.errors import FasError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif", ".avif")
UNREADABLE_SUFFIXES = (".heic", ".heif", ".dng")  # media all the same, so that they are reported and not overlooked
VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".mts", ".wmv", ".3gp", ".hdf5")

_T = Image.Transpose
_UPRIGHT = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE}
_UPRIGHT |= {6: _T.ROTATE_270, 7: _T.TRANSVERSE, 8: _T.ROTATE_90}


def is_video(path: str | Path) -> bool:
    return str(path).lower().endswith(VIDEO_SUFFIXES)


def is_media(path: str | Path) -> bool:
    return str(path).lower().endswith(IMAGE_SUFFIXES + UNREADABLE_SUFFIXES + VIDEO_SUFFIXES)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Like a viewer, and unlike ImageOps.exif_transpose, this does not give up a picture for a malformed tag."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, SyntaxError, ValueError, struct.error):
        return None


def as_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if (turn := _turn(image)) is not None:
        image = image.transpose(turn)
        image.info = {name: value for name, value in image.info.items() if name == "transparency"}  # turned once
    if image.mode == "F":
        raise FasError("a floating-point image has no defined range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGBA" if image.mode == "P" else "RGB").convert("RGB")


def read_image(path: str | Path) -> Image.Image:
    """Pillow refuses more than 178 million pixels, from the header alone."""
    try:
        with Image.open(path) as image:
            return as_rgb(image)
    except (OSError, SyntaxError, ValueError, struct.error, Image.DecompressionBombError) as error:
        reason = "it is not an image in a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise FasError(f"cannot read {path}: {getattr(error, 'strerror', None) or reason}") from error


def model_input(crop: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """[H, W, 3] bytes. Training, evaluation and prediction all resize here."""
    return np.asarray(crop.resize(size[::-1], Image.Resampling.BILINEAR))


class Still:
    def __init__(self, name: str, picture: Image.Image) -> None:
        self.name = name
        self.size = picture.size  # upright, at full scale
        self._picture = picture

    def picture(self, least_side: int | None = None) -> Image.Image:
        """The whole picture. With `least_side` it may come smaller, but its shorter side not under that."""
        return self._picture

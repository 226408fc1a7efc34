"""Opens whatever a caller has, by its content, as a still or as a clip."""

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from fas.errors import FasError
from fas.media.animations import Animation, is_animation
from fas.media.clips import Clip
from fas.media.formats import HEAD, STILL_FORMATS, VIDEO_FORMATS, format_at, format_of
from fas.media.hdf5 import Hdf5Clip
from fas.media.origins import Origin, origin_of, unreadable
from fas.media.stills import Still, as_rgb, open_still

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image.Image | np.ndarray


def open_media(source: Source, *, bgr: bool = False, threads: int = 0) -> Still | Clip:
    """`bgr` says that an array is in OpenCV's channel order. `threads` decode a video; 0 follows the number of CPUs."""
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3 or not source.size:
            raise FasError(f"an array must be uint8 of shape [H, W, 3], not {source.dtype} {list(source.shape)}")
        return Still("the array", Image.fromarray(source[:, :, ::-1] if bgr else source))
    if bgr:
        raise FasError("bgr=True describes an array; files and PIL images carry their own channel order")
    if isinstance(source, Image.Image):
        return Still("the image", as_rgb(source))

    origin = origin_of(source)
    head = origin.read(HEAD)
    if not head:
        raise unreadable(origin.name, "it is empty")
    kind = format_of(head)
    if kind in STILL_FORMATS:
        return Animation(origin, kind) if is_animation(origin, kind) else open_still(origin, kind)
    if kind == "HDF5":
        return Hdf5Clip(origin)
    if kind == "JPEG XL":
        raise unreadable(origin.name, "JPEG XL is not supported. Export it as JPEG or PNG")
    from fas.media.videos import Video  # FFmpeg takes a while to load

    return Video(origin, threads)  # also with no known signature: a recording may begin in the middle of a packet


def lasting(source: Source) -> Source:
    """The source as it is now, whatever its owner goes on to do with the array, the image or the file."""
    if isinstance(source, np.ndarray):
        return source.copy()
    if isinstance(source, Image.Image):
        return as_rgb(source).copy()
    if isinstance(source, str | os.PathLike):
        return source
    return origin_of(source).read()


def is_clip(path: str | os.PathLike[str]) -> bool:
    """By the file's header. False for one that cannot be read."""
    kind = format_at(Path(path))
    if kind in STILL_FORMATS:
        return is_animation(Origin(os.fspath(path)), kind)
    return kind in (*VIDEO_FORMATS, "HDF5")

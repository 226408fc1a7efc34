"""Opens whatever a caller has, as a still or as a clip."""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image

from fas.errors import FasError
from fas.media import video
from fas.media.clips import Clip
from fas.media.stills import Still, as_rgb, is_video, read_image

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image.Image | np.ndarray


class _Video(Clip):
    def __init__(self, name: str, threads: int) -> None:
        super().__init__(name)
        self.threads = threads

    def _read_times(self) -> np.ndarray:
        count = sum(1 for _ in video.pictures(self.name, self.threads))
        return np.arange(count + 1) / float(video.frame_rate(self.name))

    def _pictures(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        wanted = set(numbers)
        return ((n, make()) for n, make in enumerate(video.pictures(self.name, self.threads)) if n in wanted)


def open_media(source: Source, *, bgr: bool = False, threads: int = 0) -> Still | Clip:
    """`bgr` says that an array is in OpenCV's channel order. `threads` decode a video; 0 means one for each CPU."""
    if bgr and not isinstance(source, np.ndarray):
        raise FasError("bgr=True describes an array; files and PIL images carry their own channel order")
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3 or not source.size:
            raise FasError(f"an array must be uint8 of shape [H, W, 3], not {source.dtype} {list(source.shape)}")
        source = Image.fromarray(source[:, :, ::-1] if bgr else source)
    if isinstance(source, Image.Image):
        return Still("the image", as_rgb(source))
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        return _Video(path, threads) if is_video(path) else Still(path, read_image(path))
    content = source if isinstance(source, bytes | bytearray | memoryview) else source.read()
    return Still("the upload", read_image(io.BytesIO(content)))  # type: ignore[arg-type]

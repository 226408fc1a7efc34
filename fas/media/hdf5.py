"""WMCA's RGB files: a group for each frame, holding an `array` with its channels first."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from fas.errors import requiring_extra
from fas.media.clips import USUAL_DURATION, Clip, Timeline, require_within_limits
from fas.media.origins import Origin, unreadable
from fas.media.stills import decoding

_ELSEWHERE = "it refers to data elsewhere, which is never opened"


class Hdf5Clip(Clip):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin.name)
        self._origin = origin
        with self._opened() as file:
            require_within_limits(self.name, frames=len(file))
            self._names = [name for name in file if self._array(file, name) is not None]
        if not self._names:
            raise unreadable(self.name, "it holds no frames")
        self._names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        self.timeline = Timeline([USUAL_DURATION] * len(self._names))

    def _pictures(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        with self._opened() as file:
            for number in numbers:
                array = self._array(file, self._names[number])
                if array.is_virtual or array.external:
                    raise unreadable(self.name, _ELSEWHERE)
                if array.ndim != 3 or array.shape[0] != 3 or array.dtype != np.uint8 or not array.size:
                    raise unreadable(self.name, f"its frames are {array.dtype} {array.shape}, not the RGB release's")
                require_within_limits(self.name, pixels=array.size // 3)
                yield number, Image.fromarray(array[()].transpose(1, 2, 0))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with requiring_extra("hdf5", f"Reading {self.name}"):
            import h5py
        with self._origin.open() as raw, decoding(self.name), h5py.File(raw) as file:
            yield file

    def _array(self, file: Any, name: str) -> Any:
        """Each link is looked at before it is followed."""
        import h5py

        item = file
        for step in (name, "array"):
            link = item.get(step, getlink=True) if isinstance(item, h5py.Group) else None
            if link is None:
                return None
            if not isinstance(link, h5py.HardLink):
                raise unreadable(self.name, _ELSEWHERE)
            item = item[step]
        return item if isinstance(item, h5py.Dataset) else None

"""What every moving picture offers, whatever its format: frames spaced evenly in time, and others near them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image

from fas.errors import FasError

MAX_PIXELS = 8192 * 4320
MAX_FRAMES = 1_000_000


@dataclass(frozen=True)
class Frame:
    number: int  # its place among the frames that a player shows, from 0
    time: float  # in seconds from the first frame
    duration: float
    picture: Image.Image
    part: int = 0  # which of a clip's equal parts it was taken for


def evenly_spaced(total: int, count: int) -> list[int]:
    """The middles of `count` equal parts; every frame of a shorter clip."""
    count = min(total, count)
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


class Clip(ABC):
    """A video or an animation. It holds no open file: each pass over it opens and closes its own.

    `damage` is empty for a whole clip, and otherwise says what is wrong with it. Some damage shows only in
    decoding, so ask after the frames were read.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.damage = ""

    @abstractmethod
    def _read_times(self) -> np.ndarray:
        """When each frame starts and, after those, when the last one ends."""

    @abstractmethod
    def _pictures(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        """Those of the rising `numbers` that decode."""

    @cached_property
    def _times(self) -> np.ndarray:
        times = self._read_times()
        if len(times) < 2:
            raise FasError(f"cannot read {self.name}: no frame decodes")
        return times - times[0]

    @property
    def frame_count(self) -> int:
        return len(self._times) - 1

    def every(self) -> Iterator[Frame]:
        yield from self._frames(list(range(self.frame_count)))

    def spaced(self, count: int) -> Iterator[Frame]:
        """What is on the screen in the middle of each of `count` equally long parts.

        A steady clip with fewer frames has a part for each. Where the rate varies, a frame that stays on the
        screen for several parts comes once for each of them.
        """
        count = self._parts(count)
        yield from self._for_parts((self._number_at(2 * part + 1, 2 * count), part) for part in range(count))

    def second_look(self, count: int, parts: Iterable[int]) -> Iterator[Frame]:
        """Up to two more frames of each of these parts of `spaced(count)`, from its first and its last third."""
        count = self._parts(count)
        wanted: set[tuple[int, int]] = set()
        for part in parts:
            early, middle, late = (self._number_at(6 * part + sixth, 6 * count) for sixth in (1, 3, 5))
            wanted.update((number, part) for number in (early, late) if number != middle)
        yield from self._for_parts(sorted(wanted))

    def _for_parts(self, wanted: Iterable[tuple[int, int]]) -> Iterator[Frame]:
        parts = defaultdict(list)
        for number, part in wanted:
            parts[number].append(part)
        for frame in self._frames(sorted(parts)):
            yield from (replace(frame, part=part) for part in parts[frame.number])

    def _frames(self, numbers: list[int]) -> Iterator[Frame]:
        if not numbers:
            return
        decoded = 0
        for number, picture in self._pictures(numbers):
            decoded += 1
            start, end = self._times[number : number + 2].tolist()
            yield Frame(number, start, end - start, picture)
        if not decoded:
            raise FasError(f"cannot read {self.name}: no frame decodes")
        if decoded < len(numbers):
            self.damage = self.damage or "some of its frames do not decode"

    @cached_property
    def _is_steady(self) -> bool:
        """Whether each frame is within half a frame of its place at a constant rate. Containers round times."""
        steady = np.linspace(0, self._times[-1], len(self._times))
        return bool(np.abs(self._times - steady).max() <= steady[1] / 2) and self._durations_agree()

    def _durations_agree(self) -> bool:
        durations = np.diff(self._times)
        return bool(durations.max() <= 2 * np.median(durations))

    def _parts(self, count: int) -> int:
        return min(count, self.frame_count) if self._is_steady else count

    def _number_at(self, numerator: int, denominator: int) -> int:
        """The frame on the screen after that fraction of the clip."""
        if self._is_steady:
            return numerator * self.frame_count // denominator
        moment = self._times[-1] * numerator / denominator
        return int(np.searchsorted(self._times, moment, side="right")) - 1

    def _require_within_limits(self, pixels: int = 0, frames: int = 0) -> None:
        if pixels > MAX_PIXELS or frames > MAX_FRAMES:
            raise FasError(f"{self.name} is past the limit of 8192 x 4320 pixels or {MAX_FRAMES:,} frames")

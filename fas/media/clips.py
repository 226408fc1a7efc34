"""What every moving picture offers, whatever its format: frames spaced evenly in time, and others near them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fas.errors import FasError

MAX_PIXELS = 8192 * 4320
MAX_FRAMES = 1_000_000
USUAL_DURATION = 1 / 25  # of a frame, where nothing states one


@dataclass(frozen=True)
class Frame:
    number: int  # its place among the frames that a player shows, from 0
    time: float  # in seconds from the first frame
    duration: float
    picture: Image.Image
    part: int = 0  # which of a clip's equal parts it was taken for


class RetractedError(Exception):
    """The frames that were given in haste may not be those asked for. Drop them, and ask again without haste."""


def evenly_spaced(total: int, count: int) -> list[int]:
    """The middles of `count` equal parts; every frame of a shorter clip."""
    count = min(total, count)
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


def require_within_limits(name: str, pixels: int = 0, frames: int = 0) -> None:
    if pixels > MAX_PIXELS or frames > MAX_FRAMES:
        raise FasError(f"{name} is past the limit of 8192 x 4320 pixels or {MAX_FRAMES:,} frames")


class Timeline:
    """When each frame is on the screen."""

    def __init__(self, durations: Iterable[float]) -> None:
        self.times = np.cumsum([0.0, *durations])  # the last is the clip's end
        self.count = len(self.times) - 1
        even = np.linspace(0, self.times[-1], self.count + 1)
        # Containers round times, so a rate is steady if each frame is within half a frame of its place.
        self.is_steady = bool(np.abs(self.times - even).max() <= even[1] / 2)

    def parts(self, count: int) -> int:
        return min(count, self.count) if self.is_steady else count

    def number_at(self, numerator: int, denominator: int) -> int:
        """The frame on the screen after that fraction of the clip."""
        if self.is_steady:
            return numerator * self.count // denominator
        moment = self.times[-1] * numerator / denominator
        return int(np.searchsorted(self.times, moment, side="right")) - 1

    def frame(self, number: int, picture: Image.Image, part: int = 0) -> Frame:
        start, end = self.times[number : number + 2].tolist()
        return Frame(number, start, end - start, picture, part)


Wanted = dict[int, list[int]]  # frames' numbers, each with the parts that it is taken for
Plan = Callable[[Timeline], Wanted]


class Clip(ABC):
    """A video or an animation. It holds no open file: each pass over it opens and closes its own.

    `damage` is empty for a whole clip, and otherwise says what is wrong with it. Some damage shows only in
    decoding, so ask after the frames were read.
    """

    timeline: Timeline

    def __init__(self, name: str) -> None:
        self.name = name
        self.damage = ""

    @abstractmethod
    def _pictures(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        """The pictures of the rising `numbers`."""

    @property
    def frame_count(self) -> int:
        return self.timeline.count

    def every(self) -> Iterator[Frame]:
        for number, picture in self._pictures(list(range(self.frame_count))):
            yield self.timeline.frame(number, picture)

    def spaced(self, count: int, hasty: bool = False) -> Iterator[Frame]:
        """What is on the screen in the middle of each of `count` equally long parts.

        A steady clip with fewer frames has a part for each. Where the rate varies, a frame that stays on the
        screen for several parts comes once for each of them.

        `hasty` gives each frame as soon as it decodes, in any order, and may then raise a RetractedError.
        """

        def plan(timeline: Timeline) -> Wanted:
            wanted: Wanted = {}
            total = timeline.parts(count)
            for part in range(total):
                wanted.setdefault(timeline.number_at(2 * part + 1, 2 * total), []).append(part)
            return wanted

        return self._sample(plan, hasty)

    def second_look(self, count: int, parts: Iterable[int]) -> Iterator[Frame]:
        """Up to two more frames of each of these parts of `spaced(count)`, from its first and its last third."""
        chosen = set(parts)

        def plan(timeline: Timeline) -> Wanted:
            wanted: Wanted = {}
            total = timeline.parts(count)
            for part in sorted(chosen.intersection(range(total))):
                early, middle, late = (timeline.number_at(6 * part + sixth, 6 * total) for sixth in (1, 3, 5))
                for number in {early, late} - {middle}:
                    wanted.setdefault(number, []).append(part)
            return wanted

        return self._sample(plan)

    def _sample(self, plan: Plan, hasty: bool = False) -> Iterator[Frame]:
        if not plan(self.timeline):
            return
        if not hasty:
            self._prepare(plan)
        wanted = plan(self.timeline)
        pictures = self._hasty_pictures if hasty else self._pictures
        for number, picture in pictures(sorted(wanted)):
            for part in wanted[number]:
                yield self.timeline.frame(number, picture, part)

    def _hasty_pictures(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        return self._pictures(numbers)

    def _prepare(self, plan: Plan) -> None:  # noqa: B027
        """A format whose timeline is only a guess until it decodes corrects it here, before any frame is given."""

"""What a detector needs of a run or of an exported file."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fas.faces.boxes import Box
from fas.media.stills import Still
from fas.settings.crop import CropSettings, DecisionSettings


@dataclass(frozen=True)
class SeenFace:
    box: Box
    room: float
    material: Any  # whatever its scorer needs in order to give its margin


@dataclass(frozen=True)
class Seen:
    """A picture's usable faces, the largest first, or the reason why it has none."""

    faces: tuple[SeenFace, ...] = ()
    reason: str | None = None


class Scorer(ABC):
    """Works in two steps, so that pictures can be searched in threads and their faces scored in batches."""

    crop: CropSettings
    rules: DecisionSettings
    threshold: float
    batch: int  # pictures that are worth collecting
    searchers: int  # threads that are worth starting

    @abstractmethod
    def look(self, still: Still) -> Seen: ...

    @abstractmethod
    def margins(self, faces: Sequence[SeenFace]) -> list[float]: ...

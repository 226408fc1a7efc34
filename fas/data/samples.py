"""A sample: one image, video or crop, with its label and where it belongs."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from fas.errors import FasError
from fas.labels import NAMES
from fas.settings.crop import VIEWS, View

Person = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class StoredFace:
    room: float = math.inf  # in face boxes. Infinite where there is no context crop
    box_in_context: tuple[float, ...] = (0.0, 0.0, 1.0, 1.0)  # left, top, right and bottom, as shares of that crop

    @property
    def has_context(self) -> bool:
        return math.isfinite(self.room)


@dataclass(frozen=True, slots=True)
class Content:
    """What a frame shows, whatever its file is called."""

    file: int  # digest of the file that it was cut from
    pixels: int  # digest of its crop
    look: bytes  # thumbnails of the whole picture and of the crop, which a re-encoding hardly changes
    from_clip: bool = False


@dataclass(frozen=True, slots=True)
class Sample:
    path: str  # absolute
    label: int
    domain: str = ""
    video: str = ""
    subject: str = ""
    attack_type: str = ""
    instrument: str = ""  # a finer attack type, where a data set has one
    split: str = ""  # train, dev, test, or empty
    box: str = ""  # empty to detect the face; "whole" or "trim" for a ready crop; or a data set's box file
    source: str = ""  # of a crop: the file, and the frame, that it was cut from
    frame: str = ""

    # The rest are no columns of a manifest: opening a data set fills them in.
    _: KW_ONLY
    faces: tuple[StoredFace, ...] = (StoredFace(),)  # the largest first
    content: Content | None = None
    group: str = ""  # shared by recordings that are copies or near-identical
    damage: str = ""  # what is wrong with its video
    domain_is_guessed: bool = False  # from the manifest's name

    @property
    def origin(self) -> str:
        """The file that the pixels first came from."""
        return self.source or self.path

    @property
    def recording(self) -> tuple[str, ...]:
        """Frames of one video share this. A still image is a recording of its own."""
        return self.domain, self.subject, self.attack_type, self.instrument, self.video or self.origin

    @property
    def scene(self) -> tuple[str, ...]:
        """What counts as one recording, once copies and near-identical frames are joined."""
        return ("", self.group) if self.group else self.recording

    @property
    def person(self) -> Person:
        """What must not lie on both sides of a split. One subject may face several cameras."""
        return (self.subject,) if self.subject else self.scene

    def crop_path(self, view: View, face: int = 0) -> str:
        """Where a face has no context crop, its tight crop stands for every view."""
        return crop_path(self.path, view if self.faces[face].has_context else "face", face)

    def crop_paths(self) -> set[str]:
        return {self.crop_path(view, face) for view in VIEWS for face in range(len(self.faces))}


def crop_path(path: str, view: View, face: int) -> str:
    """The crops of a frame lie beside `path`, the tight crop of its largest face."""
    ending = (f"-face{face + 1}" if face else "") + ("-context" if view == "context" else "")
    return f"{path.removesuffix('.png')}{ending}.png" if ending else path


FIELDS = tuple(field.name for field in dataclasses.fields(Sample) if not field.kw_only)
_OPTIONAL = ("instrument", "box", "source", "frame")


def as_columns(samples: Sequence[Sample], relative_to: Path | None = None) -> dict[str, list[Any]]:
    """For `write_table`. Optional columns that are empty throughout are left out."""
    columns = {name: [getattr(sample, name) for sample in samples] for name in FIELDS}
    columns["label"] = [NAMES[label] for label in columns["label"]]
    if relative_to:
        columns["path"] = [path.removeprefix(f"{relative_to}/") for path in columns["path"]]
    return {name: column for name, column in columns.items() if name not in _OPTIONAL or any(column)}


def by_class(samples: Iterable[Sample]) -> str:
    labels = [sample.label for sample in samples]
    return f"{labels.count(0):,} bona fide and {labels.count(1):,} attack"


def listing(items: Sequence[str], most: int = 50) -> str:
    more = [f"... and {len(items) - most:,} more"] if len(items) > most else []
    return "".join(f"\n  {item}" for item in [*items[:most], *more])


def in_domain(samples: Sequence[Sample], domain: str) -> list[Sample]:
    if found := [sample for sample in samples if sample.domain == domain]:
        return found
    raise FasError(f"no domain is named {domain!r}. There are: {', '.join(sorted({s.domain for s in samples}))}")

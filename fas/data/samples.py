"""A sample: one image, video or crop, with its label and where it belongs."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fas.errors import FasError
from fas.labels import NAMES

Person = tuple[str, ...]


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

    @property
    def origin(self) -> str:
        """The file that the pixels first came from."""
        return self.source or self.path

    @property
    def recording(self) -> tuple[str, ...]:
        """Frames of one video share this. A still image is a recording of its own."""
        return self.domain, self.subject, self.video or self.origin

    @property
    def person(self) -> Person:
        """What must not lie on both sides of a split. One subject may face several cameras."""
        return (self.subject,) if self.subject else self.recording


FIELDS = tuple(field.name for field in dataclasses.fields(Sample))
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

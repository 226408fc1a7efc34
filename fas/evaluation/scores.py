"""Scores with their labels, and which of them belong together."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fas.errors import FasError
from fas.labels import one_spelling
from fas.settings.source import Level

# Rows are one recording when all of these agree: a print and a replay may both be named "1".
RECORDING = ("video", "domain", "subject", "attack_type", "instrument")


def numbered(keys: Sequence[Any]) -> np.ndarray:
    """A number for each key, the same for equal keys, in order of first appearance."""
    numbers: dict[Any, int] = defaultdict(itertools.count().__next__)
    return np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))


@dataclass(frozen=True)
class Scores:
    """A high score means attack, and NaN a failure to acquire.

    Args:
        labels: 0 for bona fide and 1 for attack.
        columns: any of a manifest's text columns, such as video, subject and attack_type. Rows with one
            `group` are near-identical: they are scored apart, but are one piece of evidence.
        negated: the file had it the other way round, as bob's do, and these are its scores negated.
    """

    labels: np.ndarray
    values: np.ndarray
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    negated: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", np.asarray(self.labels))
        object.__setattr__(self, "values", np.asarray(self.values, np.float64))
        lengths = {len(self.labels), len(self.values), *map(len, self.columns.values())}
        if self.labels.ndim != 1 or self.values.ndim != 1 or len(lengths) > 1 or not np.isin(self.labels, (0, 1)).all():
            raise FasError("scores need one value for each label, and labels of 0 (bona fide) or 1 (attack)")

    def column(self, name: str) -> Sequence[str]:
        return self.columns[name] if name in self.columns else [""] * len(self.labels)

    def rows(self, index: np.ndarray, values: np.ndarray | None = None) -> "Scores":
        places = index.tolist()
        columns = {name: [column[i] for i in places] for name, column in self.columns.items()}
        return Scores(self.labels[index], self.values[index] if values is None else values, columns, self.negated)

    def recordings(self) -> np.ndarray:
        """Each row's video, as a number. A row with no video is one of its own."""
        if not any(self.column("video")):
            return np.arange(len(self.labels))
        columns = [self.columns[name] for name in RECORDING if any(self.columns.get(name, ()))]
        names = one_spelling(list(map("\0".join, zip(*columns, strict=True))))
        videos = self.column("video")
        return numbered(names if all(videos) else [name if videos[row] else row for row, name in enumerate(names)])

    def people(self) -> np.ndarray:
        """Each row's independent source, as a number. Rows that share a subject, a video or a group have one."""
        people = self.recordings()
        if any(self.column("subject")):
            pairs = zip(one_spelling(self.column("subject")), people.tolist(), strict=True)
            people = numbered([subject or video for subject, video in pairs])
        if any(self.column("group")):
            groups = numbered([group or row for row, group in enumerate(self.column("group"))])
            people = _joined(people, groups)
        return people

    def at(self, level: Level) -> "Scores":
        """At video level, the mean of each video's frames that have a score."""
        if level == "frame" or not any(self.column("video")):
            return self
        videos = self.recordings()
        first = np.unique(videos, return_index=True)[1]
        mixed = self.labels != self.labels[first][videos]
        if mixed.any():
            name = self.column("video")[mixed.argmax()]
            raise FasError(f"video {name!r} has both labels. Give each recording a name of its own")
        scored = ~np.isnan(self.values)
        totals = np.bincount(videos, np.where(scored, self.values, 0))
        with np.errstate(invalid="ignore"):
            return self.rows(first, totals / np.bincount(videos, scored))


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Numbers the rows so that two which share a number in either numbering share one here."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    offset = first.max() + 1
    nodes = offset + second.max() + 1
    links = coo_array((np.ones(len(first)), (first, offset + second)), shape=(nodes, nodes))
    return connected_components(links, directed=False)[1][first]

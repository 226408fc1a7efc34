"""Scores with their labels, and the files that hold them: ours, and bob's."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fas.errors import FasError
from fas.labels import ATTACK, BONAFIDE, NAMES, name_key
from fas.settings.source import Level
from fas.tables import Table, read_table, write_table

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
        from_bob: the file had it the other way round, and these are its scores negated.
    """

    labels: np.ndarray
    values: np.ndarray
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    from_bob: bool = False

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
        return Scores(self.labels[index], self.values[index] if values is None else values, columns, self.from_bob)

    def recordings(self) -> np.ndarray:
        """Each row's video, as a number. A row with no video is one of its own."""
        if not any(self.column("video")):
            return np.arange(len(self.labels))
        columns = [self.columns[name] for name in RECORDING if any(self.columns.get(name, ()))]
        names = zip(*columns, strict=True)
        return numbered([name_key("\0".join(name)) if name[0] else row for row, name in enumerate(names)])

    def people(self) -> np.ndarray:
        """Each row's independent source, as a number. Rows that share a subject, a video or a group have one."""
        people = self.recordings()
        if any(self.column("subject")):
            pairs = zip(self.column("subject"), people.tolist(), strict=True)
            people = numbered([name_key(subject) or video for subject, video in pairs])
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


_NO_SCORE = ("", "nan", "na", "n/a", "#n/a", "none", "null")


def _values(table: Table) -> np.ndarray:
    def number(text: str) -> float:
        if text.lower() in _NO_SCORE:
            return math.nan
        try:  # a comma can only be a decimal one here: no score needs a thousands separator
            return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-").removesuffix("%")) / (
                100 if text[-1] == "%" else 1
            )
        except ValueError:
            raise ValueError(f"the score {text!r} is not a number") from None

    try:
        values = np.array(table.column("score"), np.float64)
    except ValueError:
        values = np.array(table.translate("score", number))
    if np.isinf(values).any():
        raise table.error(int(np.isinf(values).argmax()), "the score is infinite")
    return values


def _bob_label(text: str) -> int:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"is_bonafide must be True or False, not {text!r}")
    return BONAFIDE if text.lower() == "true" else ATTACK


def read_scores(path: Path | str, bonafide_label: int | None = None) -> Scores:
    """A CSV with `label` and `score`; or bob's, which its `is_bonafide` column gives away."""
    table = read_table(Path(path), ("label", "score"), ("is_bonafide", "score"))
    columns = {name: column for name, column in table.columns.items() if name not in ("label", "score")}
    if "is_bonafide" not in columns:
        columns["attack_type"] = table.attack_types(table.column("attack_type"))
        return Scores(np.array(table.labels(bonafide_label)), _values(table), columns)
    names = {"subject": "claimed_id", "path": "test_label", "video": "video_key"}
    columns |= {ours: columns[theirs] for ours, theirs in names.items() if theirs in columns}
    return Scores(np.array(table.translate("is_bonafide", _bob_label)), -_values(table), columns, from_bob=True)


def write_scores(path: Path | str, scores: Scores, bob: bool = False, kind: str = "score file") -> None:
    """In bob's form a high score means bona fide, so the scores are negated, which loses no digit."""
    if bob:
        attacks = scores.labels.tolist()
        kinds = [
            (kind or "attack") if attack else ""
            for kind, attack in zip(scores.column("attack_type"), attacks, strict=True)
        ]
        write_table(
            Path(path),
            {
                "claimed_id": scores.column("subject"),
                "test_label": scores.column("path"),
                "is_bonafide": [not a for a in attacks],
                "attack_type": kinds,
                "score": (-scores.values).tolist(),
                "video_key": scores.recordings().tolist(),
            },
            kind,
        )
        return
    columns = {"path": scores.column("path"), "label": [NAMES[label] for label in scores.labels.tolist()]}
    write_table(Path(path), {**columns, **scores.columns, "score": scores.values.tolist()}, kind)

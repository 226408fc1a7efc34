"""Compares two sets of runs on the recordings that both were tested on, which takes out the recordings' own spread."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from fas.evaluation.scores import RECORDING, Scores
from fas.evaluation.uncertainty import TAIL, Interval, percentiles, resampled
from fas.labels import ATTACK, BONAFIDE, name_key
from fas.settings.source import Level


@dataclass(frozen=True)
class Outcomes:
    """For each recording or frame of a fold, the share of an entry's seeds that were wrong on it."""

    keys: list[Hashable]  # what each is, in terms that another run shares
    labels: np.ndarray
    people: np.ndarray
    wrong: np.ndarray


@dataclass(frozen=True)
class Difference:
    """One entry less its baseline."""

    pairs: int
    better: int  # of those, on how many the entry is wrong less often
    worse: int
    hter: float | None
    interval: Interval | None


def file_names(scores: Scores) -> list[str]:
    """Each row's original file, below the folder that holds them all, so that moving the data changes nothing."""
    paths = [source or path for source, path in zip(scores.column("source"), scores.column("path"), strict=True)]
    folder = os.path.commonpath({f"/{path}".rpartition("/")[0] or "/" for path in paths}).rstrip("/")
    return [f"/{path.lstrip('/')}".removeprefix(folder) for path in paths]


def row_keys(scores: Scores, level: Level) -> list[Hashable]:
    """A lone domain is left out, since it may be no more than its manifest's name."""
    names = [name for name in RECORDING if name != "domain" or len(set(scores.column(name))) > 1]
    recordings = zip(*map(scores.column, names), strict=True)
    rows = zip(scores.labels.tolist(), recordings, file_names(scores), scores.column("frame"), strict=True)
    keys: list[Hashable] = []
    repeats: Counter[Hashable] = Counter()  # a frame that is held for long is judged several times
    for label, recording, file, frame in rows:
        is_video = level == "video" and recording[0]
        key = (label, name_key("\0".join(recording)), *(() if is_video else (file, frame)))
        keys.append((*key, repeats[key]))
        repeats[key] += 1
    return keys


def outcomes(seeds: Sequence[Scores], thresholds: Sequence[float], level: Level) -> Outcomes:
    """Of the rows that every seed has a score for."""
    verdicts = []
    for scores, threshold in zip(seeds, thresholds, strict=True):
        wrong = ((scores.values >= threshold) != scores.labels).tolist()
        keys = row_keys(scores, level)
        verdicts.append({keys[row]: wrong[row] for row in np.flatnonzero(~np.isnan(scores.values))})
    first = seeds[0]
    keys = row_keys(first, level)
    rows = [row for row, key in enumerate(keys) if all(key in each for each in verdicts)]
    shares = [sum(each[keys[row]] for each in verdicts) / len(verdicts) for row in rows]
    return Outcomes([keys[row] for row in rows], first.labels[rows], first.people()[rows], np.array(shares))


def difference(entry: Outcomes, baseline: Outcomes, resamples: int) -> Difference:
    """The interval resamples people, and is widened as `fas.evaluation.intervals` is. It holds the seeds fixed."""
    theirs = dict(zip(baseline.keys, baseline.wrong.tolist(), strict=True))
    rows = [row for row, key in enumerate(entry.keys) if key in theirs]
    change = entry.wrong[rows] - np.array([theirs[entry.keys[row]] for row in rows])
    classes = [entry.labels[rows] == label for label in (BONAFIDE, ATTACK)]
    people = np.unique(entry.people[rows], return_inverse=True)[1]

    def hter(weights: np.ndarray) -> float:
        with np.errstate(invalid="ignore"):
            return float(sum(weights[own] @ change[own] / weights[own].sum() for own in classes) / 2)

    observed = interval = None
    if all(own.any() for own in classes):
        observed = hter(np.ones(len(rows)))
        bounds = percentiles(list(map(hter, resampled(people, resamples)))) if people.any() else None
        if bounds:
            unseen = sum(1 - TAIL ** (1 / len(np.unique(people[own]))) for own in classes) / 2
            known = observed * (1 - unseen)
            interval = min(bounds[0], known - unseen), max(bounds[1], known + unseen)
    return Difference(len(rows), int((change < -1e-9).sum()), int((change > 1e-9).sum()), observed, interval)

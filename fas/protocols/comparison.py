"""One table of several runs or protocols: each one's figures over its seeds, and its paired difference."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fas.evaluation import Metrics, Scores, measure
from fas.protocols.entries import Entry, Trial
from fas.protocols.pairing import Difference, Outcomes, difference, outcomes, row_keys
from fas.protocols.typeset import as_latex, as_markdown, deviation, mean, mean_and_spread
from fas.runs.scoring import at_level
from fas.settings.fields import differences
from fas.settings.source import Level

FIGURES = ("hter", "apcer", "bpcer", "acer", "eer", "auc")
MEAN = "Mean"


@dataclass(frozen=True)
class Line:
    """One entry on one fold. The first entry on a fold is the baseline of the others."""

    fold: str
    entry: str
    scores: list[Scores]  # for each seed, at the comparison's level
    metrics: list[Metrics]
    baseline: str = ""
    difference: Difference | None = None
    same_population: bool = True  # as its baseline

    def figure(self, name: str) -> list[float | None]:
        return [getattr(metrics, name) for metrics in self.metrics]


@dataclass(frozen=True)
class Comparison:
    level: Level
    lines: list[Line]
    means: dict[str, dict[str, list[float | None]]]  # entry -> figure -> each seed's mean over several folds
    warnings: list[str]  # why the figures may not be comparable, or may be too good
    descriptions: list[str]  # of each entry

    def caption(self) -> str:
        return (
            f"Percent, by {self.level}, at each run's own threshold: mean ± deviation over seeds. The difference in "
            f"HTER is from the fold's first entry, paired on the {self.level}s that both scored; under zero is better. "
            "Its 95% interval covers the choice of people or recordings, not of seeds."
        )

    def rows(self) -> list[list[str]]:
        others = FIGURES[1:]
        paired = ["HTER difference", "95% interval", "Better / worse / paired"]
        rows = [["Tested on", "Entry", "Seeds", "HTER", *paired, *map(str.upper, others), "Bona fide / attack"]]
        for line in self.lines:
            hter, *figures = (mean_and_spread(line.figure(name)) for name in FIGURES)
            counts = f"{line.metrics[0].bonafide:,} / {line.metrics[0].attacks:,}"
            counts += "" if line.same_population else " (differs)"
            seeds = str(len(line.metrics))
            rows.append([line.fold, line.entry, seeds, hter, *_paired(line.difference), *figures, counts])
        for entry, means in self.means.items():
            hter, *figures = (mean_and_spread(means[name]) for name in FIGURES)
            rows.append([MEAN, entry, str(len(means["hter"])), hter, *_paired(None), *figures, ""])
        return rows

    def markdown(self) -> str:
        return as_markdown(self.caption(), self.rows(), self.warnings + self.descriptions)

    def latex(self) -> str:
        return as_latex(" ".join([self.caption(), *self.warnings]), self.rows(), ends_with_mean=False)

    def columns(self) -> dict[str, list[Any]]:
        """The table as numbers, in percent, for a CSV file."""
        records = []
        for line in self.lines:
            record = self._record(line.fold, line.entry, {name: line.figure(name) for name in FIGURES})
            record |= {"bonafide": line.metrics[0].bonafide, "attacks": line.metrics[0].attacks}
            if paired := line.difference:
                low, high = paired.interval or (None, None)
                record |= {"baseline": line.baseline, "same_population": line.same_population}
                record |= {"hter_difference": _percent(paired.hter)}
                record |= {"difference_low": _percent(low), "difference_high": _percent(high)}
                record |= {"better": paired.better, "worse": paired.worse, "paired": paired.pairs}
            records.append(record)
        records += [self._record(MEAN, entry, seeds) for entry, seeds in self.means.items()]
        names = dict.fromkeys(name for record in records for name in record)
        return {name: [record.get(name) for record in records] for name in names}

    def _record(self, fold: str, entry: str, seeds: dict[str, list[float | None]]) -> dict[str, Any]:
        record: dict[str, Any] = {"fold": fold, "entry": entry, "level": self.level, "seeds": len(seeds["hter"])}
        for name, values in seeds.items():
            record |= {name: _percent(mean(values)), f"{name}_deviation": _percent(deviation(values))}
        return record


def _percent(fraction: float | None) -> float | None:
    return None if fraction is None else 100 * fraction


def _paired(paired: Difference | None) -> list[str]:
    if paired is None:
        return ["", "", ""]
    interval = ""
    if paired.interval:  # rounded outwards
        low, high = paired.interval
        interval = f"{math.floor(1e4 * low) / 100:+.2f} to {math.ceil(1e4 * high) / 100:+.2f}"
    hter = "undefined" if paired.hter is None else f"{100 * paired.hter:+.2f}"
    return [hter, interval, f"{paired.better:,} / {paired.worse:,} / {paired.pairs:,}"]


@dataclass(frozen=True)
class _Tested:
    entry: Entry
    scores: list[Scores]
    metrics: list[Metrics]
    outcomes: Outcomes
    frames: list[frozenset[Hashable]]  # that each seed scored
    files: frozenset[int] | None

    def has_population_of(self, other: "_Tested") -> bool:
        same_files = self.files is None or other.files is None or self.files == other.files
        return same_files and self.frames[0] == other.frames[0]

    def can_pair_with(self, other: "_Tested") -> bool:
        """Two sets with no picture in common may still use the same names."""
        return self.files is None or other.files is None or not self.files.isdisjoint(other.files)


def _tested(entry: Entry, trials: list[Trial], level: Level) -> _Tested:
    scores = [at_level(trial.frames, level, trial.decision) for trial in trials]
    thresholds = [trial.threshold for trial in trials]
    frames = []
    for trial in trials:
        keys = row_keys(trial.frames, "frame")
        frames.append(frozenset(keys[row] for row in np.flatnonzero(~np.isnan(trial.frames.values))))
    metrics = list(map(measure, scores, thresholds))
    return _Tested(entry, scores, metrics, outcomes(scores, thresholds, level), frames, trials[0].files)


def compare_entries(entries: Sequence[Entry], level: Level | None, resamples: int) -> Comparison:
    trials = [trial for entry in entries for seeds in entry.folds.values() for trial in seeds]
    level = level or entries[0].level
    if not any(any(trial.frames.column("video")) for trial in trials):
        level = "frame"
    folds: dict[str, list[_Tested]] = defaultdict(list)
    means = {}
    for entry in entries:
        own = [_tested(entry, seeds, level) for seeds in entry.folds.values()]
        for name, tested in zip(entry.folds, own, strict=True):
            alike = (fold for fold, members in folds.items() if _is_renamed(tested, members))
            folds[name if name in folds else next(alike, name)].append(tested)
        if len(own) > 1 and (over_folds := _over_folds(entry, own)):
            means[entry.name] = over_folds
    lines = []
    warnings = []
    for fold, members in folds.items():
        for tested in members:
            line = _line(fold, tested, members[0], resamples)
            lines.append(line)
            if line.difference and not line.same_population:
                warnings.append(_how_they_differ(fold, members[0], tested, line.difference.pairs, level))
            if len(set(tested.frames)) > 1:
                warnings.append(f"The populations differ between the seeds of {tested.entry.name} on {fold}.")
        if absent := [entry.name for entry in entries if all(entry is not each.entry for each in members)]:
            warnings.append(f"The populations differ: {fold} has no result of {', '.join(absent)}.")
    for entry in entries:
        caveats = ((fold, caveat) for fold, seeds in entry.folds.items() for trial in seeds for caveat in trial.caveats)
        warnings += [f"{entry.name} on {fold}: {caveat}." for fold, caveat in dict.fromkeys(caveats)]
    return Comparison(level, lines, means, warnings, [_describe(entry, entries[0]) for entry in entries])


def _line(fold: str, tested: _Tested, baseline: _Tested, resamples: int) -> Line:
    line = Line(fold, tested.entry.name, tested.scores, tested.metrics)
    if tested is baseline:
        return line
    paired = Difference(pairs=0, better=0, worse=0, hter=None, interval=None)
    if tested.can_pair_with(baseline):
        paired = difference(tested.outcomes, baseline.outcomes, resamples)
    return replace(
        line, baseline=baseline.entry.name, difference=paired, same_population=tested.has_population_of(baseline)
    )


def _is_renamed(tested: _Tested, members: list[_Tested]) -> bool:
    """Whether it is these other entries' fold under another name."""
    return tested.has_population_of(members[0]) and all(each.entry is not tested.entry for each in members)


def _over_folds(entry: Entry, folds: list[_Tested]) -> dict[str, list[float | None]]:
    """For each seed that has run on every fold, the mean of each figure."""
    by_seed = [
        {trial.seed: metrics for trial, metrics in zip(trials, tested.metrics, strict=True)}
        for trials, tested in zip(entry.folds.values(), folds, strict=True)
    ]
    seeds = [seed for seed in by_seed[0] if all(seed in fold for fold in by_seed)]
    if not seeds:
        return {}
    return {name: [mean([getattr(fold[seed], name) for fold in by_seed]) for seed in seeds] for name in FIGURES}


def _how_they_differ(fold: str, baseline: _Tested, other: _Tested, pairs: int, level: Level) -> str:
    ours = len(other.outcomes.keys)
    theirs = len(baseline.outcomes.keys)
    start = f"The populations differ on {fold}: {other.entry.name}"
    if ours == theirs == pairs:
        return f"{start} and {baseline.entry.name} scored {level}s of the same names, but other files or frames."
    return (
        f"{start} scored {ours:,} {level}s and {baseline.entry.name} {theirs:,}, of which {pairs:,} are shared. "
        "Only the paired difference compares like with like."
    )


def _describe(entry: Entry, first: Entry) -> str:
    sources = dict.fromkeys(trial.threshold_source for seeds in entry.folds.values() for trial in seeds)
    text = f"{entry.name} is {entry.model}. Threshold: {'; '.join(sources)}."
    if changed := differences(entry.settings, first.settings):
        text += f" Against {first.name}: {'; '.join(changed)}."
    return text

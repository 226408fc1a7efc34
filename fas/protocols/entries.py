"""Finds what `fas compare` compares: entries, each of which has runs of several seeds on one fold or more."""

import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fas.errors import FasError
from fas.evaluation import Scores
from fas.files import read_text
from fas.progress import log
from fas.protocols.folds import PROTOCOLS
from fas.runs.checkpoint import Checkpoint
from fas.runs.findings import Findings, stored_findings
from fas.runs.folder import MODEL, TARGET_SCORES, VALIDATION_SCORES
from fas.settings.crop import DecisionSettings
from fas.settings.source import Level

# Two runs that differ only in these are two seeds of one experiment.
_INCIDENTAL = ("seed", "kernels", "device", "workers", "checkpointing", "tensorboard", "weights")

Scorer = Callable[[Checkpoint], Findings]


@dataclass(frozen=True)
class Trial:
    """One run's scores on one fold."""

    seed: int
    threshold: float
    threshold_source: str
    decision: DecisionSettings
    frames: Scores
    files: frozenset[int] | None  # their digests, if known
    caveats: list[str]


@dataclass
class Entry:
    name: str
    model: str
    settings: dict[str, Any]  # all that shapes its runs, but the seed
    level: Level = "video"  # that its protocol reports
    folds: dict[str, list[Trial]] = field(default_factory=dict)


def find_entries(paths: Sequence[Path], scorer: Scorer | None) -> list[Entry]:
    """An entry for each protocol folder, and for each set of runs that differ only in their seeds.

    Args:
        scorer: scores a run on new data. Without it, each run's stored scores of its target are read.
    """
    if len({path.resolve() for path in paths}) < len(paths):
        raise FasError("the same run or protocol is given twice")
    entries = []
    alone: dict[str, list[Entry]] = {}
    for path, name in zip(paths, _short_names(paths), strict=True):
        if (path / "protocol.json").is_file():
            entries.append(_protocol(path, name, scorer))
            continue
        checkpoint = Checkpoint.read(path)
        trial = _trial(checkpoint, scorer)
        fold = ", ".join(sorted(set(trial.frames.column("domain"))))
        alike = alone.setdefault(_experiment(checkpoint, fold), [])
        entry = next((each for each in alike if all(trial.seed != other.seed for other in each.folds[fold])), None)
        if entry is None:
            entry = _entry(name, checkpoint)
            alike.append(entry)
            entries.append(entry)
        else:
            entry.name += f" + {name}"
        entry.folds.setdefault(fold, []).append(trial)
    return entries


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The folders' names, with as much above them as tells them apart."""
    whole = [Path(os.path.normpath(path.absolute())) for path in paths]
    whole = [path.parent if path.name == MODEL else path for path in whole]
    names = [path.name for path in whole]
    if len(set(names)) == len(names):
        return names
    return [str(path.relative_to(os.path.commonpath([path.parent for path in whole]))) for path in whole]


def _entry(name: str, checkpoint: Checkpoint) -> Entry:
    chosen = checkpoint.settings
    settings = {key: value for key, value in dataclasses.asdict(chosen).items() if key not in _INCIDENTAL}
    settings |= {"crop": dataclasses.asdict(checkpoint.crop), "adapted": checkpoint.adapted}
    return Entry(name, chosen.description, settings)


def _experiment(checkpoint: Checkpoint, fold: str) -> str:
    """Equal for runs with the same settings, learned from the same pictures, whichever of them validated."""
    digests = [values for name, values in checkpoint.seen.items() if name.endswith("/content")]
    pictures = hash(np.unique(np.concatenate(digests)).tobytes()) if digests else None
    return repr((_entry("", checkpoint).settings, checkpoint.domains, checkpoint.threshold_source, pictures, fold))


def _stored(checkpoint: Checkpoint) -> Findings:
    assert checkpoint.path
    folder = checkpoint.path.parent
    if (folder / TARGET_SCORES).is_file():
        return stored_findings(checkpoint, folder / TARGET_SCORES)
    if not (folder / VALIDATION_SCORES).is_file():
        raise FasError(f"{folder} has no scores of a target or a test split. Name the data to compare on with --data")
    found = stored_findings(checkpoint, folder / VALIDATION_SCORES, check=False)
    caveat = "It has no test data, so these are its validation figures, which are too good. Name new data with --data"
    return dataclasses.replace(found, caveats=[caveat])


def _trial(checkpoint: Checkpoint, scorer: Scorer | None) -> Trial:
    found = scorer(checkpoint) if scorer else _stored(checkpoint)
    return Trial(
        seed=checkpoint.settings.seed,
        threshold=checkpoint.threshold,
        threshold_source=checkpoint.threshold_source,
        decision=checkpoint.settings.decision,
        frames=found.scores,
        files=found.files(),
        caveats=found.caveats,
    )


def _protocol(folder: Path, name: str, scorer: Scorer | None) -> Entry:
    if scorer:
        raise FasError(f"{folder} is a protocol, whose folds have their own test data. --data is for runs")
    try:
        title = str(json.loads(read_text(folder / "protocol.json"))["protocol"])
    except (json.JSONDecodeError, KeyError, TypeError):
        raise FasError(f"{folder / 'protocol.json'} was not written by fas") from None
    entry = None
    for run in sorted(folder.glob("*/seed-*/")):
        if not (run / TARGET_SCORES).is_file():
            log.warning(f"{run} is not finished, and is left out")
            continue
        checkpoint = Checkpoint.read(run)
        entry = entry or _entry(name, checkpoint)
        entry.folds.setdefault(run.parent.name, []).append(_trial(checkpoint, None))
    if entry is None:
        raise FasError(f"{folder} has no finished run. Repeat `fas protocol` to go on")
    entry.settings["protocol"] = title
    if protocol := PROTOCOLS.get(title.partition("+")[0]):
        entry.level = protocol.level
    return entry

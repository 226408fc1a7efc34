"""The files that hold scores: ours, other people's, and bob's two forms."""

import math
import os
from pathlib import Path

import numpy as np

from fas.data.samples import FIELDS
from fas.errors import FasError
from fas.evaluation.metrics import eer_threshold
from fas.evaluation.scores import Scores
from fas.evaluation.summary import Evaluation, summarise
from fas.labels import ATTACK, BONAFIDE, NAMES, parse_split
from fas.progress import log
from fas.settings.source import Level, Polarity, Split
from fas.tables import Table, read_table, write_table

MOST_WITH_INTERVALS = 100_000

_USED = (*FIELDS, "score", "group", "damage")
_BOB_LIST = ("subject", "real_id", "path", "score")  # with no header; bob calls the first claimed_id
_NO_SCORE = ("", "nan", "na", "n/a", "#n/a", "none", "null")

File = str | os.PathLike[str]


def read_scores(path: File, bonafide_label: int | None = None, high: Polarity | None = None) -> Scores:
    """Every row of a table with `label` and `score`, or of a file of bob's.

    Args:
        high: what a high score means. By default attack, and in bob's files bona fide.
    """
    return _read(Path(path), bonafide_label, high)[0]


def write_scores(path: File, scores: Scores, bob: bool = False, kind: str = "score file") -> None:
    """In bob's form a high score means bona fide, so the scores are negated, which loses no digit."""
    labels = scores.labels.tolist()
    if not bob:
        first = {"path": scores.column("path"), "label": [NAMES[label] for label in labels]}
        write_table(Path(path), {**first, **scores.columns, "score": scores.values.tolist()}, kind)
        return
    types = zip(scores.column("attack_type"), labels, strict=True)
    columns = {
        "claimed_id": scores.column("subject"),
        "test_label": scores.column("path"),
        "is_bonafide": [label == BONAFIDE for label in labels],
        "attack_type": [(name or "attack") if label == ATTACK else "" for name, label in types],
        "score": (-scores.values).tolist(),
        "video_key": scores.recordings().tolist(),
    }
    if any(scores.column("group")):
        columns["group"] = scores.column("group")
    write_table(Path(path), columns, kind)


def summarise_file(
    path: File,
    threshold: float | None = None,
    *,
    dev: File | None = None,
    level: Level = "video",
    split: Split | None = None,
    species: str = "attack_type",
    resamples: int | None = None,
    bonafide_label: int | None = None,
    high: Polarity | None = None,
) -> Evaluation:
    """What `fas metrics` prints. A video's score is the mean of its frames'."""
    if threshold is not None and (dev or not math.isfinite(threshold)):
        raise FasError("--threshold takes a finite number, and cannot go with --dev")
    scores, from_bob = _read(Path(path), bonafide_label, high)
    scores = _one_split(scores, path, split, usual=("test", "dev"))
    if dev:
        development = _one_split(read_scores(dev, bonafide_label, high), dev, None, usual=("dev",))
        if development.negated != scores.negated:
            raise FasError(f"only one of {path} and {dev} is in bob's form, so their scores point opposite ways")
        threshold = eer_threshold(development.at(level))
        if threshold is None:
            raise FasError(f"{dev} has no EER threshold: it needs both classes, and scores that differ")
    else:
        if threshold is None and not from_bob and _are_probabilities(scores):
            threshold = 0.5
        if threshold is None:
            log.info("These scores are not probabilities, so the rates at a threshold need --threshold or --dev")
        elif scores.negated:  # as in bob, a score that equals the threshold is accepted
            threshold = math.nextafter(-threshold, math.inf)
    if resamples is None and len(scores.values) > MOST_WITH_INTERVALS:
        log.info("Intervals take a while for so many scores. Ask for them with --resamples 1000")
        resamples = 0
    found = summarise(scores.at(level), threshold, level, species, 1000 if resamples is None else resamples)
    if found.auc is not None and found.auc < 0.5:
        other = "attack" if scores.negated else "bonafide"
        log.warning(
            f"{path}: the AUC is under 50%, so the polarity looks reversed. If a high score means {other} here, "
            f"pass --high {other}" + ("" if bonafide_label is None else ", or check --bonafide-label")
        )
    return found


def _are_probabilities(scores: Scores) -> bool:
    values = -scores.values if scores.negated else scores.values
    return not ((values < 0) | (values > 1)).any()


def _one_split(scores: Scores, path: File, split: Split | None, usual: tuple[Split, ...]) -> Scores:
    """The rows of `split`. By default, of several splits, those of the first `usual` one that is there."""
    column = scores.column("split")
    present = set(column)
    names = ", ".join(sorted(name or "none" for name in present))
    if split == "all" or (split is None and len(present) == 1):
        return scores
    if split is None:
        split = next((name for name in usual if name in present), None)
        if split is None and "test" not in present:
            log.warning(f"{path}: using all rows, of the splits {names}")
            return scores
        split = split or usual[0]
        if split in present:
            log.info(f"{path}: using the {split} split, of {names}. Pass --split all for every row")
    if split not in present:
        raise FasError(f"{path} has no rows in the {split} split. Its splits are: {names}")
    return scores.rows(np.flatnonzero([name == split for name in column]))


def _read(path: Path, bonafide_label: int | None, high: Polarity | None) -> tuple[Scores, bool]:
    """The scores, and whether the file is bob's."""
    table = read_table(path, ("label", "score"), ("is_bonafide", "score"), _BOB_LIST, is_row=_is_bob_row)
    columns = {name: column for name, column in table.columns.items() if name not in ("label", "score")}
    if not {"", "train", "dev", "test"}.issuperset(table.column("split")):
        columns["split"] = table.translate("split", parse_split)
    from_bob = "label" not in table.columns or {"is_bonafide", "test_label"} <= set(columns)
    if not from_bob:
        table.explain(_USED)
        labels = table.labels(bonafide_label)
        columns["attack_type"] = table.attack_types(table.column("attack_type"))
    elif "is_bonafide" in columns:
        table.explain((*_USED, "is_bonafide", "test_label"))
        labels = table.translate("is_bonafide", _bob_label)
        columns.setdefault("path", table.column("test_label"))
    else:  # an attack's second identity is its type
        identities = zip(columns["subject"], columns.pop("real_id"), strict=True)
        columns["attack_type"] = ["" if real == claimed else real for claimed, real in identities]
        labels = [ATTACK if name else BONAFIDE for name in columns["attack_type"]]
        if BONAFIDE not in labels:
            raise FasError(
                f"{path} has no header line with the columns label and score. Nor is it in bob's four columns, "
                "where a bona fide row's first two are equal"
            )
    if any(table.columns.get("group", ())):
        log.info(f"{path}: for the intervals, rows that share a group count as one person")
    negated = high == "bonafide" if high else from_bob
    if from_bob and not high:
        log.info(f"{path} is in bob's form, so a high score means bona fide")
    values = _values(table)
    return Scores(np.array(labels), -values if negated else values, columns, negated), from_bob


def _number(text: str) -> float:
    if text.lower() in _NO_SCORE:
        return math.nan
    plain = text.replace(",", ".").replace("\N{MINUS SIGN}", "-")  # no score needs a thousands separator
    try:
        return float(plain[:-1]) / 100 if plain.endswith("%") else float(plain)
    except ValueError:
        raise ValueError(f"the score {text!r} is not a number") from None


def _values(table: Table) -> np.ndarray:
    try:
        values = np.array(table.column("score"), np.float64)
    except ValueError:
        values = np.array(table.translate("score", _number))
    if np.isinf(values).any():
        raise table.error(int(np.isinf(values).argmax()), "the score is infinite")
    return values


def _is_bob_row(cells: list[str]) -> bool:
    try:
        float(cells[-1])
    except ValueError:
        return False
    return True


def _bob_label(text: str) -> int:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"is_bonafide must be True or False, not {text!r}")
    return BONAFIDE if text.lower() == "true" else ATTACK

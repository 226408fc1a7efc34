"""Measures a run on labelled data, and sets its threshold from such data. Scores are those that `predict` gives."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from fas import evaluation
from fas.data.dataset import Dataset, manifest_file, open_dataset
from fas.data.identity import Match, Overlap, find_overlap, remember, warn_of_both_labels
from fas.errors import FasError, require_choice
from fas.evaluation import Calibration, Evaluation
from fas.files import adopt, require_distinct, require_replaceable
from fas.progress import log
from fas.runs.checkpoint import Checkpoint, save_threshold
from fas.runs.folder import TARGET_SCORES, VALIDATION_SCORES
from fas.runs.processes import choose_device
from fas.runs.scoring import at_level, score
from fas.runs.seen import read_seen
from fas.settings.fields import from_dict
from fas.settings.source import Level, SourceSettings, Split

PathLike = str | os.PathLike[str]
SCORE_FILE = "score file"
_FORMAT_1_HEADER = re.compile(
    rb"path,label,domain,video,subject,attack_type,[a-z,]*split,[a-z,]*score\n"
    rb"|claimed_id,test_label,is_bonafide,attack_type,score,video_key\n"
)


def evaluate(
    run: PathLike,
    data: PathLike,
    *,
    level: Level = "video",
    domain: str | None = None,
    split: Split | None = None,
    scores: PathLike | None = None,
    bob: bool = False,
    species: str = "attack_type",
    resamples: int = 1000,
    kernels: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    weights: PathLike | None = None,
    **reading: Any,
) -> Evaluation:
    """The metrics at the run's own threshold. The keywords are the flags of `fas evaluate`.

    Args:
        run: a run folder, or its model file.
        data: a manifest or a folder, prepared or raw.
        scores: write each frame's score to this CSV file; with `bob`, in bob's form.
        reading: root, bonafide_label, cropped and skip_bad, as in `SourceSettings`.
    """
    require_choice("level", level, ("video", "frame"))
    require_choice("species", species, ("attack_type", "instrument"))
    if bob and not scores:
        raise FasError("--bob is a form of the --scores file, so it needs one")
    checkpoint = Checkpoint.read(run)
    if scores:
        require_distinct(Path(scores), manifest_file(data), Path(run))
        if not checkpoint.seen and _is_format_1_score_file(Path(scores)):
            adopt(Path(scores))
        require_replaceable(Path(scores), SCORE_FILE)
    model = checkpoint.build(kernels, precision, choose_device(device), os.fspath(weights) if weights else None)
    dataset = _open(checkpoint, data, reading).select(domain, split)
    warn_of_both_labels(dataset.samples)
    for note in find_overlap(dataset.samples, read_seen(checkpoint)).notes():
        log.warning(note)
    decision = checkpoint.settings.decision
    found = score(model, dataset, checkpoint.settings.view, decision)
    if scores:
        evaluation.write_scores(Path(scores), found, bob, SCORE_FILE)
    return evaluation.summarise(at_level(found, level, decision), checkpoint.threshold, level, species, resamples)


def calibrate(
    run: PathLike,
    data: PathLike,
    apcer: float | None = None,
    *,
    bpcer: float | None = None,
    save: bool = False,
    level: Level = "video",
    domain: str | None = None,
    split: Split | None = None,
    kernels: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    weights: PathLike | None = None,
    **reading: Any,
) -> Calibration:
    """The threshold for an APCER, for a BPCER, or with neither the one that errs least.

    What the run was trained on is left out. The keywords are the flags of `fas calibrate`.

    Args:
        save: make it the run's threshold.
        reading: root, bonafide_label, cropped and skip_bad, as in `SourceSettings`.
    """
    require_choice("level", level, ("video", "frame"))
    checkpoint = Checkpoint.read(run)
    model = checkpoint.build(kernels, precision, choose_device(device), os.fspath(weights) if weights else None)
    dataset = _open(checkpoint, data, reading).select(domain, split, usual="dev")
    warn_of_both_labels(dataset.samples)
    seen = read_seen(checkpoint)
    dataset = _without_trained(dataset, find_overlap(dataset.samples, seen))
    decision = checkpoint.settings.decision
    scores = at_level(score(model, dataset, checkpoint.settings.view, decision), level, decision)
    asked = {} if bpcer is None else {"bpcer": bpcer}
    found = evaluation.calibrate(scores, apcer, **asked)  # type: ignore[arg-type]
    if save:
        source = f"{found.source}, by {level}"
        save_threshold(checkpoint, found.threshold, source, remember([], dataset.samples, seen))
        log.info(f"The run's threshold was {checkpoint.threshold!r} ({checkpoint.threshold_source})")
    return found


def _is_format_1_score_file(path: Path) -> bool:
    """By its header, since nothing recorded who wrote it. A run's own score files are not meant."""
    if not path.is_file() or path.name in (VALIDATION_SCORES, TARGET_SCORES):
        return False
    with path.open("rb") as file:
        return _FORMAT_1_HEADER.fullmatch(file.readline(200)) is not None


def _open(checkpoint: Checkpoint, data: PathLike, reading: dict[str, Any]) -> Dataset:
    source = from_dict(SourceSettings, reading)
    return open_dataset([data], source, checkpoint.crop, checkpoint.settings.view, recrop=True)


def _without_trained(data: Dataset, overlap: Overlap) -> Dataset:
    """People whom the run learned from go too, unless a class has nobody else."""
    labels = np.array([sample.label for sample in data.samples])
    is_new = overlap.trained < Match.NEAR
    is_stranger = overlap.trained < Match.PERSON
    is_kept = is_stranger if set(labels[is_stranger]) == set(labels[is_new]) else is_new
    if not is_kept.any():
        raise FasError(
            f"the run was trained on all of these {len(labels):,} frames, or on their copies or recordings. "
            "Calibrate on new recordings"
        )
    if not is_kept.all():
        log.info(
            f"Leaving out {(~is_kept).sum():,} of {len(labels):,} frames: "
            "the run was trained on them, or on their copies, recordings or people"
        )
    kept = [sample for sample, keep in zip(data.samples, is_kept.tolist(), strict=True) if keep]
    for note in Overlap(kept, overlap.trained[is_kept], overlap.tuned[is_kept], overlap.is_complete).notes():
        log.warning(note)
    return Dataset(kept, data.crop, data.faceless)

"""A run's scores on one set of data, with what is known of how far they can be trusted."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fas.data.dataset import open_dataset
from fas.data.groups import with_groups
from fas.data.identity import find_overlap
from fas.data.samples import FIELDS, Sample
from fas.data.store import crop_folders
from fas.data.stored import describe
from fas.errors import FasError
from fas.evaluation import Scores, read_scores
from fas.models.base import Model
from fas.runs.checkpoint import Checkpoint
from fas.runs.scoring import score
from fas.runs.seen import read_seen
from fas.settings.source import SourceSettings, Split


@dataclass(frozen=True)
class Findings:
    scores: Scores  # of each frame
    samples: list[Sample]  # the frames whose crops are on this machine
    caveats: list[str]  # how figures from them are too good, or may be
    never_seen: bool = False  # the check by content, recording and person passed

    def files(self) -> frozenset[int] | None:
        """The digests of the scored frames' files, if all are known."""
        digests = [sample.content.file for sample in self.samples if sample.content and sample.content.file]
        return frozenset(digests) if len(digests) >= (~np.isnan(self.scores.values)).sum() else None


def stored_findings(checkpoint: Checkpoint, file: Path, check: bool = True) -> Findings:
    """From a score file in the run's folder. It says too little of its frames' origin to prove them unseen."""
    scores = read_scores(file)
    scored = scores.rows(np.flatnonzero(~np.isnan(scores.values)))
    columns = [scored.labels.tolist() if name == "label" else scored.column(name) for name in FIELDS]
    rows = list(map(Sample, *columns))
    present = [row for row, folder in zip(rows, crop_folders(rows), strict=True) if folder]
    try:
        samples = describe(present, checkpoint.crop.has_context)[0]
    except FasError:  # their folder has been prepared anew since
        samples = []
    missing = len(rows) - len(samples)
    caveats = []
    if check and samples:
        caveats = find_overlap(with_groups(samples), read_seen(checkpoint)).notes("the frames")
    if check and missing:
        caveats.append(f"{missing:,} crops are not here, so they were not checked against the training data")
    return Findings(scores, samples, caveats)


def new_findings(
    checkpoint: Checkpoint,
    model: Model,
    data: str | os.PathLike[str],
    reading: SourceSettings,
    domain: str | None,
    split: Split | None,
) -> Findings:
    """Scores a manifest or a folder, as `evaluate` does."""
    settings = checkpoint.settings
    dataset = open_dataset([data], reading, checkpoint.crop, settings.view, recrop=True).select(domain, split)
    overlap = find_overlap(dataset.samples, read_seen(checkpoint))
    scores = score(model, dataset, settings.view, settings.decision)
    return Findings(scores, dataset.samples, overlap.notes("the frames"), overlap.never_saw)

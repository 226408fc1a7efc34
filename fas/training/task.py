"""What a run learns from and is judged on, and the checks that those stay apart."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from fas.data.dataset import Dataset
from fas.data.samples import Sample, in_domain, listing
from fas.data.splits import overlap
from fas.errors import FasError
from fas.progress import log
from fas.runs.checkpoint import Checkpoint
from fas.settings.source import Level


@dataclass(frozen=True)
class Task:
    """What a run learns from, and what it is judged on.

    Args:
        source: split into training and validation. The checkpoint and the threshold depend on nothing else.
        target: scored at the end.
        shots: trained on, and never held out.
        watch: also log the target's EER at this level at each validation, as the literature does.
        start: a trained model to go on from.
    """

    source: Dataset
    target: Dataset | None = None
    shots: Sequence[Sample] = ()
    watch: Level | None = None
    start: Checkpoint | None = None
    seen_at_start: frozenset[int] = frozenset()

    @classmethod
    def from_manifest(cls, data: Dataset, target: str | None) -> "Task":
        """The target is the named domain, or else the test split. Test rows are never trained on."""
        if target is not None:
            in_domain(data.samples, target)
        source = data.where(lambda sample: sample.domain != target and sample.split != "test")
        held = data.where(lambda sample: sample.split == "test" if target is None else sample.domain == target)
        if unused := len(data.samples) - len(source.samples) - len(held.samples):
            log.info(f"{unused:,} test rows of the source domains are neither trained on nor evaluated")
        return cls(source, held if held.samples else None)


def data_fingerprint(*parts: Sequence[Sample]) -> str:
    """Of the rows and their files' sizes, so that it survives moving the data."""
    digest = hashlib.sha256()
    for samples in parts:
        rows = [(s.label, s.domain, s.subject, s.frame, os.path.getsize(s.path)) for s in samples]  # noqa: PTH202
        digest.update(repr(rows).encode())
    return digest.hexdigest()[:16]


def check_overlap(training: Sequence[Sample], validation: Sequence[Sample], target: Sequence[Sample]) -> None:
    for name, source, held in (("validation", training, validation), ("target", [*training, *validation], target)):
        files, subjects = overlap(source, held)
        if files:
            raise FasError(
                f"{len(files):,} files of the {name} data would be learned from too:{listing(sorted(files), 5)}"
            )
        if subjects:
            shared = listing(sorted(subjects), 5)
            log.warning(f"These subjects of the {name} data are learned from too, which flatters its figures:{shared}")

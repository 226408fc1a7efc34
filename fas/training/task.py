"""What a run learns from and is judged on, and the checks that those stay apart."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fas.data.dataset import Dataset
from fas.data.format_1 import crop_size
from fas.data.identity import Match, Overlap, find_overlap, remember, warn_of_both_labels
from fas.data.samples import Sample, in_domain, listing
from fas.errors import FasError
from fas.progress import log
from fas.runs.checkpoint import Checkpoint
from fas.runs.seen import read_seen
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

    def remember(self, training: Sequence[Sample], validation: Sequence[Sample]) -> dict[str, np.ndarray]:
        """For `Checkpoint.seen`. An adapted run has also seen all that its start has."""
        return remember(training, validation, read_seen(self.start) if self.start else None)

    def check_overlap(self, training: Sequence[Sample], validation: Sequence[Sample], format_1: bool = False) -> bool:
        """Whether the run will never have seen the target. It refuses exact copies, and warns of all else.

        Args:
            format_1: such a run is being resumed, and began under a weaker check. It is refused nothing.
        """
        target = self.target.samples if self.target else []
        warn_of_both_labels([*training, *validation, *target])
        if validation:
            overlap = find_overlap(validation, remember(training))
            _report(overlap, "validation", refuse=not format_1)
        if not target:
            return False
        overlap = find_overlap(target, remember(training, validation))
        _report(overlap, "target", refuse=not format_1)
        if not self.start:
            return overlap.never_saw
        earlier = find_overlap(target, read_seen(self.start))
        _report(earlier, "target", refuse=False)
        return overlap.never_saw and earlier.never_saw


def _report(overlap: Overlap, name: str, refuse: bool) -> None:
    is_copy = np.maximum(overlap.trained, overlap.tuned) == Match.EXACT
    files = sorted({overlap.samples[place].origin for place in np.flatnonzero(is_copy).tolist()})
    if files and refuse:
        raise FasError(
            f"{len(files):,} files of the {name} data would be learned from too, themselves or as copies. "
            f"Take them out of one side:{listing(files, 5)}"
        )
    for note in overlap.notes(f"the {name} data"):
        log.warning(note)


def data_fingerprint(*parts: Sequence[Sample], format_1: bool = False) -> str:
    """Of the rows and their content, so that it survives moving the data. Format 1 took the crops' sizes for that."""
    digest = hashlib.sha256()
    for samples in parts:
        rows = [_format_1_row(sample) if format_1 else _row(sample) for sample in samples]
        digest.update(repr(rows).encode())
    return digest.hexdigest()[:16]


def _row(sample: Sample) -> tuple[object, ...]:
    """A guessed domain changes when the data's folder is renamed."""
    domain = "" if sample.domain_is_guessed else sample.domain
    content = sample.content.pixels if sample.content else Path(sample.path).stat().st_size
    return sample.label, domain, sample.subject, sample.frame, content


def _format_1_row(sample: Sample) -> tuple[object, ...]:
    return sample.label, sample.domain, sample.subject, sample.frame, crop_size(sample)

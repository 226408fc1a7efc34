"""What training returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fas.evaluation import Evaluation, Scores, summarise
from fas.runs.checkpoint import Checkpoint
from fas.runs.scoring import at_level
from fas.settings.source import Level


@dataclass(frozen=True)
class Run(os.PathLike[str]):
    """A run's folder, which goes wherever a path does, with what training found."""

    folder: Path
    checkpoint: Checkpoint = field(repr=False)
    target_scores: Scores | None = field(default=None, repr=False)  # of each frame of the target or the test split
    target_is_unseen: bool = field(default=False, repr=False)  # by content, recording and person
    watched: Sequence[Sequence[float]] = field(default=(), repr=False)  # its EER and AUC at each validation

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return str(self.folder)

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def on_target(self, level: Level = "video", resamples: int = 1000) -> Evaluation | None:
        """The metrics on the target or the test split, if there is one."""
        if self.target_scores is None:
            return None
        scores = at_level(self.target_scores, level, self.checkpoint.settings.decision)
        return summarise(scores, self.checkpoint.threshold, level, resamples=resamples)

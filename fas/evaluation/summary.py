"""What an evaluation gives back: the metrics, with their level and intervals."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from fas.evaluation.metrics import Metrics, measure
from fas.evaluation.scores import Scores
from fas.evaluation.uncertainty import Interval, intervals
from fas.settings.source import Level


@dataclass(frozen=True)
class Evaluation(Metrics):
    level: Level
    intervals: dict[str, Interval | None]  # at 95%, by the figure's name
    scores: Scores = field(repr=False, compare=False)  # one for each video or frame that was counted

    def as_dict(self) -> dict[str, Any]:
        """All but the scores, ready for JSON."""
        return {item.name: getattr(self, item.name) for item in dataclasses.fields(self) if item.name != "scores"}


def summarise(
    scores: Scores,
    threshold: float | None = 0.5,
    level: Level = "video",
    species: str = "attack_type",
    resamples: int = 1000,
) -> Evaluation:
    """Counts each row once, so the caller reduces frames to videos first. `level` says which the rows are."""
    figures = vars(measure(scores, threshold, species)).copy()
    if scores.negated and threshold is not None:  # back in the file's own terms
        figures["threshold"] = -math.nextafter(threshold, -math.inf) + 0.0
    return Evaluation(
        **figures,
        level=level if any(scores.column("video")) else "frame",
        intervals=intervals(scores, threshold, species, resamples),
        scores=scores,
    )

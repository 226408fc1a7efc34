"""Scores, metrics and thresholds. Importing this package does not import torch."""

from fas.evaluation.calibration import Calibration, calibrate
from fas.evaluation.metrics import Metrics, eer_threshold, measure
from fas.evaluation.score_files import read_scores, summarise_file, write_scores
from fas.evaluation.scores import Scores
from fas.evaluation.summary import Evaluation, summarise
from fas.evaluation.uncertainty import intervals

__all__ = [
    "Calibration",
    "Evaluation",
    "Metrics",
    "Scores",
    "calibrate",
    "eer_threshold",
    "intervals",
    "measure",
    "read_scores",
    "summarise",
    "summarise_file",
    "write_scores",
]

"""Scores, metrics and protocols. Importing this package, or its metrics, does not import torch."""

from fas.evaluation.metrics import Metrics, calibrate, eer_threshold, intervals, measure
from fas.evaluation.scores import Scores, read_scores, write_scores

__all__ = ["Metrics", "Scores", "calibrate", "eer_threshold", "intervals", "measure", "read_scores", "write_scores"]

"""Runs a model over face crops."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fas.data.dataset import Dataset
from fas.data.samples import Sample, as_columns
from fas.errors import FasError
from fas.evaluation.scores import Scores
from fas.models.base import Model
from fas.progress import progress_bar
from fas.runs.inputs import as_floats, load_images
from fas.runs.processes import Team
from fas.threads import prefetched


def default_workers(device: torch.device) -> int:
    return 1 if device.type == "cpu" else 8


def batch_size(device: torch.device) -> int:
    """Larger batches gain little more on a CPU."""
    return 16 if device.type == "cpu" else 128


@torch.no_grad()
def margins(model: Model, images: Tensor) -> np.ndarray:
    """[B, H, W, 3] bytes to the attack logit less the bona fide one."""
    logits = model(as_floats(images.to(model.device, non_blocking=True))).double()
    found = (logits[:, 1] - logits[:, 0]).cpu().numpy()
    if not np.isfinite(found).all():  # a NaN score would compare as below any threshold
        raise FasError("the model's output is not finite. If it runs in fp16, try --precision bf16 or fp32")
    return found


def probabilities(values: np.ndarray) -> np.ndarray:
    """In float64, where confident scores stay apart instead of all becoming 1."""
    return np.exp(-np.logaddexp(0, -values))


def sample_margins(model: Model, samples: Sequence[Sample], team: Team = Team()) -> np.ndarray:
    """Each sample is scored once, by one of the team, and every member gets all the results."""
    if model.training:
        model.eval()
    own, size, found = samples[team.rank :: team.size], batch_size(model.device), [np.zeros(0)]
    parts = (own[start : start + size] for start in range(0, len(own), size))
    with progress_bar("Scoring", len(own), "images") as advance:
        for images in prefetched(
            lambda part: load_images(part, model.encoder.image_size), parts, default_workers(model.device)
        ):
            found.append(margins(model, images))
            advance(len(images))
    result = np.empty(len(samples))
    for rank, values in enumerate(team.gather(np.concatenate(found))):
        result[rank :: team.size] = values
    return result


def as_scores(samples: Sequence[Sample], values: np.ndarray) -> Scores:
    columns = as_columns(samples)
    del columns["label"]
    return Scores(np.array([sample.label for sample in samples]), values, columns)


def score(model: Model, data: Dataset, team: Team = Team()) -> Scores:
    """Frames without a face come last, with NaN."""
    values = probabilities(sample_margins(model, data.samples, team))
    return as_scores(data.samples + data.faceless, np.concatenate([values, np.full(len(data.faceless), np.nan)]))

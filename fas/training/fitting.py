"""Fits a model's readout on balanced batches of the training crops."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fas.data.samples import Sample
from fas.data.splits import cells
from fas.models.base import Model
from fas.progress import progress_bar
from fas.runs.inference import Inference
from fas.runs.processes import Ranks
from fas.runs.scoring import batch_size, default_workers
from fas.settings.training import TrainSettings
from fas.training.batches import Sampler

IMAGES = (768, 4096)  # between these, one for every few frames. The cost of solving grows with their cube
FRAMES_PER_IMAGE = 4
MOST_VIEWS_PER_FRAME = 2  # as it is, and mirrored


@torch.no_grad()
def fit_readout(model: Model, training: Sequence[Sample], settings: TrainSettings, ranks: Ranks) -> None:
    """On whole crops, as prediction sees them. Close-ups among them would cost accuracy on all other frames."""
    assert model.readout
    model.eval()
    wanted = max(IMAGES[0], min(len(training) // FRAMES_PER_IMAGE, IMAGES[1]))
    wanted = min(wanted, MOST_VIEWS_PER_FRAME * len(training))
    size = max(batch_size(model.device), len(cells(training)))
    plain = replace(settings, batch_size=size, accumulate=1, close_ups=0.0, min_crop=1.0)
    sampler = Sampler(training, plain, ranks.rank, ranks.size)
    steps = range(math.ceil(wanted / (sampler.size * ranks.size)))
    inference = Inference(model, functools.partial(model.readout.features, model.encoder))
    features = []
    with progress_bar("Fitting the readout", len(steps), "batches") as advance:
        for batch in sampler.batches(steps, model.encoder.image_size, default_workers(model.device), pin=False):
            features.append(inference(batch.images[0], batch.views[0]))
            advance()
    everyone = torch.cat(ranks.gather(torch.cat(features)))
    model.readout.fit(everyone, sampler.layout.labels.repeat(len(steps) * ranks.size))

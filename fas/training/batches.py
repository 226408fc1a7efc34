"""Balanced batches of bytes. A step's batch is a function of seed, step and rank, so nothing needs resuming."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fas.data.samples import Sample
from fas.data.splits import cells
from fas.errors import FasError
from fas.labels import BONAFIDE
from fas.models.base import StyleLayout
from fas.runs.inputs import load_images
from fas.settings.methods import default_batch_size
from fas.settings.training import TrainSettings
from fas.threads import prefetched
from fas.training.views import random_views


class StoredBatch(NamedTuple):
    images: Tensor  # [passes, B, H, W, 3] bytes
    views: Tensor  # [passes, B, 2, 3]: the affine map of each image's random crop and flip


class BatchLayout(NamedTuple):
    """What is the same in every pass."""

    labels: Tensor
    domains: Tensor  # indices, in the order of the domains' names
    style: StyleLayout

    def to(self, device: torch.device) -> "BatchLayout":
        return BatchLayout(self.labels.to(device), self.domains.to(device), self.style)


class Sampler:
    """Every pass holds `each` samples of each domain and class, bona fide first, in a fixed order.

    Each cell goes through its samples in a fresh order each round. Ranks and passes take consecutive
    parts of that sequence, so together they see the samples that one larger batch would.
    """

    def __init__(self, samples: Sequence[Sample], settings: TrainSettings, rank: int = 0, ranks: int = 1) -> None:
        self.cells = cells(samples)
        self.settings = settings
        self.rank = rank
        self.ranks = ranks
        self.asked = settings.batch_size or default_batch_size(settings.method)
        least = len(self.cells) * settings.accumulate
        self.each = self.asked // least
        if not self.each:
            raise FasError(f"--batch-size must be at least {least}, for a sample of each domain and class in each pass")
        self.size = self.each * least
        self.domains = sorted({domain for domain, _ in self.cells})
        self.layout = BatchLayout(
            labels=torch.tensor([label for _, label in self.cells]).repeat_interleave(self.each),
            domains=torch.tensor([self.domains.index(name) for name, _ in self.cells]).repeat_interleave(self.each),
            style=StyleLayout(sum(label == BONAFIDE for _, label in self.cells), self.each),
        )
        self._orders: dict[int, tuple[int, np.ndarray]] = {}  # each cell's latest round, and its order

    def samples(self, step: int) -> list[Sample]:
        passes = self.settings.accumulate
        first = (step * self.ranks + self.rank) * passes
        return [
            members[self._draw(cell, len(members), (first + part) * self.each + i)]
            for part in range(passes)
            for cell, members in enumerate(self.cells.values())
            for i in range(self.each)
        ]

    def _draw(self, cell: int, size: int, position: int) -> int:
        turn, place = divmod(position, size)
        if cell not in self._orders or self._orders[cell][0] != turn:
            generator = np.random.default_rng([self.settings.seed, 1, cell, turn])
            self._orders[cell] = (turn, generator.permutation(size))
        return int(self._orders[cell][1][place])

    def views(self, step: int, samples: Sequence[Sample]) -> Tensor:
        generator = np.random.default_rng([self.settings.seed, 2, step, self.rank])
        return torch.from_numpy(random_views(samples, self.settings, generator))

    def batches(self, steps: range, size: tuple[int, int], workers: int, pin: bool) -> Iterator[StoredBatch]:
        def load(job: tuple[int, list[Sample]]) -> StoredBatch:
            step, samples = job
            images = load_images(samples, size, self.settings.view, pin)
            views = self.views(step, samples)
            if pin:
                views = views.pin_memory()
            passes = (self.settings.accumulate, -1)
            return StoredBatch(images.unflatten(0, passes), views.unflatten(0, passes))

        return prefetched(load, ((step, self.samples(step)) for step in steps), workers)

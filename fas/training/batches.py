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
from fas.runs.inputs import load_images
from fas.settings.model import METHODS
from fas.settings.training import TrainSettings
from fas.threads import prefetched


class Batch(NamedTuple):
    images: Tensor  # [passes, B, H, W, 3] bytes
    views: Tensor  # [passes, B, 2, 3]: the affine map of each image's random crop and flip


class Sampler:
    """Every pass holds `each` samples of each domain and class, bona fide first, in a fixed order.

    Each cell goes through its samples in a fresh order each round. Ranks and passes take consecutive
    parts of that sequence, so together they see the samples that one larger batch would.
    """

    def __init__(self, samples: Sequence[Sample], settings: TrainSettings, rank: int = 0, ranks: int = 1) -> None:
        self.cells, self.settings, self.rank, self.ranks = cells(samples), settings, rank, ranks
        self.asked = settings.batch_size or METHODS[settings.method].batch_size
        least = len(self.cells) * settings.accumulate
        self.each = self.asked // least
        if not self.each:
            raise FasError(f"--batch-size must be at least {least}, for a sample of each domain and class in each pass")
        self.size = self.each * least
        self.labels = torch.tensor([label for _, label in self.cells]).repeat_interleave(self.each)
        self.bonafide_domains = sum(label == BONAFIDE for _, label in self.cells)
        self._orders: dict[int, tuple[int, np.ndarray]] = {}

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
        if self._orders.get(cell, (None,))[0] != turn:
            self._orders[cell] = (turn, np.random.default_rng([self.settings.seed, 1, cell, turn]).permutation(size))
        return int(self._orders[cell][1][place])

    def views(self, step: int) -> Tensor:
        generator = np.random.default_rng([self.settings.seed, 2, step, self.rank])
        scales = generator.uniform(self.settings.min_crop, 1, (self.size, 2))
        views = np.zeros((self.size, 2, 3), np.float32)
        views[:, :, 2] = generator.uniform(-1, 1, (self.size, 2)) * (1 - scales)
        views[:, 0, 0] = scales[:, 0] * (generator.choice([-1, 1], self.size) if self.settings.flip else 1)
        views[:, 1, 1] = scales[:, 1]
        return torch.from_numpy(views).unflatten(0, (self.settings.accumulate, -1))

    def batches(self, steps: range, size: tuple[int, int], workers: int, pin: bool) -> Iterator[Batch]:
        def load(job: tuple[list[Sample], Tensor]) -> Batch:
            images = load_images(job[0], size, pin).unflatten(0, (self.settings.accumulate, -1))
            return Batch(images, job[1].pin_memory() if pin else job[1])

        return prefetched(load, ((self.samples(step), self.views(step)) for step in steps), workers)

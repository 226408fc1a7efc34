"""Keeps decoded crops on the GPU, which would otherwise wait for them, so that each is decoded once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fas.data.samples import Sample
from fas.runs.inputs import load_crops
from fas.threads import prefetched
from fas.training.batches import Sampler, StoredBatch

RESERVED_BYTES = 2 << 30  # for validation. Of the other free memory, the crops take at most half


def resident_batches(
    sampler: Sampler, steps: range, size: tuple[int, int], workers: int, device: torch.device
) -> Iterator[StoredBatch]:
    """Those of `sampler.batches`. The first comes from there, so that a step has taken its memory before the crops."""
    yield from sampler.batches(steps[:1], size, workers, pin=device.type == "cuda")
    later = steps[1:]
    wanted = min(sum(map(len, sampler.cells.values())), len(later) * sampler.size)
    fitting = spare_bytes(device) // (3 * size[0] * size[1])
    yield from _Crops(sampler, size, device, min(wanted, fitting)).batches(later, workers)


def spare_bytes(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device)) - torch.cuda.memory_reserved(device)
    return max(0, min(free, allowed) - RESERVED_BYTES) // 2


class _Job(NamedTuple):
    step: int
    samples: Sequence[Sample]
    rows: list[int]  # of each sample
    missing: dict[int, str]  # the crops to decode, by row


class _Decoded(NamedTuple):
    images: Tensor
    into: Tensor  # their rows
    rows: Tensor
    views: Tensor


class _Crops:
    """The first `capacity` crops to be drawn stay. Any others pass through a batch of further rows."""

    def __init__(self, sampler: Sampler, size: tuple[int, int], device: torch.device, capacity: int) -> None:
        self.sampler = sampler
        self.size = size
        self.capacity = capacity
        self.images = torch.empty((capacity + sampler.size, *size, 3), dtype=torch.uint8, device=device)
        self.rows: dict[str, int] = {}  # by path

    def batches(self, steps: range, workers: int) -> Iterator[StoredBatch]:
        """Jobs are made and finished in order, so a crop is there before any later batch reads it."""
        passes = (self.sampler.settings.accumulate, -1)
        for decoded in prefetched(self._decode, map(self._job, steps), workers):
            images, into, rows, views = (value.to(self.images.device, non_blocking=True) for value in decoded)
            self.images.index_copy_(0, into, images)
            yield StoredBatch(self.images.index_select(0, rows).unflatten(0, passes), views.unflatten(0, passes))

    def _job(self, step: int) -> _Job:
        job = _Job(step, self.sampler.samples(step), [], {})
        for place, sample in enumerate(job.samples):
            path = sample.crop_path(self.sampler.settings.view)
            row = self.rows.get(path)
            if row is None:
                row = self.capacity + place
                if len(self.rows) < self.capacity:
                    row = self.rows[path] = len(self.rows)
                job.missing[row] = path
            job.rows.append(row)
        return job

    def _decode(self, job: _Job) -> _Decoded:
        pin = self.images.is_cuda
        views = self.sampler.views(job.step, job.samples)
        return _Decoded(
            images=load_crops(list(job.missing.values()), self.size, pin),
            into=torch.tensor(list(job.missing), dtype=torch.long, pin_memory=pin),
            rows=torch.tensor(job.rows, pin_memory=pin),
            views=views.pin_memory() if pin else views,
        )

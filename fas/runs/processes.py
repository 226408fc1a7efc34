"""The processes that work together under torchrun, and their devices."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fas.errors import FasError
from fas.progress import log
from fas.runs import cards


def choose_device(name: str) -> torch.device:
    """Under torchrun, each process takes the GPU of its local rank."""
    if name == "auto":
        name = _automatic_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        raise FasError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if device.type != "cuda" or index >= torch.cuda.device_count():
        raise FasError(f"--device {name} is not available: torch sees {torch.cuda.device_count()} CUDA devices")
    if reason := cards.obstacle(index):
        raise FasError(f"--device cuda:{index} cannot run: {reason}")
    return torch.device("cuda", index)


def _automatic_device() -> str:
    obstacles = [
        cards.obstacle(index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    if None in obstacles:
        return "cuda" if "LOCAL_RANK" in os.environ else f"cuda:{obstacles.index(None)}"
    if obstacles:
        _warn_once(f"Running on the CPU: {obstacles[0]}")
    return "cpu"


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


@dataclass(frozen=True)
class Ranks:
    """This process among those that torchrun started. With one process, every exchange is a no-op."""

    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather[Value](self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def mean(self, tensors: list[Tensor]) -> list[Tensor]:
        """Of each tensor over the ranks, in one exchange that the host does not wait for."""
        if self.size == 1:
            return tensors
        joined = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.size)
        dist.all_reduce(joined)
        pieces = joined.split([tensor.numel() for tensor in tensors])
        return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


@contextmanager
def joining_ranks(device: torch.device) -> Iterator[Ranks]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    starts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if starts:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Ranks()
    finally:
        if starts:
            dist.destroy_process_group()

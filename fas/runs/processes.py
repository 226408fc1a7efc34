"""The processes that work together under torchrun, and their devices."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fas.errors import FasError

Value = TypeVar("Value")


def choose_device(name: str) -> torch.device:
    """Under torchrun, each process takes the GPU of its local rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise FasError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if device.type != "cuda" or index >= torch.cuda.device_count():
        raise FasError(f"--device {name} is not available: torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", index)


@dataclass(frozen=True)
class Ranks:
    """This process among those that torchrun started. With one process, every exchange is a no-op."""

    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values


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

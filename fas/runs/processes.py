"""The processes that train together under torchrun, their devices, and the signals that stop them."""

import os
import signal
import threading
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
    try:
        device = torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
    except RuntimeError:
        raise FasError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if device.type != "cuda" or index >= torch.cuda.device_count():
        raise FasError(f"--device {name} is not available: torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", index)


@dataclass(frozen=True)
class Team:
    """With one process, every exchange is a no-op."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values


@contextmanager
def joining_team(device: torch.device) -> Iterator[Team]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    starts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if starts:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Team()
    finally:
        if starts:
            dist.destroy_process_group()


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


@contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, for the loop to act on between steps. A third one stops it at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        received.append(number)
        if len(received) > 2:  # under torchrun, one Ctrl-C arrives twice
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

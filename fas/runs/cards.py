"""Which GPUs can run at all, and what running on one needs."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fas.errors import FasError

# torch's tf32 setting belongs to the whole process, and only one capture may be under way in it.
exclusive = threading.RLock()


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def obstacle(index: int) -> str | None:
    """Why the installed torch cannot use that GPU, or None if it can."""
    built_for = torch.cuda.get_arch_list()
    if torch.version.hip or not built_for:
        return None
    with warnings.catch_warnings():  # torch says the same at length, as it first looks at the cards
        warnings.filterwarnings("ignore", message=r"(?s).*(CUDA|compute) capability")
        major, minor = torch.cuda.get_device_capability(index)
    if any(_runs_on(code, 10 * major + minor) for code in built_for):
        return None
    return (
        f"torch {torch.__version__} has no code for {torch.cuda.get_device_name(index)} (capability {major}.{minor}), "
        f"only for {', '.join(built_for)}. Install a build of torch that has"
    )


def _runs_on(code: str, card: int) -> bool:
    """sm_80 is machine code for the rest of that generation, compute_80 is compiled for any later card, and sm_90a
    is for that one alone."""
    kind, _, version = code.partition("_")
    number = int(version.rstrip("af"))
    if version.endswith("a"):
        return card == number
    if kind == "compute" and not version.endswith("f"):
        return card >= number
    return card >= number and card // 10 == number // 10


@contextmanager
def exact_convolutions(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """In fp32. Left alone, cuDNN rounds their inputs to tf32, which has the ten bits of fp16."""
    if not is_gpu(device) or dtype is not torch.float32:
        yield
        return
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with exclusive:
        before = convolutions.fp32_precision
        convolutions.fp32_precision = "ieee"
        try:
            yield
        finally:
            convolutions.fp32_precision = before


@contextmanager
def explaining_memory(device: torch.device, advice: str = "Free some, or pass --device cpu") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise FasError(f"{device} ran out of memory. {advice}") from error

"""Which kernels run: the table of backends, and the one selector behind every `kernels` argument."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fas.errors import FasError, require_choice
from fas.ops import backend_cpp, backend_cuda, backend_triton, selfcheck
from fas.progress import log

REFERENCE = "reference"  # each operation's own plain PyTorch, which runs anywhere


@dataclass(frozen=True)
class Backend:
    launchers: Any  # a module with OPERATIONS, `obstacle`, and a forward and a backward launcher for each operation
    device_type: str  # on which `auto` tries it
    borrows_from: str | None = None  # the operations that it lacks, when it is asked for by name
    least_capability: tuple[int, int] = (0, 0)  # of an NVIDIA GPU, for `auto`
    compiles: bool = False  # on first use


# In the order that `auto` tries them. Triton covers more of a block; no GPU measurement has ordered the two yet.
BACKENDS = {
    "cpp": Backend(backend_cpp, "cpu"),
    "triton": Backend(backend_triton, "cuda", least_capability=(8, 0), compiles=True),
    "cuda": Backend(backend_cuda, "cuda", borrows_from="triton"),
}

_chosen: dict[tuple[str, torch.device, torch.dtype], str] = {}
_agreeing: set[tuple[str, torch.device, torch.dtype]] = set()
_passed_over: set[tuple[str, torch.device]] = set()


def require_kernels(kernels: str) -> None:
    require_choice("kernels", kernels, ("auto", *BACKENDS, REFERENCE))


def launchers(backend: str) -> Any:
    return BACKENDS[backend].launchers


def obstacle(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Why `backend` cannot run on such tensors, or None if it can."""
    return None if backend == REFERENCE else launchers(backend).obstacle(device, dtype)


def unsupported(backend: str, device: torch.device) -> str | None:
    """Why `auto` leaves out a backend that might run on this GPU."""
    least = BACKENDS[backend].least_capability
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < least:
        return "it is meant for GPUs of capability {}.{} and up".format(*least)
    return None


def check(backend: str, device: torch.device, dtypes: Sequence[torch.dtype] | None = None) -> selfcheck.Result:
    """Compares a backend's own operations with the reference, by default in every type that the device has."""
    _announce(backend, device)
    return selfcheck.compare(backend, launchers(backend).OPERATIONS, device, dtypes)


@functools.cache
def _announce(backend: str, device: torch.device) -> None:
    if device.type == "cuda" and backend != REFERENCE and BACKENDS[backend].compiles:
        log.info(f"Compiling the {backend} kernels for {device}. Later runs load them from a cache")


@torch.compiler.assume_constant_result
def select(kernels: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that `kernels` stands for. One asked for by name runs or raises."""
    if kernels == "auto" and torch.compiler.is_exporting():
        return REFERENCE  # an exported graph must need nothing of this package
    key = (kernels, device, dtype)
    if key in _chosen:
        return _chosen[key]
    require_kernels(kernels)
    if kernels != "auto":
        if reason := obstacle(kernels, device, dtype):
            raise FasError(f"kernels={kernels!r} cannot run on {dtype} tensors on {device}: {reason}")
        _announce(kernels, device)
        backend = kernels
    elif device.type != "cuda":
        backend = next(iter(_candidates(device, dtype)), REFERENCE)
    elif torch.cuda.is_current_stream_capturing():
        # The check cannot run inside a capture, and nothing is trusted unchecked.
        return next((name for name in _candidates(device, dtype) if (name, device, dtype) in _agreeing), REFERENCE)
    else:
        backend = next((name for name in _candidates(device, dtype) if _agrees(name, device, dtype)), REFERENCE)
    _chosen[key] = backend
    return backend


@torch.compiler.assume_constant_result
def select_for(operation: str, kernels: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that runs one operation. What a backend leaves to PyTorch is the reference."""
    backend = select(kernels, device, dtype)
    if backend == REFERENCE or operation in launchers(backend).OPERATIONS:
        return backend
    lender = BACKENDS[backend].borrows_from
    if lender and kernels != "auto" and operation in launchers(lender).OPERATIONS:  # `auto` has passed over it
        return select(lender, device, dtype)
    return REFERENCE


def _candidates(device: torch.device, dtype: torch.dtype) -> list[str]:
    meant = [name for name, backend in BACKENDS.items() if backend.device_type == device.type]
    left = [name for name in meant if (name, device) not in _passed_over]
    return [name for name in left if not (obstacle(name, device, dtype) or unsupported(name, device))]


def _agrees(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    """With the reference, on small inputs."""
    if (backend, device, dtype) not in _agreeing:
        if fault := check(backend, device, [dtype if dtype in selfcheck.TOLERANCES else torch.float32]).fault:
            pass_over(backend, device, fault)
            return False
        _agreeing.add((backend, device, dtype))
    return True


def pass_over(backend: str, device: torch.device, fault: str) -> None:
    """From now on, `auto` does without this backend on that device."""
    require_alive(device, f"the {backend} kernels ({fault})", "--kernels reference")
    _passed_over.add((backend, device))
    _chosen.clear()
    warnings.warn(f"fas is passing over its {backend} kernels on {device}: {fault}", stacklevel=1)


def require_alive(device: torch.device, culprit: str, remedy: str) -> None:
    """After an illegal access, nothing more runs on a GPU in this process, so there can be no fallback."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise FasError(f"{device} stopped working after {culprit}. Start again with {remedy}") from error

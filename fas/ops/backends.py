"""Which kernels run: the table of backends, and the one selector behind every `kernels` argument."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from fas.errors import FasError, require_choice
from fas.ops import backend_cpp, backend_cuda, backend_triton, selfcheck

REFERENCE = "reference"  # each operation's own plain PyTorch, which runs anywhere


@dataclass(frozen=True)
class Backend:
    launchers: Any  # a module with OPERATIONS, `obstacle`, and a forward and a backward launcher for each operation
    device_type: str  # on which `auto` tries it
    borrows_from: str | None = None  # the operations that it lacks, when it is asked for by name


# In the order that `auto` tries them. Triton covers more of a block; no GPU measurement has ordered the two yet.
BACKENDS = {
    "cpp": Backend(backend_cpp, "cpu"),
    "triton": Backend(backend_triton, "cuda"),
    "cuda": Backend(backend_cuda, "cuda", borrows_from="triton"),
}

_chosen: dict[tuple[str, torch.device, torch.dtype], str] = {}
_trusted: dict[torch.device, str] = {}


def require_kernels(kernels: str) -> None:
    require_choice("kernels", kernels, ("auto", *BACKENDS, REFERENCE))


def launchers(backend: str) -> Any:
    return BACKENDS[backend].launchers


def obstacle(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Why `backend` cannot run on such tensors, or None if it can."""
    return None if backend == REFERENCE else launchers(backend).obstacle(device, dtype)


def check(backend: str, device: torch.device) -> selfcheck.Result:
    """Compares a backend's own operations with the reference."""
    return selfcheck.compare(backend, launchers(backend).OPERATIONS, device)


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
        backend = kernels
    elif device.type != "cuda":
        backend = next(iter(_candidates(device, dtype)), REFERENCE)
    elif torch.cuda.is_current_stream_capturing() and device not in _trusted:
        return REFERENCE  # the check cannot run inside a capture, and nothing is trusted unchecked
    else:
        backend = _trusted_backend(device) if _candidates(device, dtype) else REFERENCE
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
    return [name for name in meant if not obstacle(name, device, dtype)]


def _trusted_backend(device: torch.device) -> str:
    """The first GPU backend that agrees with the reference on this device."""
    if device in _trusted:
        return _trusted[device]
    for backend in _candidates(device, torch.float32):
        fault = check(backend, device).fault
        if not fault:
            return _trusted.setdefault(device, backend)
        warnings.warn(f"fas is passing over its {backend} kernels on {device}: {fault}", stacklevel=5)
    return _trusted.setdefault(device, REFERENCE)

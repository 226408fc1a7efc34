"""Which kernels run: the one selector behind every operation's `kernels` argument."""

import functools
import importlib
import warnings
from types import ModuleType

import torch

from fas.errors import FasError, require_choice
from fas.ops import native

BACKENDS = ("cpp", "triton", "cuda", "reference")
# Triton is first because it covers the whole block. No GPU measurement has ordered the two yet.
GPU_ORDER = ("triton", "cuda")

_chosen: dict[tuple[str, torch.device, torch.dtype], str] = {}


@functools.cache
def triton_kernels(name: str) -> ModuleType:
    return importlib.import_module(f"fas.triton_kernels.{name}")


def obstacle(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Why `backend` cannot run on such tensors, or None if it can."""
    if backend == "reference":
        return None
    if dtype is torch.float64 and backend != "cpp":
        return "it has no float64 kernels"
    try:
        if backend == "cpp":
            native.cpu_module()
            return None if device.type == "cpu" else "it needs CPU tensors"
        if backend == "cuda":
            native.cuda_module()
        elif triton_kernels("common").INTERPRETED.value and device.type == "cpu":
            return None
    except ImportError as error:
        remedy = {"cpp": "run `make setup`", "cuda": "install with nvcc on PATH", "triton": "install Triton"}
        return f"it is not installed ({error}); {remedy[backend]}"
    if device.type != "cuda":
        return "it needs CUDA tensors" + (", or TRITON_INTERPRET=1" if backend == "triton" else "")
    return None


@torch.compiler.assume_constant_result
def select(kernels: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that `kernels` stands for. One asked for by name runs or raises."""
    key = (kernels, device, dtype)
    if backend := _chosen.get(key):
        return backend
    require_choice("kernels", kernels, ("auto", *BACKENDS))
    if kernels != "auto":
        if reason := obstacle(kernels, device, dtype):
            raise FasError(f"kernels={kernels!r} cannot run on {dtype} tensors on {device}: {reason}")
        backend = kernels
    elif device.type == "cuda":
        if torch.cuda.is_current_stream_capturing() and device not in _trusted:
            return "reference"  # the check cannot run inside a capture, and nothing is trusted unchecked
        backend = _trusted_backend(device) if dtype is not torch.float64 else "reference"
    else:
        backend = "reference" if obstacle("cpp", device, dtype) else "cpp"
    _chosen[key] = backend
    return backend


_trusted: dict[torch.device, str] = {}


def _trusted_backend(device: torch.device) -> str:
    """The first GPU backend that agrees with the reference on this device."""
    from fas.ops.selfcheck import check  # it calls the operations, which import this module

    for backend in GPU_ORDER:
        if device not in _trusted and not obstacle(backend, device):
            if fault := check(backend, device).fault:
                warnings.warn(f"fas is passing over its {backend} kernels on {device}: {fault}", stacklevel=4)
            else:
                _trusted[device] = backend
    return _trusted.setdefault(device, "reference")

"""Calls into the compiled modules. `fields` are named as in the kernel's struct in csrc/common."""

import functools
import importlib
import os
import threading
from types import ModuleType
from typing import Any, NamedTuple

import torch  # before the modules, so that they share its OpenMP threads
from torch import Tensor

from fas.errors import require_choice
from fas.ops import private

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that kernels accumulate in, and keep parameters in, for tensors of `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


class ReadOnly(NamedTuple):
    """A field for a weight. A tensor's own `data_ptr` counts as a write, and would drop what is derived from it."""

    tensor: Tensor

    def data_ptr(self) -> int:
        return private.memory_address(self.tensor) + int(self.tensor.storage_offset()) * self.tensor.itemsize


class _Listening(threading.local):
    recorder: Any = None  # which is told of this thread's launches


listening = _Listening()


@functools.cache
def cpu_extension() -> ModuleType:
    return importlib.import_module("fas._cpu")


@functools.cache
def cpu_module() -> ModuleType:
    """The kernels for the best instruction set of this processor, or for the one in FAS_CPU_ISA."""
    module = cpu_extension()
    name = os.environ.get("FAS_CPU_ISA") or module.instruction_sets[0]
    require_choice("FAS_CPU_ISA for this processor", name, module.instruction_sets)
    return getattr(module, name)


def cpu(kernel: str, fields: dict[str, Any]) -> None:
    fields["dtype"] = DTYPE_CODES[fields["dtype"]]
    launch = getattr(cpu_module(), kernel)
    launch(torch.get_num_threads(), fields)
    if listening.recorder:
        listening.recorder.add_launch(launch, fields)


@functools.cache
def cuda_module() -> ModuleType:
    return importlib.import_module("fas._cuda")


def cuda(kernel: str, device: torch.device, fields: dict[str, Any]) -> None:
    """Queues a kernel on the device's current stream."""
    fields["dtype"] = DTYPE_CODES[fields["dtype"]]
    with torch.cuda.device(device):
        cuda_module().use_device(device.index)  # the module has a CUDA runtime of its own
        getattr(cuda_module(), kernel)(torch.cuda.current_stream().cuda_stream, fields)


def with_histogram_sizes(fields: dict[str, Any]) -> dict[str, Any]:
    batch, height, width, channels = fields["x"].shape
    bins = fields["centers"].shape[1]
    fields.update(batch=batch, height=height, width=width, channels=channels, bins=bins)
    fields.update(groups=0, dtype=fields["x"].dtype)
    return fields


def with_style_sizes(fields: dict[str, Any], token_space: bool) -> dict[str, Any]:
    domains, samples, length, channels = fields["tokens"].shape
    fields.update(domains=domains, samples=samples, length=length, channels=channels)
    fields.update(token_space=token_space, dtype=fields["tokens"].dtype)
    return fields


def gram_shape(tokens: Tensor, token_space: bool) -> tuple[int, int, int]:
    """Of `style_loss`'s Gram matrices; csrc/common/style.h has the two spaces."""
    domains, samples, length, channels = tokens.shape
    if token_space:
        return samples, domains * length, domains * length
    return domains * samples, channels, channels

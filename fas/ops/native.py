"""Calls into the compiled modules. Arguments follow the order of the structs in csrc/common."""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

import torch  # before the modules, so that they share its OpenMP threads

from fas.errors import require_choice

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that kernels accumulate in, and keep parameters in, for tensors of `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


@functools.cache
def cpu_module() -> ModuleType:
    """The kernels for the best instruction set of this processor, or for the one in FAS_CPU_ISA."""
    module = importlib.import_module("fas._cpu")
    name = os.environ.get("FAS_CPU_ISA") or module.instruction_sets[0]
    require_choice("FAS_CPU_ISA for this processor", name, module.instruction_sets)
    return getattr(module, name)


def cpu(kernel: str, *fields: Any) -> None:
    getattr(cpu_module(), kernel)(torch.get_num_threads(), *fields)


@functools.cache
def cuda_module() -> ModuleType:
    return importlib.import_module("fas._cuda")


def cuda(kernel: str, *fields: Any) -> None:
    """Queues a kernel on the current stream of the first tensor's device."""
    device = fields[0].device
    with torch.cuda.device(device):
        cuda_module().use_device(device.index)  # the module has a CUDA runtime of its own
        getattr(cuda_module(), kernel)(torch.cuda.current_stream().cuda_stream, *fields)

"""Argument checks. The kernels trust their pointers, so nothing reaches them unchecked."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fas.errors import FasError
from fas.ops.native import DTYPE_CODES
from fas.ops.registration import needs_gradient


def require_floats(operation: str, **tensors: Tensor) -> None:
    """All are dense floating-point tensors on one device."""
    device = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{operation}: {name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in DTYPE_CODES or tensor.layout is not torch.strided:
            raise TypeError(
                f"{operation}: {name} must be dense float32, bfloat16, float16 or float64, "
                f"not {tensor.dtype} ({tensor.layout})"
            )
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise FasError(f"{operation}: {name} is on {tensor.device}, but the input is on {device}")


def without_autocast(function: Callable[..., Tensor], first: Tensor, *rest: Any) -> Tensor:
    """Runs a reference in its inputs' own type, as the kernels do."""
    if first.is_meta:  # which has no autocast
        return function(first, *rest)
    with torch.autocast(first.device.type, enabled=False):
        return function(first, *rest)


def require_like(
    operation: str, name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """If the tensor is present at all."""
    if tensor is not None and (tensor.shape != shape or tensor.dtype is not dtype or tensor.device != device):
        raise FasError(
            f"{operation}: expected {dtype} {list(shape)} on {device} for {name}, "
            f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )


def require_frozen(operation: str, *weights: Tensor | None) -> None:
    if needs_gradient(*weights):
        raise FasError(f"{operation} gives the backbone no gradient. To train it, use kernels='reference'")

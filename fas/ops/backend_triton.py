"""The `triton` backend: launches the kernels of triton_kernels/, which are imported on first use."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

OPERATIONS = ("histogram", "style", "junction")


@functools.cache
def _kernels(name: str) -> ModuleType:
    return importlib.import_module(f"fas.triton_kernels.{name}")


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype is torch.float64:
        return "it has no float64 kernels"
    try:
        interpreted = _kernels("common").INTERPRETED.value
    except ImportError as error:
        return f"it is not installed ({error}); install Triton"
    if device.type == "cuda" or (interpreted and device.type == "cpu"):
        return None
    return "it needs CUDA tensors, or TRITON_INTERPRET=1"


def histogram_forward(**fields: Any) -> None:
    _kernels("histogram").forward(**fields)


def histogram_backward(**fields: Any) -> None:
    _kernels("histogram").backward(**fields)


def style_coefficients(tokens: Tensor) -> Tensor:
    """None are kept: the backward pass computes them again."""
    return tokens.new_empty(0, dtype=torch.float32)


def style_forward(*, tokens: Tensor, loss: Tensor, coefficients: Tensor | None) -> None:
    _kernels("style").forward(tokens=tokens, loss=loss)


def style_backward(*, tokens: Tensor, coefficients: Tensor, grad_loss: Tensor, grad_tokens: Tensor) -> None:
    _kernels("style").backward(tokens=tokens, grad_loss=grad_loss, grad_tokens=grad_tokens)


def junction_forward(*, dtype: torch.dtype, **fields: Any) -> None:
    _kernels("junction").forward(**fields)


def junction_backward(*, dtype: torch.dtype, **fields: Any) -> None:
    _kernels("junction").backward(**fields)

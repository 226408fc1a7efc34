"""The `triton` backend: launches the kernels of triton_kernels/, which are imported on first use."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.ops.checks import without_autocast
from fas.ops.linear import Epilogue

OPERATIONS = ("histogram", "style", "junction", "layers")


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


def layer_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue, slopes: Tensor | None, int8: bool
) -> Tensor:
    """epilogue(x weight^T + bias), in the type of `x`."""
    return _layer(x, weight, None if bias is None else bias.to(x.dtype), epilogue, slopes)


def layer_backward(grad: Tensor, weight: Tensor, slopes: Tensor | None, int8: bool) -> Tensor:
    """(grad weight) * slopes."""
    return _layer(grad, weight.T, None, Epilogue.NONE if slopes is None else Epilogue.TIMES_SLOPES, slopes)


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue, slopes: Tensor | None) -> Tensor:
    """The product is ours only where that saves a pass over its result."""
    kernels, weight = _kernels("layers"), weight.to(x.dtype)
    if epilogue is not Epilogue.NONE and kernels.has_product(x, weight):
        return kernels.product(x=x, weight=weight, bias=bias, epilogue=epilogue.name, slopes=slopes)
    y = without_autocast(F.linear, x.contiguous(), weight, bias)
    if epilogue is not Epilogue.NONE:
        kernels.finish(y=y, epilogue=epilogue.name, slopes=slopes)
    return y

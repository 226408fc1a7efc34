"""A frozen linear layer, or two around a GELU. Nothing is saved for the weights' gradients.

On a GPU, PyTorch's own layers already behave so. On a CPU the weights are packed, and the GELU keeps
only its derivative, so that the backward pass is two products and one multiplication.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.errors import FasError
from fas.ops.backends import select
from fas.ops.checks import require_frozen, require_like
from fas.ops.junction import quick_gelu
from fas.ops.linear import Ending, linear
from fas.ops.registration import operator


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def reference(x: Tensor, first: Layer, second: Layer | None = None, quick: bool = False) -> Tensor:
    x = F.linear(x, *first)
    return F.linear(quick_gelu(x) if quick else F.gelu(x), *second) if second else x


def frozen_layers(
    x: Tensor,
    first: Layer,
    second: Layer | None = None,
    quick: bool = False,
    *,
    int8: bool = False,
    kernels: str = "auto",
) -> Tensor:
    """`reference`, for weights of the type of `x`. With `int8`, the products are taken in 8 bits."""
    if select(kernels, x.device, x.dtype) != "cpp" or not x.numel():
        if int8 and x.numel():
            raise FasError("precision='int8' needs the cpp kernels, on a CPU")
        return reference(x, first, second, quick)
    if int8 and x.dtype is torch.float64:
        raise FasError("precision='int8' does not go with float64")
    width = x.shape[-1]
    for weight, bias in [first, second] if second else [first]:
        outputs = weight.shape[0]
        require_like("frozen_layers", x.device, [(weight, (outputs, width), x.dtype), (bias, (outputs,), x.dtype)])
        require_frozen("frozen_layers", weight, bias)
        width = outputs
    keep = x.requires_grad and torch.is_grad_enabled()
    return _forward(x, *first, *(second or (None, None)), quick, int8, keep)[0]


def _new_slopes(x: Tensor, first: Tensor, second: Tensor | None, keep: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], first.shape[0]) if keep and second is not None else (0,))


def _fake_forward(x: Tensor, first: Tensor, _: Any, second: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    y = x.new_empty((*x.shape[:-1], (first if second is None else second).shape[0]))
    return y, _new_slopes(x, first, second, rest[-1])


def _run_forward(
    x: Tensor,
    first: Tensor,
    first_bias: Tensor | None,
    second: Tensor | None,
    second_bias: Tensor | None,
    quick: bool,
    int8: bool,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    slopes = _new_slopes(x, first, second, keep)
    if second is None:
        return linear(x, first, first_bias, Ending.NONE, None, int8), slopes
    hidden = linear(x, first, first_bias, Ending.QUICK_GELU if quick else Ending.GELU, slopes if keep else None, int8)
    return linear(hidden, second, second_bias, Ending.NONE, None, int8), slopes


def _fake_backward(grad: Tensor, first: Tensor, *_: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], first.shape[1]))


def _run_backward(grad: Tensor, first: Tensor, second: Tensor | None, slopes: Tensor) -> Tensor:
    """Never in 8 bits: the gradients would not hold up."""
    if second is not None:
        grad = linear(grad, second.T, None, Ending.TIMES_SLOPES, slopes.contiguous(), False)
    return linear(grad, first.T, None, Ending.NONE, None, False)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1], inputs[3], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    return None if grad is None else _backward(grad, *ctx.saved_tensors), *[None] * 7


_backward = operator("frozen_layers_backward", _run_backward, _fake_backward)
_forward = operator("frozen_layers", _run_forward, _fake_forward, _save, _differentiate)

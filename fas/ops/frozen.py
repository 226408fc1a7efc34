"""A frozen linear layer, or two around a GELU. Nothing is saved for the weights' gradients.

On a GPU, PyTorch's own layers already behave so. On a CPU the weights are packed, and the GELU leaves
its derivative where its input was, so that the backward pass is two products and one multiplication.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.errors import FasError
from fas.ops import native
from fas.ops.backends import select
from fas.ops.checks import require_frozen, require_like
from fas.ops.junction import quick_gelu
from fas.ops.packing import product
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
    width = x.shape[-1]
    for weight, bias in [first, second] if second else [first]:
        outputs = weight.shape[0]
        require_like("frozen_layers", x.device, [(weight, (outputs, width), x.dtype), (bias, (outputs,), x.dtype)])
        require_frozen("frozen_layers", weight, bias)
        width = outputs
    keep = x.requires_grad and torch.is_grad_enabled()
    return _forward(x, *first, *(second or (None, None)), quick, int8, keep)[0]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _fake_forward(x: Tensor, first: Tensor, _: Any, second: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    slopes = (x.numel() // x.shape[-1], first.shape[0]) if second is not None and rest[-1] else (0,)
    return x.new_empty((*x.shape[:-1], (first if second is None else second).shape[0])), x.new_empty(slopes)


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
    y, slopes = product(first, int8)(_rows(x), _dense(first_bias)), x.new_empty(0)
    if second is not None:
        hidden = torch.empty_like(y) if keep else y
        native.cpu("gelu", y, hidden, y if keep else None, y.numel(), quick, native.DTYPE_CODES[y.dtype])
        y, slopes = product(second, int8)(hidden, _dense(second_bias)), y if keep else slopes
    return y.view(*x.shape[:-1], -1), slopes


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


def _fake_backward(grad: Tensor, first: Tensor, *_: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], first.shape[1]))


def _run_backward(grad: Tensor, first: Tensor, second: Tensor | None, slopes: Tensor) -> Tensor:
    """Never in 8 bits: the gradients would not hold up."""
    rows = _rows(grad)
    if second is not None:
        rows = product(second.T, False)(rows, None).mul_(slopes)
    return product(first.T, False)(rows, None).view(*grad.shape[:-1], -1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1], inputs[3], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    return None if grad is None else _backward(grad, *ctx.saved_tensors), *[None] * 7


_backward = operator("frozen_layers_backward", _run_backward, _fake_backward)
_forward = operator("frozen_layers", _run_forward, _fake_forward, _save, _differentiate)

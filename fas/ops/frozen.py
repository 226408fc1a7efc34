"""A frozen linear layer, or two around a GELU. Nothing is saved for the weights' gradients.

The GELU saves only its derivative, so that the backward pass is two products and one multiplication.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.errors import FasError
from fas.ops import selfcheck
from fas.ops.allocation import new_tokens
from fas.ops.backends import REFERENCE, launchers, select_for
from fas.ops.checks import require_frozen
from fas.ops.junction import quick_gelu
from fas.ops.linear import Epilogue
from fas.ops.native import sum_dtype
from fas.ops.registration import Named, needs_gradient, operator


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def reference(x: Tensor, first: Layer, second: Layer | None = None, quick: bool = False) -> Tensor:
    """On a CPU it rounds where the kernels do, after the activation. On a GPU it is PyTorch's own, in `x`'s type."""
    dtype = x.dtype
    wide = sum_dtype(dtype) if x.is_cpu else dtype

    def linear(x: Tensor, layer: Layer) -> Tensor:
        bias = None if layer.bias is None else layer.bias.to(dtype).to(wide)
        return F.linear(x.to(wide), layer.weight.to(dtype).to(wide), bias)

    y = linear(x, first)
    if second is not None:
        hidden = quick_gelu(y) if quick else F.gelu(y)
        y = linear(hidden.to(dtype), second)
    return y.to(dtype)


def frozen_layers(
    x: Tensor,
    first: Layer,
    second: Layer | None = None,
    quick: bool = False,
    *,
    int8: bool = False,
    kernels: str = "auto",
) -> Tensor:
    """`reference`, in the type of `x`. With `int8`, the products are taken in 8 bits."""
    backend = select_for("layers", kernels, x.device, x.dtype)
    if not x.numel():
        return reference(x, first, second, quick)
    if int8 and (backend != "cpp" or x.dtype is torch.float64):
        raise FasError("precision='int8' needs the cpp kernels, on a CPU, and does not go with float64")
    if backend == REFERENCE:
        return reference(x, first, second, quick)
    _check(first, x.shape[-1], x.device)
    if second is not None:
        _check(second, first.weight.shape[0], x.device)
    y, _ = _forward(
        x=x,
        first=first.weight,
        first_bias=first.bias,
        second=None if second is None else second.weight,
        second_bias=None if second is None else second.bias,
        quick=quick,
        int8=int8,
        save=needs_gradient(x),
        backend=backend,
    )
    return y


def _check(layer: Layer, inputs: int, device: torch.device) -> None:
    weight, bias = layer
    shape = weight.shape
    if len(shape) != 2 or shape[1] != inputs or weight.device != device:
        raise FasError(
            f"frozen_layers: expected a weight of {inputs} inputs on {device}, not {list(shape)} on {weight.device}"
        )
    if bias is not None and (bias.shape != (shape[0],) or bias.device != device):
        raise FasError(
            f"frozen_layers: expected a bias of {shape[0]} on {device}, not {list(bias.shape)} on {bias.device}"
        )
    require_frozen("frozen_layers", weight, bias)


def _new_slopes(x: Tensor, first: Tensor, second: Tensor | None, save: bool) -> Tensor:
    return new_tokens(x, (*x.shape[:-1], first.shape[0]) if save and second is not None else (0,))


def _new_outputs(x: Tensor, first: Tensor, second: Tensor | None, save: bool, **_: Any) -> tuple[Tensor, Tensor]:
    last = first if second is None else second
    return x.new_empty((*x.shape[:-1], last.shape[0])), _new_slopes(x, first, second, save)


def _run_forward(
    x: Tensor,
    first: Tensor,
    first_bias: Tensor | None,
    second: Tensor | None,
    second_bias: Tensor | None,
    quick: bool,
    int8: bool,
    save: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    layer = launchers(backend).layer_forward
    slopes = _new_slopes(x, first, second, save)
    if second is None:
        return layer(x, first, first_bias, Epilogue.NONE, slopes=None, int8=int8), slopes
    gelu = Epilogue.QUICK_GELU if quick else Epilogue.GELU
    hidden = layer(x, first, first_bias, gelu, slopes=slopes if save else None, int8=int8)
    return layer(hidden, second, second_bias, Epilogue.NONE, slopes=None, int8=int8), slopes


def _new_gradient(grad: Tensor, first: Tensor, **_: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], first.shape[1]))


def _run_backward(
    grad: Tensor, first: Tensor, second: Tensor | None, slopes: Tensor, int8: bool, backend: str
) -> Tensor:
    layer = launchers(backend).layer_backward
    if second is not None:
        grad = layer(grad, second, slopes=slopes.contiguous(), int8=int8)
    return layer(grad, first, slopes=None, int8=int8)


def _save(inputs: Named, output: tuple[Tensor, Tensor]) -> Named:
    _, slopes = output
    return {name: inputs[name] for name in ("first", "second", "int8", "backend")} | {"slopes": slopes}


def _differentiate(saved: Named, grad: Tensor) -> Named:
    return {"x": _backward(**saved, grad=grad)}


_backward = operator("frozen_layers_backward", _run_backward, _new_gradient)
_forward = operator("frozen_layers", _run_forward, _new_outputs, _save, _differentiate)


def _small_case(x: Tensor, *, kernels: str) -> Tensor:
    """Both activations. The weights are exact in every type."""
    width = x.shape[-1]
    values = torch.arange(2 * width * width, device=x.device).square().remainder(61).sub(30).div(128).to(x.dtype)
    first, second = Layer(values.view(-1, width), values[: 2 * width]), Layer(values.view(width, -1), None)
    return torch.cat([frozen_layers(x, first, second, quick, kernels=kernels) for quick in (False, True)])


selfcheck.CASES["layers"] = selfcheck.Case("layers", _small_case, [(2, 21, 192)], follows_tf32=True)

"""Token style regularisation (S-Adapter, Eq. 9-11). csrc/common/style.h derives what the kernels do."""

import itertools
from typing import Any

import torch
from torch import Tensor

from fas.errors import FasError
from fas.ops import native, selfcheck
from fas.ops.backends import REFERENCE, launchers, select_for
from fas.ops.checks import require_floats, without_autocast
from fas.ops.registration import Named, needs_gradient, operator


def reference(tokens: Tensor) -> Tensor:
    _, _, length, channels = tokens.shape
    grams = (tokens.mT @ tokens / (length * channels)).unbind()
    distances = [(a - b).square().sum((1, 2)) for a, b in itertools.combinations(grams, 2)]
    return torch.stack(distances).mean()


def style_loss(tokens: Tensor, *, kernels: str = "auto") -> Tensor:
    """The mean squared distance between the Gram matrices of sample i in each pair of domains.

    Args:
        tokens: [D, n, N, C]: D domains, n samples from each, N tokens, C channels.
        kernels: auto, cpp, triton, cuda or reference.

    Returns:
        A scalar in fp32, or in fp64 for fp64 tokens. It is zero with fewer than two domains.
    """
    require_floats("style_loss", tokens=tokens)
    if tokens.dim() != 4:
        raise FasError(f"style_loss: tokens must have shape [D, n, N, C], not {list(tokens.shape)}")
    backend = select_for("style", kernels, tokens.device, tokens.dtype)
    dtype = native.sum_dtype(tokens.dtype)
    if tokens.shape[0] < 2 or not tokens.numel():
        return tokens[:0].sum(dtype=dtype)
    if backend == REFERENCE:
        return without_autocast(reference, tokens.to(dtype))
    loss, _ = _forward(tokens=tokens, save=needs_gradient(tokens), backend=backend)
    return loss


def _new_outputs(tokens: Tensor, save: bool, backend: str) -> tuple[Tensor, Tensor]:
    """The loss, and the coefficients that the backward pass multiplies by."""
    loss = tokens.new_empty((), dtype=native.sum_dtype(tokens.dtype))
    return loss, launchers(backend).style_coefficients(tokens) if save else loss.new_empty(0)


def _new_gradient(tokens: Tensor, **_: Any) -> Tensor:
    return torch.empty_like(tokens, memory_format=torch.contiguous_format)


def _run_forward(tokens: Tensor, save: bool, backend: str) -> tuple[Tensor, Tensor]:
    loss, coefficients = _new_outputs(tokens, save, backend)
    launchers(backend).style_forward(tokens=tokens.contiguous(), loss=loss, coefficients=coefficients if save else None)
    return loss, coefficients


def _run_backward(tokens: Tensor, coefficients: Tensor, grad_loss: Tensor, backend: str) -> Tensor:
    grad_tokens = _new_gradient(tokens)
    launchers(backend).style_backward(
        tokens=tokens.contiguous(), coefficients=coefficients, grad_loss=grad_loss, grad_tokens=grad_tokens
    )
    return grad_tokens


def _save(inputs: Named, output: tuple[Tensor, Tensor]) -> Named:
    _, coefficients = output
    return inputs | {"coefficients": coefficients}


def _differentiate(saved: Named, grad_loss: Tensor) -> Named:
    if not saved.pop("save"):
        raise RuntimeError("style_loss: the forward pass saved nothing for a backward pass")
    return {"tokens": _backward(**saved, grad_loss=grad_loss)}


_backward = operator("style_loss_backward", _run_backward, _new_gradient)
_forward = operator("style_loss", _run_forward, _new_outputs, _save, _differentiate)

selfcheck.CASES["style_loss in channel space"] = selfcheck.Case(
    "style", style_loss, [(3, 2, 50, 80)], follows_tf32=True
)
selfcheck.CASES["style_loss in token space"] = selfcheck.Case("style", style_loss, [(2, 2, 5, 96)], follows_tf32=True)

"""One small call of each operation, for the tests that every operation must pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from fas.ops import cdc_histogram, style_loss
from fas.ops.attention import attention
from fas.ops.frozen import Layer, frozen_layers
from fas.ops.junction import Affine, Bottleneck, Update, junction
from tests.ops.support import histogram_inputs


def constant(shape, device, dtype):
    """A frozen weight: the same values in every type."""
    values = torch.arange(math.prod(shape), device=device).square().remainder(61).sub(30).div(16)
    return values.view(shape).to(dtype)


def junction_inputs(batch, dtype, tokens=7, prefix=2, dim=40, up=8, down=8):
    """The branch comes first, since it has the type under test."""
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    shapes = [
        (batch, tokens, dim),
        (batch, prefix, up),
        (batch, tokens - prefix, up),
        (dim, up),
        (dim,),
        (down, dim),
        (down,),
    ]
    values = [torch.randn(shape, dtype=wide) for shape in shapes]
    values[5] /= dim**0.5
    return [torch.randn(batch, tokens, dim).to(dtype), *values]


def call_junction(
    branch, residual, prefix, patches, up_weight, up_bias, down_weight, down_bias, *, kernels, without=()
):
    batch, tokens, dim = residual.shape
    scale, weight, bias = residual.new_ones(3, dim).cumsum(1).cumsum(0).remainder(7).sub(3).div(4)
    mask = torch.arange(batch * tokens * prefix.shape[2], device=residual.device).view(batch, tokens, -1) % 5 > 0
    parts = {
        "branch": branch,
        "scale": scale,
        "mask": mask,
        "hidden": Bottleneck(prefix, patches),
        "up": Affine(up_weight, up_bias),
    }
    update = Update(**{name: part for name, part in parts.items() if name not in without}, dropout=0.2)
    down = None if "down" in without else Affine(down_weight, down_bias)
    joined = junction(
        residual, update, Affine(weight, bias), 1e-6, down, prefix.shape[1], branch.dtype, kernels=kernels
    )
    return joined.total, joined.normed, *(joined.hidden or ())


def call_layers(x, *, kernels, hidden=24, quick=False, int8=False):
    dim = x.shape[-1]
    first, first_bias, second = (
        constant(shape, x.device, x.dtype) for shape in [(hidden or 9, dim), (hidden or 9,), (dim, hidden)]
    )
    return frozen_layers(
        x, Layer(first, first_bias), Layer(second, None) if hidden else None, quick, int8=int8, kernels=kernels
    )


@dataclass(frozen=True)
class Case:
    function: Callable  # of the inputs, and `kernels`
    inputs: Callable  # of the batch size and the activations' type
    backends: tuple = ("cpp", "triton", "cuda")  # that have kernels of their own for it


CASES = {
    "histogram": Case(cdc_histogram, lambda batch, dtype: histogram_inputs(batch, 5, 6, 8, 1, dtype)),
    "style-channels": Case(style_loss, lambda batch, dtype: [torch.randn(3, batch, 9, 8).to(dtype)]),
    "style-tokens": Case(style_loss, lambda batch, dtype: [torch.randn(2, batch, 2, 40).to(dtype)]),
    "junction": Case(call_junction, junction_inputs, ("cpp", "triton")),
    "attention": Case(attention, lambda batch, dtype: [torch.randn(batch, 9, 3, 2, 6).to(dtype)], ("cpp",)),
    "layers": Case(call_layers, lambda batch, dtype: [torch.randn(batch, 5, 16).to(dtype) / 4], ("cpp", "triton")),
}
PAIRS = [
    pytest.param((name, backend), marks=[] if backend == "cpp" else [pytest.mark.gpu])
    for name, case in CASES.items()
    for backend in case.backends
]

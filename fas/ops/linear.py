"""One frozen layer on a CPU: its matrix product, bias and activation.

Our own kernel does all of it in one pass where that was measured to win. Otherwise torch takes the product,
with oneDNN and a packed weight where it can, and a pass of ours ends it.
"""

import functools
import platform
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.ops import native
from fas.ops.checks import without_autocast
from fas.ops.packing import packed

PANEL = 64  # outputs, as in csrc/cpu/linear.cpp
ROWS_HINT = 1024  # oneDNN picks a layout by the rows to come


class Ending(IntEnum):
    """A GELU also writes its derivative to `slopes`, if that is given."""

    NONE = 0
    GELU = 1
    QUICK_GELU = 2
    TIMES_SLOPES = 3


class Matrix(NamedTuple):
    laid_out: Tensor
    scales: Tensor | None = None  # of each output's 8-bit codes
    sums: Tensor | None = None  # of each output's weights, for the tokens' offsets


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, ending: Ending, slopes: Tensor | None, int8: bool) -> Tensor:
    """With `int8`, each token has a scale and an offset of its own, so no image affects another's score."""
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    outputs, inputs = weight.shape
    rows, dtype = x.numel() // inputs, native.DTYPE_CODES[x.dtype]
    ranges = scales = sums = panels = None
    if _has_own_product(x.dtype, inputs, int8):
        panels, scales, sums = packed(weight, _codes_in_panels if int8 else _in_panels)
        y = x.new_empty((*x.shape[:-1], outputs))
    elif int8:
        codes, scales, sums = packed(weight, _codes_for_onednn)
        y = x.new_empty((*x.shape[:-1], outputs))
        tokens, ranges = x.new_empty((rows, inputs), dtype=torch.uint8), x.new_empty((rows, 2), dtype=torch.float32)
        native.cpu("quantize", x, tokens, ranges, rows, inputs, dtype)
        unscaled = x.new_ones(1, dtype=torch.float32), x.new_zeros(1, dtype=torch.long)
        x = torch.ops.onednn.qlinear_pointwise.default(
            tokens, 1.0, 0, codes, *unscaled, None, 1.0, 0, torch.float32, "none", [], ""
        )
    else:
        x = y = _product(x, weight, bias)
        if ending is Ending.NONE:
            return y
        bias = None
    kernel = "end_linear" if panels is None else "linear"
    native.cpu(kernel, x, panels, ranges, scales, sums, bias, y, slopes, rows, inputs, outputs, ending, dtype)
    return y


def _has_own_product(dtype: torch.dtype, inputs: int, int8: bool) -> bool:
    """fp32 with AVX2; bf16 and 8 bits with AVX512-BF16, unless oneDNN can use AMX."""
    if getattr(native.cpu_module(), "linear_dtype", None) != native.DTYPE_CODES[dtype]:
        return False
    return not int8 if dtype is torch.float32 else not inputs % 4 and not _has_amx()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _onednn_runs(weight.dtype):
        return without_autocast(F.linear, x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(x, packed(weight, _for_onednn), bias, "none", [], "")


@functools.cache
def _has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


@functools.cache
def _onednn_runs(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or platform.machine() != "x86_64":
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype is torch.float32


def _for_onednn(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), ROWS_HINT)


def _in_panels(weight: Tensor) -> Matrix:
    whole = F.pad(weight, (0, 0, 0, -len(weight) % PANEL)).contiguous()
    return Matrix(whole.view(torch.int32).unflatten(0, (-1, PANEL)).mT.contiguous())


def _as_codes(weight: Tensor) -> Matrix:
    scales = weight.abs().amax(1).float().clamp_min(1e-30) / 127
    codes = (weight / scales[:, None]).round_()
    return Matrix(codes.to(torch.int8).contiguous(), scales, codes.sum(1) * scales)


def _codes_in_panels(weight: Tensor) -> Matrix:
    codes, scales, sums = _as_codes(weight)
    return Matrix(_in_panels(codes).laid_out, scales, sums)


def _codes_for_onednn(weight: Tensor) -> Matrix:
    codes, scales, sums = _as_codes(weight)
    return Matrix(torch.ops.onednn.qlinear_prepack(codes, [ROWS_HINT, weight.shape[1]]), scales, sums)

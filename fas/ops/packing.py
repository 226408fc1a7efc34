"""CPU matrix products with a frozen weight, which is laid out for oneDNN once and then reused."""

import functools
import platform
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.ops import native

Product = Callable[[Tensor, Tensor | None], Tensor]  # of [rows, inputs] and a bias

# Keyed by storage, so that a packed copy lives as long as its weight and follows `.to()`.
_products: WeakKeyDictionary[Any, dict[Any, tuple[int, Tensor, Product]]] = WeakKeyDictionary()


def product(weight: Tensor, int8: bool) -> Product:
    """`F.linear` with this weight, which may be a transposed view."""
    views = _products.setdefault(weight.untyped_storage(), {})
    key = weight.storage_offset(), weight.shape, weight.stride(), int8
    # A change through `.data` leaves the version alone, so some of the values are compared too.
    version, sample = 0 if weight.is_inference() else weight._version, weight.diagonal()[:16]
    if not (known := views.get(key)) or known[0] != version or not torch.equal(known[1], sample):
        if not int8 and not _onednn_runs(weight.dtype):
            return lambda x, bias: F.linear(x, weight, bias)
        known = views[key] = version, sample.clone(), (_in_int8 if int8 else _packed)(weight.detach())
    return known[2]


@functools.cache
def _onednn_runs(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or platform.machine() != "x86_64":
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype is torch.float32


def _packed(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)  # a hint of the rows to come
    return lambda x, bias: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def _in_int8(weight: Tensor) -> Product:
    """A scale for each output, and a scale and offset for each token: no image affects another's score."""
    outputs, inputs = weight.shape
    weight = weight.float()
    scales = weight.abs().amax(1).clamp_min(1e-30) / 127
    codes = (weight / scales[:, None]).round().to(torch.int8).contiguous()
    sums = codes.sum(1) * scales
    packed = torch.ops.onednn.qlinear_prepack(codes, [1024, inputs])
    zero_points, no_bias = torch.zeros(outputs, dtype=torch.long), torch.zeros(outputs)

    def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
        rows, dtype = len(x), native.DTYPE_CODES[x.dtype]
        tokens, ranges = (
            torch.empty_like(x, dtype=torch.uint8),
            x.new_empty((2, rows), dtype=torch.float32).unbind(),
        )
        native.cpu("quantize", x, tokens, *ranges, rows, inputs, dtype)
        raw = torch.ops.onednn.qlinear_pointwise.default(
            tokens, 1.0, 0, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        y = x.new_empty((rows, outputs))
        native.cpu(
            "dequantize",
            raw,
            *ranges,
            sums,
            no_bias if bias is None else bias.float(),
            y,
            rows,
            outputs,
            dtype,
        )
        return y

    return multiply

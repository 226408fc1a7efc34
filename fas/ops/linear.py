"""One frozen layer on a CPU: its matrix product, bias and activation.

Our own kernel does all of it in one pass, and reads the weight where it lies. Where it has no instructions
for the type, or the processor has AMX, torch takes the product and a pass of ours is the epilogue.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.ops import native, private
from fas.ops.checks import without_autocast
from fas.ops.derived import derived

PANEL = 64  # outputs, as in csrc/cpu/panels.h


class Epilogue(IntEnum):
    """A GELU also writes its derivative to `slopes`, if that is given."""

    NONE = 0
    GELU = 1
    QUICK_GELU = 2
    TIMES_SLOPES = 3


class Codes(NamedTuple):
    """A weight in 8 bits."""

    codes: Tensor
    scales: Tensor  # of each output's codes
    sums: Tensor  # of each output's weights, for the tokens' offsets


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue, slopes: Tensor | None, int8: bool
) -> Tensor:
    """epilogue(x weight^T + bias), in the type of `x`."""
    if bias is not None:
        bias = (bias if bias.dtype is x.dtype else bias.to(x.dtype)).contiguous()
    if int8:
        return _in_8_bits(x.contiguous(), weight, bias, epilogue, slopes)
    return _in_floats(x.contiguous(), weight, False, bias, epilogue, slopes)


def backward(grad: Tensor, weight: Tensor, slopes: Tensor | None, int8: bool) -> Tensor:
    """(grad weight) * slopes."""
    epilogue = Epilogue.NONE if slopes is None else Epilogue.TIMES_SLOPES
    return _in_floats(grad.contiguous(), weight, True, None, epilogue, slopes)


def _in_floats(
    x: Tensor, weight: Tensor, transposed: bool, bias: Tensor | None, epilogue: Epilogue, slopes: Tensor | None
) -> Tensor:
    if not _has_own_product(x):
        y = _torch_product(x, weight, transposed, bias)
        if epilogue is not Epilogue.NONE:
            _launch("linear_epilogue", x, y, product=y, transposed=False, epilogue=epilogue, slopes=slopes)
        return y
    weight = _in_type(weight, x.dtype).contiguous()
    y = _new_output(x, weight.shape[1 if transposed else 0])
    _launch("linear", x, y, weight=weight, transposed=transposed, bias=bias, epilogue=epilogue, slopes=slopes)
    return y


def _in_8_bits(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue, slopes: Tensor | None) -> Tensor:
    """Each token has a scale and an offset of its own, so no image affects another's score."""
    y = _new_output(x, weight.shape[0])
    fields: dict[str, Any] = {"transposed": False, "bias": bias, "epilogue": epilogue, "slopes": slopes}
    if x.dtype is torch.bfloat16 and _has_own_product(x):
        codes, scales, sums = derived(weight, _codes_in_panels)
        _launch("linear", x, y, codes=codes, code_scales=scales, code_sums=sums, **fields)
        return y
    codes, scales, sums = derived(weight, _codes_for_onednn)
    rows, inputs = x.view(-1, x.shape[-1]).shape
    tokens = x.new_empty((rows, inputs), dtype=torch.uint8)
    ranges = x.new_empty((rows, 2), dtype=torch.float32)
    sizes = {"rows": rows, "columns": inputs, "dtype": x.dtype}
    native.cpu("quantize", {"values": x, "codes": tokens, "ranges": ranges, **sizes})
    product = private.onednn_product_of_codes(tokens, codes)
    _launch("linear_epilogue", x, y, product=product, ranges=ranges, code_scales=scales, code_sums=sums, **fields)
    return y


def _new_output(x: Tensor, outputs: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def _launch(kernel: str, x: Tensor, y: Tensor, **fields: Any) -> None:
    inputs = x.shape[-1]
    fields.update(x=x, y=y, rows=x.numel() // inputs, inputs=inputs, outputs=y.shape[-1], dtype=x.dtype)
    native.cpu(kernel, fields)


def _has_own_product(x: Tensor) -> bool:
    kernels = native.cpu_module()
    if not hasattr(kernels, "linear"):
        return False
    if x.dtype is torch.bfloat16:
        return kernels.linear_takes_bf16 and x.shape[-1] % 4 == 0 and not private.has_amx()
    return x.dtype is torch.float32


def _torch_product(x: Tensor, weight: Tensor, transposed: bool, bias: Tensor | None) -> Tensor:
    if transposed:
        weight = weight.T
    if private.onednn_runs(x.dtype):
        return private.onednn_linear(x, derived(weight, _for_onednn, x.dtype), bias)
    return without_autocast(F.linear, x, _in_type(weight, x.dtype), bias)


def _in_type(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The types differ where a ViT with fp32 weights runs under autocast."""
    return weight if weight.dtype is dtype else derived(weight, Tensor.to, dtype)


def _for_onednn(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return private.onednn_pack(weight.to(dtype))


def _quantize(weight: Tensor) -> Codes:
    scales = weight.abs().amax(1).float().clamp_min(1e-30) / 127
    codes = (weight / scales[:, None]).round_().float()
    return Codes(codes.to(torch.int8).contiguous(), scales, codes.sum(1) * scales)


def _codes_in_panels(weight: Tensor) -> Codes:
    codes, scales, sums = _quantize(weight)
    whole_panels = F.pad(codes, (0, 0, 0, -len(codes) % PANEL))
    words = whole_panels.view(torch.int32).unflatten(0, (-1, PANEL))
    return Codes(words.mT.contiguous(), scales, sums)


def _codes_for_onednn(weight: Tensor) -> Codes:
    codes, scales, sums = _quantize(weight)
    return Codes(private.onednn_pack_codes(codes), scales, sums)

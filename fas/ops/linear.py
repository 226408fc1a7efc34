"""One frozen layer on a CPU: its matrix product, bias and activation.

Our own kernel does all of it in one pass, and reads the weight where it lies. Where it has no instructions
for the type, or the processor has AMX, torch takes the product and a pass of ours is the epilogue.
"""

import math
from enum import IntEnum
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.errors import FasError
from fas.ops import native, private
from fas.ops.allocation import new_tokens
from fas.ops.checks import without_autocast
from fas.ops.derived import derived

PANEL = 64  # outputs, as in csrc/cpu/panels.h
CODE_GROUP = 64  # inputs, as in csrc/common/block.h
NO_INT8 = "precision 'int8' needs an x86 processor with AVX2"


class Epilogue(IntEnum):
    """A GELU also writes its derivative to `slopes`, if that is given."""

    NONE = 0
    GELU = 1
    QUICK_GELU = 2
    TIMES_SLOPES = 3


class Codes(NamedTuple):
    """A rotated weight in 8 bits; csrc/cpu/hadamard.h says why it is rotated."""

    codes: Tensor
    scales: Tensor  # of each output's codes
    sums: Tensor  # of each output's weights, for the tokens' offsets


def has_int8() -> bool:
    """Whether this processor has the 8-bit products: any x86 from AVX2 on."""
    try:
        return hasattr(native.cpu_module(), "linear") or _onednn_takes_codes()
    except ImportError:
        return False


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue, slopes: Tensor | None, int8: bool
) -> Tensor:
    """epilogue(x weight^T + bias), in the type of `x`."""
    if bias is not None:
        bias = (bias if bias.dtype is x.dtype else bias.to(x.dtype)).contiguous()
    product = _in_8_bits if int8 else _in_floats
    return product(x.contiguous(), weight, False, bias, epilogue, slopes)


def backward(grad: Tensor, weight: Tensor, slopes: Tensor | None, int8: bool) -> Tensor:
    """(grad weight) * slopes."""
    epilogue = Epilogue.NONE if slopes is None else Epilogue.TIMES_SLOPES
    product = _in_8_bits if int8 else _in_floats
    return product(grad.contiguous(), weight, True, None, epilogue, slopes)


def _in_floats(
    x: Tensor, weight: Tensor, transposed: bool, bias: Tensor | None, epilogue: Epilogue, slopes: Tensor | None
) -> Tensor:
    if not _has_own_product(x):
        y = _torch_product(x, weight, transposed, bias)
        if epilogue is not Epilogue.NONE:
            _launch("linear_epilogue", x, y, product=y, epilogue=epilogue, slopes=slopes)
        return y
    weight = _in_type(weight, x.dtype).contiguous()
    y = _new_output(x, weight.shape[1 if transposed else 0])
    fields = {"bias": bias, "epilogue": epilogue, "slopes": slopes}
    _launch("linear", x, y, weight=native.ReadOnly(weight), transposed=transposed, **fields)
    return y


def _in_8_bits(
    x: Tensor, weight: Tensor, transposed: bool, bias: Tensor | None, epilogue: Epilogue, slopes: Tensor | None
) -> Tensor:
    """Each token has a scale and an offset of its own, so no image affects another's score."""
    if not has_int8():
        raise FasError(NO_INT8)
    kernels = native.cpu_module()
    y = _new_output(x, weight.shape[1 if transposed else 0])
    fields: dict[str, Any] = {"bias": bias, "epilogue": epilogue, "slopes": slopes}
    if _prefers_onednn(kernels):
        codes, scales, sums = derived(weight, _codes_for_onednn, transposed, kernels)
        tokens, ranges = _quantize_tokens(x)
        product = private.onednn_product_of_codes(tokens, codes)
        _launch("linear_epilogue", x, y, product=product, ranges=ranges, code_scales=scales, code_sums=sums, **fields)
    else:
        in_pairs = not kernels.has_vnni
        codes, scales, sums = derived(weight, _quantize, transposed, kernels, in_pairs)
        _launch("linear", x, y, codes=codes, code_scales=scales, code_sums=sums, in_pairs=in_pairs, **fields)
    return y


def _onednn_takes_codes() -> bool:
    """Without VNNI, its 8-bit products saturate."""
    return private.has_vnni() and private.onednn_runs(torch.float32)


def _prefers_onednn(kernels: ModuleType) -> bool:
    """For codes: where the processor has AMX, or FAS_CPU_ISA has taken our own product away."""
    return not hasattr(kernels, "linear") or (kernels.linear_takes_bf16 and private.has_amx() and _onednn_takes_codes())


def _new_output(x: Tensor, outputs: int) -> Tensor:
    return new_tokens(x, (*x.shape[:-1], outputs))


def _launch(kernel: str, x: Tensor, y: Tensor, **fields: Any) -> None:
    inputs = x.shape[-1]
    fields = {"transposed": False, "in_pairs": False} | fields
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


def _padded(inputs: int) -> int:
    return inputs + -inputs % CODE_GROUP


def _quantize_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """Their codes, and each token's scale and offset."""
    rows, inputs = x.view(-1, x.shape[-1]).shape
    codes = x.new_empty((rows, _padded(inputs)), dtype=torch.uint8)
    ranges = x.new_empty((rows, 2), dtype=torch.float32)
    sizes = {"rows": rows, "columns": inputs, "dtype": x.dtype}
    native.cpu("quantize", {"values": x, "codes": codes, "ranges": ranges, **sizes})
    return codes, ranges


def _quantize(weight: Tensor, transposed: bool, kernels: ModuleType, in_pairs: bool) -> Codes:
    """The codes suit only the instruction set of `kernels`, which is the one in use."""
    weight = (weight.T if transposed else weight).contiguous()
    if weight.dtype not in (torch.bfloat16, torch.float16):
        weight = weight.float()
    outputs, inputs = weight.shape
    made = {
        "codes": weight.new_empty((math.ceil(outputs / PANEL), _padded(inputs) // 4, PANEL), dtype=torch.int32),
        "scales": weight.new_empty(outputs, dtype=torch.float32),
        "sums": weight.new_empty(outputs, dtype=torch.float32),
    }
    sizes = {"outputs": outputs, "inputs": inputs, "in_pairs": in_pairs, "dtype": weight.dtype}
    native.cpu("quantize_weight", {"weight": weight, **made, **sizes})
    return Codes(**made)


def _codes_for_onednn(weight: Tensor, transposed: bool, kernels: ModuleType) -> Codes:
    panels, scales, sums = _quantize(weight, transposed, kernels, in_pairs=False)
    rows = panels.mT.contiguous().flatten(0, 1)[: len(scales)]
    return Codes(private.onednn_pack_codes(rows.view(torch.int8)), scales, sums)

"""Which type the frozen backbone computes in. Trainable weights and the residual stream stay fp32."""

from typing import get_args

import torch

from fas.errors import FasError, require_choice
from fas.ops import private
from fas.ops.linear import NO_INT8, has_int8
from fas.settings.model import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` takes 16 bits only where the hardware multiplies them itself. So does `int8`, between its products."""
    require_choice("precision", precision, get_args(Precision))
    if precision in DTYPES:
        return DTYPES[precision]
    if precision == "int8" and not (device.type == "cpu" and has_int8()):
        raise FasError(NO_INT8)
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        if capability >= (8, 0):
            return torch.bfloat16
        return torch.float16 if capability >= (7, 0) else torch.float32
    return torch.bfloat16 if device.type == "cpu" and private.has_avx512_bf16() else torch.float32

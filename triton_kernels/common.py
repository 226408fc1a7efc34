"""What every Triton kernel here needs: exact products, rounded stores and a launch on the right device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl

# The interpreter multiplies bf16 wrongly and truncates it on a store, both without an error.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
MAX_REGISTERS = 255  # all that a thread can have. Unless told so, ptxas spills a few to reach a rounder number


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b on tensor cores. fp32 takes three tf32 products, since one keeps only ten bits."""
    if INTERPRETED:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif a.dtype == tl.bfloat16 and b.dtype == tl.bfloat16:
        total = tl.dot(a, b, total)
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="tf32x3")
    return total


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As fp32, and zero where masked."""
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Rounds fp32 values to the nearest of the pointers' type."""
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
        tl.store(pointers, nearest.to(tl.bfloat16, bitcast=True), mask=mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    """Triton launches on the current device, so make that the first tensor's."""
    device = next(value.device for value in arguments.values() if isinstance(value, torch.Tensor))
    guard: AbstractContextManager[Any] = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with guard:
        kernel[grid](**arguments, maxnreg=MAX_REGISTERS)


def block_size(size: int, least: int, most: int) -> int:
    return max(least, min(most, 1 << (size - 1).bit_length()))


def blocks(size: int, block: int) -> int:
    return -(-size // block)

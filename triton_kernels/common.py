"""What every Triton kernel here needs: exact products, rounded stores and a launch on the right device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl

# The interpreter multiplies bf16 wrongly and truncates it on a store, both without an error.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
ROCM = tl.constexpr(torch.version.hip is not None)  # whose Triton knows neither tf32x3 nor maxnreg
# All the registers that a thread can have. Unless told so, ptxas spills a few to reach a rounder number.
OPTIONS = {} if ROCM else {"maxnreg": 255}


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b. fp32 takes three tf32 products, since one keeps only ten bits; or plain multiply-adds.

    From 64 rows on, Hopper and Blackwell would take the three with their asynchronous instructions, in forms that are
    reported to miscompile: an operand in registers (triton-lang/triton#9433), 8 columns of tf32 (#10629), and products
    chained through one accumulator (#10821). tests/ops/test_triton_build.py looks for those in the compiled code.
    """
    if INTERPRETED:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif a.dtype == b.dtype and a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    elif ROCM or a.shape[0] >= 64:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="tf32x3")
    return total


@triton.jit
def dot_for(a: tl.tensor, b: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """a @ b of fp32 values, in a model that computes in TYPE. Beside bf16's eight bits, one tf32 product is enough."""
    total = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    if tl.bfloat16 != TYPE or ROCM or a.shape[0] >= 64:
        total = dot(a, b, total)
    elif INTERPRETED:
        total = dot(_as_tf32(a), _as_tf32(b), total)
    else:
        total = tl.dot(a, b, total, input_precision="tf32")
    return total


@triton.jit
def _as_tf32(x: tl.tensor) -> tl.tensor:
    """What tensor cores read of it, which the interpreter does not model."""
    return (x.to(tl.uint32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)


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
        kernel[grid](**(OPTIONS | arguments))


def capability(device: torch.device) -> tuple[int, int]:
    """The interpreter stands in for an H100."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)


def block_size(size: int, least: int, most: int) -> int:
    return max(least, min(most, 1 << (size - 1).bit_length()))


def blocks(size: int, block: int) -> int:
    return -(-size // block)

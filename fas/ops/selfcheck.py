"""Compares a backend with the float64 reference on small inputs: for `auto` and `fas doctor`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Of the largest value. All lie well above rounding and well below any fault; tf32 fails the first.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 5e-3}


@dataclass(frozen=True)
class Case:
    operation: str
    function: Callable[..., Tensor]  # of the inputs, and `kernels`
    shapes: list[tuple[int, ...]]  # of the inputs. The first takes the type under test
    follows_tf32: bool = False  # torch takes its products, so in tf32 if the user has asked for that


CASES: dict[str, Case] = {}  # each operation's module adds its own


@dataclass(frozen=True)
class Result:
    error: float  # the largest in fp32, relative to the largest value
    fault: str | None = None
    ran: bool = True  # or else the fault is an exception


class _Error(NamedTuple):
    case: str
    dtype: torch.dtype
    found: float
    allowed: float


def describe(error: Exception) -> str:
    """In a line. A compiler's message quotes the source first, and ends with what is wrong."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1].strip()}"


def compare(
    backend: str, operations: Collection[str], device: torch.device, dtypes: Sequence[torch.dtype] | None = None
) -> Result:
    if dtypes is None:
        has_bf16 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
        dtypes = [dtype for dtype in TOLERANCES if has_bf16 or dtype is not torch.bfloat16]
    # A new thread has none of the caller's autocast, no_grad, checkpointing or tracing state.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_judge, _errors(backend, operations, device, dtypes)).result()


def _judge(errors: Iterator[_Error]) -> Result:
    worst = 0.0
    try:
        for name, dtype, error, allowed in errors:
            if not error <= allowed:
                return Result(error, f"{name} in {dtype} differs from the reference by {error:.1e}")
            worst = max(worst, error if dtype is torch.float32 else 0.0)
    except torch.OutOfMemoryError:  # no fault of the backend's
        raise
    except Exception as error:  # a driver or compiler can fail in any way
        return Result(float("nan"), describe(error), ran=False)
    return Result(worst)


def _errors(
    backend: str, operations: Collection[str], device: torch.device, dtypes: Sequence[torch.dtype]
) -> Iterator[_Error]:
    generator = torch.Generator().manual_seed(0)
    for name, case in CASES.items():
        if case.operation not in operations:
            continue
        for dtype in dtypes:
            inputs = [
                torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") / 3 for shape in case.shapes
            ]
            inputs[0] = inputs[0].to(dtype)
            expected = _run(case.function, [value.double() for value in inputs], "reference")
            inputs = [value.to(device) for value in inputs]
            allowed = TOLERANCES[dtype]
            if case.follows_tf32 and dtype is torch.float32:
                allowed += 2 * _largest_error(_run(case.function, inputs, "reference"), expected)
            yield _Error(name, dtype, _largest_error(_run(case.function, inputs, backend), expected), allowed)


def _largest_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """NaN if any is."""
    errors = [(ours.cpu() - exact).abs().max() / exact.abs().max() for ours, exact in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def _run(function: Callable[..., Tensor], inputs: list[Tensor], backend: str) -> list[Tensor]:
    inputs = [value.detach().requires_grad_() for value in inputs]
    output = function(*inputs, kernels=backend)
    # Uneven, and exact in every type.
    upstream = (torch.arange(output.numel(), device=output.device) % 7 + 1).view(output.shape).to(output.dtype)
    if not output.dim():  # a loss, which training scales too, or its gradient would underflow in fp16
        upstream = upstream * 1024
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]

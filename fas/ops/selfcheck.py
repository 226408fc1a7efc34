"""Compares a backend with the float64 reference on a small input: for `auto` and `fas doctor`."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from fas.ops.histogram import cdc_histogram
from fas.ops.junction import Affine, Bottleneck, Update, junction
from fas.ops.style import style_loss

# Of the largest value. Both lie well above rounding and well below any fault; tf32 fails the first.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def _junction(branch: Tensor, residual: Tensor, hidden: Tensor, *layers: Tensor, kernels: str) -> Tensor:
    update = Update(branch, None, Bottleneck(hidden[:, :1], hidden[:, 1:]), Affine(*layers[:2]), hidden > 0, 0.5)
    norm = Affine(*residual.detach()[0, :2])
    total, normed, narrow = junction(
        residual, update, norm, 1e-6, Affine(*layers[2:]), 1, branch.dtype, kernels=kernels
    )
    return torch.cat([total, normed, torch.cat(narrow or (), 1)], 2)


Shapes = list[tuple[int, ...]]
CASES: dict[str, tuple[Callable[..., Tensor], Shapes]] = {
    "cdc_histogram": (cdc_histogram, [(3, 14, 14, 8), (8, 8, 3, 3), (8, 1), (8, 1)]),
    "style_loss in channel space": (style_loss, [(3, 2, 50, 80)]),
    "style_loss in token space": (style_loss, [(2, 2, 5, 96)]),
    "junction": (_junction, [(2, 21, 96), (2, 21, 96), (2, 21, 8), (96, 8), (96,), (8, 96), (8,)]),
}


@dataclass(frozen=True)
class Result:
    error: float  # the largest in fp32, relative to the largest value
    fault: str | None = None


def check(backend: str, device: torch.device) -> Result:
    # A new thread has none of the caller's autocast, no_grad, checkpointing or tracing state.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_check, backend, device).result()


def _check(backend: str, device: torch.device) -> Result:
    worst = 0.0
    try:
        for name, dtype, error in _errors(backend, device):
            if not error <= TOLERANCES[dtype]:
                return Result(error, f"{name} in {dtype} differs from the reference by {error:.1e}")
            worst = max(worst, error if dtype is torch.float32 else 0.0)
    except Exception as error:  # a driver or compiler can fail in any way
        return Result(float("nan"), f"{type(error).__name__}: {error}")
    return Result(worst)


def _errors(backend: str, device: torch.device) -> Iterator[tuple[str, torch.dtype, float]]:
    generator = torch.Generator().manual_seed(0)
    native_bf16 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    for name, (function, shapes) in CASES.items():
        if (name, backend) == ("junction", "cuda"):  # it has none of its own
            continue
        for dtype in TOLERANCES if native_bf16 else [torch.float32]:
            inputs = [torch.randn(shape, generator=generator, device="cpu").float() / 3 for shape in shapes]
            inputs[0] = inputs[0].to(dtype)
            expected = _run(function, [value.double() for value in inputs], "reference")
            found = _run(function, [value.to(device) for value in inputs], backend)
            for ours, exact in zip(found, expected, strict=True):
                yield name, dtype, float((ours.cpu() - exact).abs().max() / exact.abs().max())


def _run(function: Callable[..., Tensor], inputs: list[Tensor], backend: str) -> list[Tensor]:
    inputs = [value.detach().requires_grad_() for value in inputs]
    output = function(*inputs, kernels=backend)
    # Uneven, and exact in every type.
    upstream = (torch.arange(output.numel(), device=output.device) % 7 + 1).view(output.shape).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]

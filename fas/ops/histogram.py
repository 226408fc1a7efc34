"""Central-difference convolution fused with an RBF soft histogram (S-Adapter, Eq. 3-8)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.errors import FasError
from fas.ops import native, selfcheck
from fas.ops.backends import REFERENCE, launchers, select_for
from fas.ops.checks import require_floats, without_autocast
from fas.ops.registration import Named, operator

MAX_CHANNELS = 64
MAX_BINS = 16


def central_difference_conv(x: Tensor, weight: Tensor, theta: float) -> Tensor:
    """[B, H, W, C] -> [B, C, H, W]. The difference term folds into the centre tap."""
    if theta:
        weight = weight - F.pad(theta * weight.sum((2, 3), keepdim=True), (1, 1, 1, 1))
    return F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1)


def reference(x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, theta: float) -> Tensor:
    z = central_difference_conv(x, weight, theta).permute(0, 2, 3, 1)
    bins = torch.exp(-(widths * (z.unsqueeze(-1) - centers)).square()).flatten(3).permute(0, 3, 1, 2)
    if bins.is_cuda:  # in some versions, CUDA's channels-last pooling forgets the padding in its gradient
        bins = bins.contiguous()
    pooled = F.avg_pool2d(bins, 3, stride=1, padding=1, count_include_pad=False)
    return pooled.permute(0, 2, 3, 1)


def cdc_histogram(
    x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, *, theta: float = 0.7, kernels: str = "auto"
) -> Tensor:
    """Local soft histograms of a central-difference convolution.

    Args:
        x: [B, H, W, C], with C up to 64.
        weight: [C, C, 3, 3], as for `conv2d`.
        centers: [C, K], with K up to 16.
        widths: [C, K]; a larger value gives a narrower bin.
        theta: how much of the centre token is subtracted from each neighbour.
        kernels: auto, cpp, triton, cuda or reference.

    Returns:
        [B, H, W, C * K] in the type of `x`, under autocast too. Sums are taken in fp32 or fp64.
    """
    _check(x, weight, centers, widths)
    backend = select_for("histogram", kernels, x.device, x.dtype)
    dtype = native.sum_dtype(x.dtype)
    if not weight.dtype is centers.dtype is widths.dtype is dtype:
        weight, centers, widths = weight.to(dtype), centers.to(dtype), widths.to(dtype)
    if not x.numel():  # no launch can be empty, and nor can conv2d's map; the gradients are zero
        return (x.unsqueeze(-1) * centers * widths * weight.sum()).flatten(3).to(x.dtype)
    if backend == REFERENCE:
        return without_autocast(reference, x.to(dtype), weight, centers, widths, theta).to(x.dtype).contiguous()
    return _forward(x=x, weight=weight, centers=centers, widths=widths, theta=float(theta), backend=backend)


def _check(x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor) -> None:
    require_floats("cdc_histogram", x=x, weight=weight, centers=centers, widths=widths)
    shape, bins = x.shape, centers.shape
    if len(shape) != 4:
        raise FasError(f"cdc_histogram: x must have shape [B, H, W, C], not {list(shape)}")
    channels = shape[3]
    if weight.shape != (channels, channels, 3, 3):
        raise FasError(
            f"cdc_histogram: x of shape {list(shape)} is read as [B, H, W, C], so weight must have shape "
            f"{[channels, channels, 3, 3]}, not {list(weight.shape)}"
        )
    if len(bins) != 2 or bins[0] != channels or widths.shape != bins:
        raise FasError(
            f"cdc_histogram: centers and widths must both have shape [{channels}, K], "
            f"not {list(bins)} and {list(widths.shape)}"
        )
    if not (1 <= channels <= MAX_CHANNELS and 1 <= bins[1] <= MAX_BINS):
        raise FasError(
            f"cdc_histogram takes 1 to {MAX_CHANNELS} channels and 1 to {MAX_BINS} bins, not {channels} and {bins[1]}"
        )


def _new_output(x: Tensor, centers: Tensor, **_: Any) -> Tensor:
    batch, height, width, channels = x.shape
    return x.new_empty((batch, height, width, channels * centers.shape[1]))


def _new_gradients(x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, **_: Any) -> list[Tensor]:
    return [torch.empty_like(t, memory_format=torch.contiguous_format) for t in (x, weight, centers, widths)]


def _run_forward(x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, theta: float, backend: str) -> Tensor:
    y = _new_output(x, centers)
    launchers(backend).histogram_forward(
        x=x.contiguous(),
        weight=weight.contiguous(),
        centers=centers.contiguous(),
        widths=widths.contiguous(),
        theta=theta,
        y=y,
    )
    return y


def _run_backward(
    x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, grad_y: Tensor, theta: float, backend: str
) -> list[Tensor]:
    grad_x, grad_weight, grad_centers, grad_widths = _new_gradients(x, weight, centers, widths)
    launchers(backend).histogram_backward(
        x=x.contiguous(),
        weight=weight.contiguous(),
        centers=centers.contiguous(),
        widths=widths.contiguous(),
        theta=theta,
        grad_y=grad_y.contiguous(),
        grad_x=grad_x,
        grad_weight=grad_weight,
        grad_centers=grad_centers,
        grad_widths=grad_widths,
    )
    return [grad_x, grad_weight, grad_centers, grad_widths]


def _save(inputs: Named, output: Tensor) -> Named:
    return inputs


def _differentiate(saved: Named, grad_y: Tensor) -> Named:
    x, weight, centers, widths = _backward(**saved, grad_y=grad_y)
    return {"x": x, "weight": weight, "centers": centers, "widths": widths}


_backward = operator("cdc_histogram_backward", _run_backward, _new_gradients)
_forward = operator("cdc_histogram", _run_forward, _new_output, _save, _differentiate)

selfcheck.CASES["cdc_histogram"] = selfcheck.Case(
    "histogram", cdc_histogram, [(3, 14, 14, 8), (8, 8, 3, 3), (8, 1), (8, 1)]
)

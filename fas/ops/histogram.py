"""Central-difference convolution fused with an RBF soft histogram (S-Adapter, Eq. 3-8)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.errors import FasError
from fas.ops import native
from fas.ops.backends import select, triton_kernels
from fas.ops.checks import require_floats, without_autocast
from fas.ops.registration import operator

MAX_CHANNELS = 64
MAX_BINS = 16


def central_difference_conv(x: Tensor, weight: Tensor, theta: float) -> Tensor:
    """[B, H, W, C] -> [B, C, H, W]. The difference term folds into the centre tap."""
    folded = weight - F.pad(theta * weight.sum((2, 3), keepdim=True), (1, 1, 1, 1))
    return F.conv2d(x.permute(0, 3, 1, 2), folded, padding=1)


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
    backend = select(kernels, x.device, x.dtype)
    dtype = native.sum_dtype(x.dtype)
    if not weight.dtype is centers.dtype is widths.dtype is dtype:
        weight, centers, widths = weight.to(dtype), centers.to(dtype), widths.to(dtype)
    if not x.numel():  # no launch can be empty, and nor can conv2d's map; the gradients are zero
        return (x.unsqueeze(-1) * centers * widths * weight.sum()).flatten(3).to(x.dtype)
    if backend == "reference":
        return without_autocast(reference, x.to(dtype), weight, centers, widths, theta).to(x.dtype).contiguous()
    return _forward(x, weight, centers, widths, float(theta), backend)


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


def _new_output(x: Tensor, weight: Tensor, centers: Tensor, *_: Any) -> Tensor:
    batch, height, width, channels = x.shape
    return x.new_empty((batch, height, width, channels * centers.shape[1]))


def _new_gradients(x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(t, memory_format=torch.contiguous_format) for t in (x, weight, centers, widths)]


def _fields(x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, theta: float) -> tuple[Any, ...]:
    return x, weight, centers, widths, *x.shape, centers.shape[1], theta, native.DTYPE_CODES[x.dtype]


def _run_forward(x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, theta: float, backend: str) -> Tensor:
    inputs = x.contiguous(), weight.contiguous(), centers.contiguous(), widths.contiguous()
    y = _new_output(*inputs)
    if backend == "triton":
        triton_kernels("histogram").forward(*inputs, theta, y)
    else:
        launch = native.cpu if backend == "cpp" else native.cuda
        launch("histogram_forward", *_fields(*inputs, theta), y, None, None, None, None, None, None, 0)
    return y


def _run_backward(
    x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, grad: Tensor, theta: float, backend: str
) -> list[Tensor]:
    inputs = x.contiguous(), weight.contiguous(), centers.contiguous(), widths.contiguous()
    grad = grad.contiguous()
    gradients = _new_gradients(*inputs)
    if backend == "cpp":
        native.cpu("histogram_backward", *_fields(*inputs, theta), grad, *gradients, None, None, 0)
        return gradients
    # On a GPU, a first launch leaves the convolution's gradient and partial sums for a second.
    batch, height, width, _ = x.shape
    if backend == "triton":
        groups = triton_kernels("histogram").groups(batch * height * width)
    else:
        groups = native.cuda_module().histogram_groups(batch, height, width)
    grad_z = weight.new_empty(x.shape)
    partials = weight.new_empty((groups, weight.numel() + 2 * centers.numel()))
    if backend == "triton":
        triton_kernels("histogram").backward(*inputs, theta, grad, *gradients, grad_z, partials)
    else:
        native.cuda("histogram_backward", *_fields(*inputs, theta), grad, *gradients, grad_z, partials, groups)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, grad, *ctx.settings), None, None


_backward = operator("cdc_histogram_backward", _run_backward, _new_gradients)
_forward = operator("cdc_histogram", _run_forward, _new_output, _save, _differentiate)

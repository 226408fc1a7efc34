"""The `cuda` backend: launches the kernels of csrc/cuda, around cuBLAS's products."""

from typing import Any

import torch
from torch import Tensor

from fas.ops import native

OPERATIONS = ("histogram", "style")


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype is torch.float64:
        return "it has no float64 kernels"
    try:
        native.cuda_module()
    except ImportError as error:
        return f"it is not installed ({error}); install with nvcc on PATH"
    return None if device.type == "cuda" else "it needs CUDA tensors"


def histogram_forward(**fields: Any) -> None:
    native.cuda("histogram_forward", fields["x"].device, native.with_histogram_sizes(fields))


def histogram_backward(**fields: Any) -> None:
    """A first launch leaves the convolution's gradient and partial sums for a second."""
    x, weight, centers = fields["x"], fields["weight"], fields["centers"]
    fields = native.with_histogram_sizes(fields)
    fields["groups"] = native.cuda_module().histogram_groups(fields["batch"], fields["height"], fields["width"])
    fields["grad_z"] = weight.new_empty(x.shape)
    fields["partials"] = weight.new_empty((fields["groups"], weight.numel() + 2 * centers.numel()))
    native.cuda("histogram_backward", x.device, fields)


def _in_token_space(tokens: Tensor) -> bool:
    """Whichever Gram matrix is cheaper. bf16 runs on tensor cores in channel space only."""
    domains, _, length, channels = tokens.shape
    handicap = 8 if tokens.dtype is torch.bfloat16 else 1
    return bool(domains * length * handicap < channels)


def style_coefficients(tokens: Tensor) -> Tensor:
    token_space = _in_token_space(tokens)
    rounded = tokens.dtype is torch.bfloat16 and not token_space
    return tokens.new_empty(native.gram_shape(tokens, token_space), dtype=tokens.dtype if rounded else torch.float32)


def style_forward(*, tokens: Tensor, loss: Tensor, coefficients: Tensor | None) -> None:
    basis = _basis(tokens)
    grams = _product(basis, basis.mT) if _in_token_space(tokens) else _product(basis.mT, basis)
    partials = loss.new_empty(native.cuda_module().style_groups)
    _launch_style("style_forward", tokens, coefficients=coefficients, loss=loss, matrices=grams, partials=partials)


def style_backward(*, tokens: Tensor, coefficients: Tensor, grad_loss: Tensor, grad_tokens: Tensor) -> None:
    basis = _basis(tokens)
    unweighted = _product(coefficients, basis) if _in_token_space(tokens) else _product(basis, coefficients)
    _launch_style("style_backward", tokens, grad_loss=grad_loss, grad_tokens=grad_tokens, matrices=unweighted)


def _launch_style(kernel: str, tokens: Tensor, **fields: Any) -> None:
    fields["tokens"] = tokens
    native.cuda(kernel, tokens.device, native.with_style_sizes(fields, _in_token_space(tokens)))


def _basis(tokens: Tensor) -> Tensor:
    """The matrices that cuBLAS multiplies. fp16 is widened: the coefficients would underflow in it."""
    if not _in_token_space(tokens):
        return (tokens.float() if tokens.dtype is torch.float16 else tokens).flatten(0, 1)
    domains, samples, length, channels = tokens.shape
    basis = tokens.new_empty((samples, domains * length, channels), dtype=torch.float32)
    _launch_style("style_basis", tokens, matrices=basis)
    return basis


def _product(a: Tensor, b: Tensor) -> Tensor:
    """A batched product with an fp32 result, whatever autocast says."""
    with torch.autocast(a.device.type, enabled=False):
        if a.is_cuda and a.dtype is torch.bfloat16 and torch.cuda.get_device_capability(a.device) >= (8, 0):
            return torch.bmm(a, b, torch.float32)
        return torch.bmm(a.float(), b.float())

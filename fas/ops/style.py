"""Token style regularisation (S-Adapter, Eq. 9-11). csrc/common/style.h derives what the kernels do."""

import itertools
from typing import Any

import torch
from torch import Tensor

from fas.errors import FasError
from fas.ops import native
from fas.ops.backends import select, triton_kernels
from fas.ops.checks import require_floats, without_autocast
from fas.ops.registration import operator


def reference(tokens: Tensor) -> Tensor:
    _, _, length, channels = tokens.shape
    grams = (tokens.mT @ tokens / (length * channels)).unbind()
    distances = [(a - b).square().sum((1, 2)) for a, b in itertools.combinations(grams, 2)]
    return torch.stack(distances).mean()


def style_loss(tokens: Tensor, *, kernels: str = "auto") -> Tensor:
    """The mean squared distance between the Gram matrices of sample i in each pair of domains.

    Args:
        tokens: [D, n, N, C]: D domains, n samples from each, N tokens, C channels.
        kernels: auto, cpp, triton, cuda or reference.

    Returns:
        A scalar in fp32, or in fp64 for fp64 tokens. It is zero with fewer than two domains.
    """
    require_floats("style_loss", tokens=tokens)
    if tokens.dim() != 4:
        raise FasError(f"style_loss: tokens must have shape [D, n, N, C], not {list(tokens.shape)}")
    backend = select(kernels, tokens.device, tokens.dtype)
    dtype = native.sum_dtype(tokens.dtype)
    if tokens.shape[0] < 2 or not tokens.numel():
        return tokens[:0].sum(dtype=dtype)
    if backend == "reference":
        return without_autocast(reference, tokens.to(dtype))
    return _forward(tokens, tokens.requires_grad and torch.is_grad_enabled(), backend)[0]


def _in_token_space(tokens: Tensor, backend: str) -> bool:
    """Whichever Gram matrix is smaller. bf16 runs on tensor cores in channel space only."""
    domains, _, length, channels = tokens.shape
    handicap = 8 if backend == "cuda" and tokens.dtype is torch.bfloat16 else 1
    return bool(domains * length * handicap < channels)


def _gram_shape(tokens: Tensor, backend: str) -> tuple[int, int, int]:
    domains, samples, length, channels = tokens.shape
    if _in_token_space(tokens, backend):
        return samples, domains * length, domains * length
    return domains * samples, channels, channels


def _new_outputs(tokens: Tensor, keep: bool, backend: str) -> tuple[Tensor, Tensor]:
    """The loss, and the coefficients that the backward pass multiplies by. Triton recomputes its own."""
    dtype = native.sum_dtype(tokens.dtype)
    rounded = backend == "cuda" and tokens.dtype is torch.bfloat16 and not _in_token_space(tokens, backend)
    shape = _gram_shape(tokens, backend) if keep and backend != "triton" else (0,)
    return tokens.new_empty((), dtype=dtype), tokens.new_empty(shape, dtype=tokens.dtype if rounded else dtype)


def _new_gradient(tokens: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(tokens, memory_format=torch.contiguous_format)


def _fields(tokens: Tensor, backend: str) -> tuple[Any, ...]:
    return tokens, *tokens.shape, native.DTYPE_CODES[tokens.dtype], _in_token_space(tokens, backend)


def _run_forward(tokens: Tensor, keep: bool, backend: str) -> tuple[Tensor, Tensor]:
    tokens = tokens.contiguous()
    loss, coefficients = _new_outputs(tokens, keep, backend)
    kept = coefficients if keep else None
    if backend == "cpp":
        native.cpu("style_forward", *_fields(tokens, backend), kept, loss, None, None, None)
    elif backend == "triton":
        triton_kernels("style").forward(tokens, loss)
    else:
        basis = _cuda_basis(tokens)
        partials = loss.new_empty(native.cuda_module().style_groups)
        grams = _product(basis, basis.mT) if _in_token_space(tokens, backend) else _product(basis.mT, basis)
        native.cuda("style_forward", *_fields(tokens, backend), kept, loss, None, grams, partials)
    return loss, coefficients


def _run_backward(tokens: Tensor, coefficients: Tensor, grad: Tensor, backend: str) -> Tensor:
    tokens = tokens.contiguous()
    gradient = _new_gradient(tokens)
    if backend == "triton":
        triton_kernels("style").backward(tokens, grad, gradient)
        return gradient
    if coefficients.shape != _gram_shape(tokens, backend):
        raise RuntimeError("style_loss: the forward pass kept nothing for a backward pass")
    if backend == "cpp":
        native.cpu("style_backward", *_fields(tokens, backend), coefficients, grad, gradient, None, None)
    else:
        basis = _cuda_basis(tokens)
        product = _product(coefficients, basis) if _in_token_space(tokens, backend) else _product(basis, coefficients)
        native.cuda("style_backward", *_fields(tokens, backend), None, grad, gradient, product, None)
    return gradient


def _cuda_basis(tokens: Tensor) -> Tensor:
    """The matrices that cuBLAS multiplies. fp16 is widened: the coefficients would underflow in it."""
    if not _in_token_space(tokens, "cuda"):
        return (tokens.float() if tokens.dtype is torch.float16 else tokens).flatten(0, 1)
    domains, samples, length, channels = tokens.shape
    basis = tokens.new_empty((samples, domains * length, channels), dtype=torch.float32)
    native.cuda("style_basis", *_fields(tokens, "cuda"), None, None, None, basis, None)
    return basis


def _product(a: Tensor, b: Tensor) -> Tensor:
    """A batched product with an fp32 result, whatever autocast says."""
    with torch.autocast(a.device.type, enabled=False):
        if a.is_cuda and a.dtype is torch.bfloat16 and torch.cuda.get_device_capability(a.device) >= (8, 0):
            return torch.bmm(a, b, torch.float32)
        return torch.bmm(a.float(), b.float())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.backend = inputs[2]


def _differentiate(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, None, None]:
    return None if grad is None else _backward(*ctx.saved_tensors, grad, ctx.backend), None, None


_backward = operator("style_loss_backward", _run_backward, _new_gradient)
_forward = operator("style_loss", _run_forward, _new_outputs, _save, _differentiate)

"""Self-attention from packed queries, keys and values. Only the CPU needs a kernel of ours: PyTorch's
own runs at a sixth of the matrix rate there at 200 tokens, and on a GPU it is FlashAttention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.errors import FasError
from fas.ops import native
from fas.ops.backends import select
from fas.ops.checks import require_floats
from fas.ops.registration import operator


def reference(qkv: Tensor) -> Tensor:
    queries, keys, values = (part.transpose(1, 2) for part in qkv.unbind(2))
    return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)


def attention(qkv: Tensor, *, kernels: str = "auto") -> Tensor:
    """[B, N, 3, heads, size] -> [B, N, heads, size], with scores scaled by 1 / sqrt(size)."""
    require_floats("attention", qkv=qkv)
    if qkv.dim() != 5 or qkv.shape[2] != 3:
        raise FasError(f"attention: qkv must have shape [B, N, 3, heads, size], not {list(qkv.shape)}")
    if select(kernels, qkv.device, qkv.dtype) != "cpp" or not qkv.numel():
        return reference(qkv)
    return _forward(qkv)


def _launch(kernel: str, qkv: Tensor, out: Tensor, gradient: Tensor | None) -> None:
    sizes = *out.shape, out.shape[-1] ** -0.5, native.DTYPE_CODES[qkv.dtype]
    native.cpu(kernel, qkv.contiguous(), out.contiguous(), gradient, *sizes)


def _new_output(qkv: Tensor) -> Tensor:
    return qkv.new_empty((*qkv.shape[:2], *qkv.shape[3:]))


def _new_gradient(qkv: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(qkv, memory_format=torch.contiguous_format)


def _run_forward(qkv: Tensor) -> Tensor:
    _launch("attention_forward", qkv, out := _new_output(qkv), None)
    return out


def _run_backward(qkv: Tensor, grad: Tensor) -> Tensor:
    _launch("attention_backward", qkv, grad, gradient := _new_gradient(qkv))
    return gradient


def _save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> Tensor:
    return _backward(*ctx.saved_tensors, grad)


_backward = operator("attention_backward", _run_backward, _new_gradient)
_forward = operator("attention", _run_forward, _new_output, _save, _differentiate)

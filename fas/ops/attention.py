"""Self-attention from packed queries, keys and values. Only the CPU needs a kernel of ours: PyTorch's
own runs at a sixth of the matrix rate there at 200 tokens, and on a GPU it is FlashAttention."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fas.errors import FasError
from fas.ops.allocation import new_tokens
from fas.ops.backends import REFERENCE, launchers, select_for
from fas.ops.checks import require_floats
from fas.ops.registration import Named, operator


def reference(qkv: Tensor) -> Tensor:
    queries, keys, values = (part.transpose(1, 2) for part in qkv.unbind(2))
    return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)


def attention(qkv: Tensor, *, kernels: str = "auto") -> Tensor:
    """[B, N, 3, heads, size] -> [B, N, heads, size], with scores scaled by 1 / sqrt(size)."""
    require_floats("attention", qkv=qkv)
    if qkv.dim() != 5 or qkv.shape[2] != 3:
        raise FasError(f"attention: qkv must have shape [B, N, 3, heads, size], not {list(qkv.shape)}")
    backend = select_for("attention", kernels, qkv.device, qkv.dtype)
    if backend == REFERENCE or not qkv.numel():
        return reference(qkv)
    return _forward(qkv=qkv, backend=backend)


def _new_output(qkv: Tensor, **_: Any) -> Tensor:
    batch, tokens, _three, heads, size = qkv.shape
    return new_tokens(qkv, (batch, tokens, heads, size))


def _new_gradient(qkv: Tensor, **_: Any) -> Tensor:
    return new_tokens(qkv, qkv.shape)


def _run_forward(qkv: Tensor, backend: str) -> Tensor:
    out = _new_output(qkv)
    launchers(backend).attention_forward(qkv=qkv.contiguous(), out=out)
    return out


def _run_backward(qkv: Tensor, grad_out: Tensor, backend: str) -> Tensor:
    grad_qkv = _new_gradient(qkv)
    launchers(backend).attention_backward(qkv=qkv.contiguous(), grad_out=grad_out.contiguous(), grad_qkv=grad_qkv)
    return grad_qkv


def _save(inputs: Named, output: Tensor) -> Named:
    return inputs


def _differentiate(saved: Named, grad_out: Tensor) -> Named:
    return {"qkv": _backward(**saved, grad_out=grad_out)}


_backward = operator("attention_backward", _run_backward, _new_gradient)
_forward = operator("attention", _run_forward, _new_output, _save, _differentiate)

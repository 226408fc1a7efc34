"""The first token of self-attention, from the tokens and the layer that makes their queries, keys and values.

With one query it is far cheaper to take the query back through the keys' weights, and to mix the tokens before the
values' weights, than to compute any key or value. The keys' bias cancels.
"""

from typing import Any

import torch
from torch import Tensor

from fas.errors import FasError
from fas.ops.backends import REFERENCE, launchers, select_for
from fas.ops.checks import require_like
from fas.ops.frozen import Layer, frozen_layers
from fas.ops.native import sum_dtype
from fas.ops.registration import needs_gradient, operator


def reference(x: Tensor, qkv: Layer, heads: int, kernels: str = REFERENCE) -> Tensor:
    for_queries, for_keys, for_values = qkv.weight.unflatten(0, (3, heads, -1))
    biases = None if qkv.bias is None else qkv.bias.unflatten(0, (3, -1))
    size, wide = for_keys.shape[1], sum_dtype(x.dtype)

    to_query = Layer(for_queries.flatten(0, 1), None if biases is None else biases[0])
    query = frozen_layers(x[:, 0], to_query, kernels=kernels)
    by_head = query.unflatten(1, (heads, size)).transpose(0, 1)
    probe = (by_head @ for_keys).transpose(0, 1)  # [B, heads, D]
    tokens = x.to(wide)
    weights = torch.softmax(probe.to(wide) @ tokens.mT * size**-0.5, 2)
    mixed = (weights @ tokens).to(x.dtype).transpose(0, 1)  # [heads, B, D]
    values = (mixed @ for_values.mT).transpose(0, 1).flatten(1)
    return values if biases is None else values + biases[2]


def class_attention(x: Tensor, qkv: Layer, heads: int, *, kernels: str = "auto") -> Tensor:
    """[B, N, D] -> [B, heads * size], in the type of `x`. The kernel serves inference; gradients are autograd's."""
    weight, bias = qkv.weight.to(x.dtype), None if qkv.bias is None else qkv.bias.to(x.dtype)
    backend = select_for("class_attention", kernels, x.device, x.dtype)
    if backend == REFERENCE or not x.numel() or needs_gradient(x, weight, bias):
        return reference(x, Layer(weight, bias), heads, kernels)
    outputs = weight.shape[0]
    if x.dim() != 3 or heads < 1 or outputs % (3 * heads):
        raise FasError(f"class_attention: {outputs} outputs and tokens of {list(x.shape)} do not suit {heads} heads")
    require_like("class_attention", "weight", weight, (outputs, x.shape[2]), x.dtype, x.device)
    require_like("class_attention", "bias", bias, (outputs,), x.dtype, x.device)
    return _forward(x=x, weight=weight, bias=bias, heads=heads, backend=backend)


def _new_output(x: Tensor, weight: Tensor, **_: Any) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0] // 3))


def _run_forward(x: Tensor, weight: Tensor, bias: Tensor | None, heads: int, backend: str) -> Tensor:
    out = _new_output(x, weight)
    bias = None if bias is None else bias.contiguous()
    launchers(backend).class_attention(x=x.contiguous(), weight=weight.contiguous(), bias=bias, out=out, heads=heads)
    return out


_forward = operator("class_attention", _run_forward, _new_output)

"""The `cpp` backend: launches the kernels of csrc/cpu."""

from typing import Any

import torch
from torch import Tensor

from fas.ops import linear, native

OPERATIONS = ("histogram", "style", "junction", "attention", "class_attention", "layers")


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        native.cpu_module()
    except ImportError as error:
        return f"it is not installed ({error}); run `make setup`"
    return None if device.type == "cpu" else "it needs CPU tensors"


def histogram_forward(**fields: Any) -> None:
    native.cpu("histogram_forward", native.with_histogram_sizes(fields))


def histogram_backward(**fields: Any) -> None:
    native.cpu("histogram_backward", native.with_histogram_sizes(fields))


def _in_token_space(tokens: Tensor) -> bool:
    """Whichever Gram matrix is smaller."""
    domains, _, length, channels = tokens.shape
    return bool(domains * length < channels)


def style_coefficients(tokens: Tensor) -> Tensor:
    return tokens.new_empty(native.gram_shape(tokens, _in_token_space(tokens)), dtype=native.sum_dtype(tokens.dtype))


def style_forward(**fields: Any) -> None:
    native.cpu("style_forward", native.with_style_sizes(fields, _in_token_space(fields["tokens"])))


def style_backward(**fields: Any) -> None:
    native.cpu("style_backward", native.with_style_sizes(fields, _in_token_space(fields["tokens"])))


def junction_forward(**fields: Any) -> None:
    native.cpu("junction_forward", fields)


def junction_backward(**fields: Any) -> None:
    native.cpu("junction_backward", fields | {"eps": 0.0})


def _with_attention_sizes(fields: dict[str, Any]) -> dict[str, Any]:
    batch, tokens, _, heads, size = fields["qkv"].shape
    fields.update(batch=batch, tokens=tokens, heads=heads, size=size, scale=size**-0.5, dtype=fields["qkv"].dtype)
    return fields


def attention_forward(**fields: Any) -> None:
    native.cpu("attention_forward", _with_attention_sizes(fields))


def attention_backward(**fields: Any) -> None:
    native.cpu("attention_backward", _with_attention_sizes(fields))


def class_attention(**fields: Any) -> None:
    batch, tokens, dim = fields["x"].shape
    size = fields["out"].shape[1] // fields["heads"]
    fields.update(batch=batch, tokens=tokens, dim=dim, size=size, dtype=fields["x"].dtype)
    native.cpu("class_attention", fields | {"weight": native.ReadOnly(fields["weight"])})


layer_forward = linear.forward
layer_backward = linear.backward

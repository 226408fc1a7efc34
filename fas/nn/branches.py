"""A block's frozen branches, the attention and the MLP, in terms of the operations."""

from typing import Any

import timm.layers
from torch import Tensor, nn

from fas.nn.context import Types
from fas.nn.frozen import fused_layer
from fas.nn.stock import classes, is_idle, is_stock
from fas.ops import private
from fas.ops.attention import attention
from fas.ops.class_attention import class_attention
from fas.ops.frozen import Layer, frozen_layers

_ATTENTION = classes(timm.layers.Attention)
_MLP = classes(timm.layers.Mlp)
_GELU = classes(nn.GELU, timm.layers.GELU)
_QUICK_GELU = classes(timm.layers.activations.QuickGELU)


class Attention:
    """timm's plain attention runs on our kernel, around its two layers. Any other is called."""

    def __init__(self, module: Any, kernels: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.module = module
        self.kernels = kernels
        self.arguments = arguments
        self.options = options
        asks_more = any(value is not None and value is not False for value in (*arguments, *options.values()))
        self.plain = not asks_more and _is_plain_attention(module)
        self.parts = private.children(module)
        self.qkv = fused_layer(self.parts["qkv"]) if self.plain else None
        self.proj = fused_layer(self.parts["proj"]) if self.plain else None
        self.fused = self.qkv is not None and self.proj is not None

    def run(self, normed: Tensor, types: Types) -> Tensor:
        if not self.plain:
            return types.call(self.module, normed, *self.arguments, **self.options)
        qkv = _linear(self.parts["qkv"], self.qkv, normed, types)
        attended = attention(qkv.unflatten(2, (3, self.module.num_heads, -1)), kernels=self.kernels)
        return _linear(self.parts["proj"], self.proj, attended.flatten(2), types)

    def run_class_token(self, normed: Tensor, types: Types) -> Tensor:
        """The first token of `run`."""
        assert self.qkv is not None
        values = class_attention(normed, self.qkv, self.module.num_heads, kernels=self.kernels)
        return _linear(self.parts["proj"], self.proj, values[:, None], types)


class Mlp:
    """Two frozen layers around a GELU are one operation. Any other MLP is called."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.fused = False
        if is_stock(module, _MLP) and _only_acting(module, ("fc1", "act", "fc2")):
            parts: Any = private.children(module)
            self.fc1 = parts["fc1"]
            self.first = fused_layer(parts["fc1"])
            self.second = fused_layer(parts["fc2"])
            self.quick = is_stock(parts["act"], _QUICK_GELU)
            exact = is_stock(parts["act"], _GELU) and getattr(parts["act"], "approximate", "none") == "none"
            self.fused = self.first is not None and self.second is not None and (self.quick or exact)

    def run(self, normed: Tensor, types: Types) -> Tensor:
        if not self.fused:
            return types.call(self.module, normed)
        assert self.first is not None
        return frozen_layers(normed, self.first, self.second, self.quick, int8=self.fc1.int8, kernels=self.fc1.kernels)


def _is_plain_attention(module: Any) -> bool:
    if not (is_stock(module, _ATTENTION) and _only_acting(module, ("qkv", "proj"))):
        return False
    return module.fused_attn or module.scale == module.head_dim**-0.5  # timm's fused path ignores `scale` too


def _only_acting(module: nn.Module, names: tuple[str, ...]) -> bool:
    return all(name in names or is_idle(child) for name, child in private.children(module).items())


def _linear(module: Any, layer: Layer | None, x: Tensor, types: Types) -> Tensor:
    if layer is None:
        return types.call(module, x).to(types.compute)
    return frozen_layers(x, layer, int8=module.int8, kernels=module.kernels)

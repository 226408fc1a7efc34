"""A backbone's layers, on the kernels for frozen weights. One that is unfrozen is torch's layer again."""

from typing import Any

import torch
from torch import Tensor, nn

from fas.nn.stock import classes, is_stock
from fas.ops import private
from fas.ops.backends import REFERENCE, select
from fas.ops.frozen import Layer, frozen_layers
from fas.ops.registration import needs_gradient


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type that autocast would multiply `x` in, if it would."""
    if x.is_meta or x.dtype is torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)


class FrozenLinear(nn.Linear):
    kernels = "auto"
    int8 = False

    def forward(self, x: Tensor) -> Tensor:
        layer = Layer(self.weight, self.bias)
        if not _suits_kernels(layer):
            return super().forward(x)
        return frozen_layers(x.to(autocast_dtype(x) or x.dtype), layer, int8=self.int8, kernels=self.kernels)


class FrozenPatches(nn.Conv2d):
    """A convolution whose windows tile the image is one matrix product."""

    kernels = "auto"

    def forward(self, x: Tensor) -> Tensor:
        dtype = autocast_dtype(x) or x.dtype
        is_batch = x.dim() == 4
        fuses = select(self.kernels, x.device, dtype) != REFERENCE and _suits_kernels(Layer(self.weight, self.bias))
        if not (is_batch and fuses and _tiles(self)):
            return super().forward(x)
        height, width = self.kernel_size
        patches = x.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        rows = patches.to(dtype, memory_format=torch.contiguous_format).flatten(3)
        tokens = frozen_layers(rows, Layer(self.weight.flatten(1), self.bias), kernels=self.kernels)
        return tokens.permute(0, 3, 1, 2)


def _suits_kernels(layer: Layer) -> bool:
    """A subclass of Tensor, such as a quantised or sharded weight, has its own way to multiply."""
    return type(layer.weight) in (nn.Parameter, Tensor) and not needs_gradient(*layer)


_FROZEN_LINEAR = classes(FrozenLinear)


def fused_layer(module: Any) -> Layer | None:
    """Its weights, if a kernel may stand in for it."""
    if not is_stock(module, _FROZEN_LINEAR):
        return None
    layer = Layer(*weight_and_bias(module))
    return layer if _suits_kernels(layer) else None


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    own = private.parameters(module)
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return module.weight, module.bias


def use_frozen_layers(root: nn.Module) -> None:
    """In place, so that each layer keeps its weights, its hooks and every reference to it."""
    for module in root.modules():
        if type(module) is nn.Linear:
            module.__class__ = FrozenLinear
        elif type(module) is nn.Conv2d and _tiles(module):
            module.__class__ = FrozenPatches


def _tiles(conv: nn.Conv2d) -> bool:
    return conv.stride == conv.kernel_size and conv.padding == (0, 0) and conv.dilation == (1, 1) and conv.groups == 1

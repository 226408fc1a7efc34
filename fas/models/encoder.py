"""The frozen, adapted image tower that every method is built on."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fas.errors import FasError
from fas.models.precision import compute_dtype
from fas.nn.adapter import Taps
from fas.nn.block import is_fused
from fas.nn.context import Types
from fas.nn.frozen import FrozenLinear
from fas.nn.injection import set_kernels
from fas.ops.backends import REFERENCE, select
from fas.ops.native import sum_dtype


class Encoding(NamedTuple):
    features: Tensor  # [B, D]: what a head reads
    taps: list[Taps]  # of each block


class Backbone(nn.Module):
    """Frozen layers whose matrices are stored once, in the type that they are multiplied in."""

    typed: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.precision = "fp32"
        self.register_buffer("typed", torch.empty(0), persistent=False)  # follows `.half()` and `.to()`

    @property
    def dtype(self) -> torch.dtype:
        """Of the products."""
        return self.typed.dtype

    def autocast(self) -> torch.autocast:
        """Whatever the caller's own autocast says."""
        half = self.dtype in (torch.bfloat16, torch.float16)
        return torch.autocast(self.typed.device.type, self.dtype if half else None, enabled=half, cache_enabled=False)

    def matrices(self) -> list[nn.Parameter]:
        """With their biases."""
        raise NotImplementedError

    def set_precision(self, precision: str) -> None:
        """Rounds the frozen matrices, for good. Norms and embeddings stay fp32."""
        self.precision = precision
        self.typed = self.typed.to(compute_dtype(precision, self.typed.device))
        for parameter in self.matrices():
            parameter.data = parameter.data.to(self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch has no public hook for `.to()`; tests/ops/test_private.py watches this one."""
        before = self.typed.device
        super()._apply(fn, recurse)
        if self.typed.device != before:  # `auto` may mean another type there
            self.set_precision(self.precision)
        return self


class Encoder(Backbone):
    """A ViT from `add_adapters`, behind its own pixel normalisation and autocast."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.vit = vit
        self.kernels = "auto"
        self.width: int = vit.head_hidden_size  # of the features
        self.register_buffer("mean", torch.tensor(vit.pretrained_cfg["mean"]).view(3, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(vit.pretrained_cfg["std"]).view(3, 1, 1), persistent=False)
        self._built_size = tuple(vit.patch_embed.img_size)

    @property
    def image_size(self) -> tuple[int, int]:
        height, width = getattr(self.vit.patch_embed, "img_size", self._built_size)  # a user's wrapper has none
        return height, width

    @property
    def checkpointing(self) -> bool:
        return self.vit.grad_checkpointing

    @checkpointing.setter
    def checkpointing(self, enable: bool) -> None:
        self.vit.grad_checkpointing = enable

    def matrices(self) -> list[nn.Parameter]:
        modules = *self.vit.patch_embed.modules(), *self.vit.blocks.modules()
        layers = (module for module in modules if isinstance(module, nn.Linear | nn.Conv2d))
        return [parameter for layer in layers for parameter in layer.parameters() if not parameter.requires_grad]

    def set_precision(self, precision: str) -> None:
        super().set_precision(precision)
        for module in self.vit.blocks.modules():
            if isinstance(module, FrozenLinear):
                module.int8 = precision == "int8"

    def set_kernels(self, kernels: str) -> None:
        if self.precision == "int8" and kernels not in ("auto", "cpp"):
            raise FasError(f"precision 'int8' needs the cpp kernels, not {kernels!r}")
        set_kernels(self.vit, kernels)
        self.kernels = kernels

    def is_fused(self) -> bool:
        """Whether kernels stand in for every module of every block."""
        types = Types(self.mean.dtype, self.dtype, sum_dtype(self.dtype), None)
        has_kernels = select(self.kernels, self.mean.device, self.dtype) != REFERENCE
        return has_kernels and all(is_fused(block, types) for block in self.vit.blocks)

    def forward(self, images: Tensor, tapped: int = 0, kept_from: int | None = None) -> Encoding:
        """The last block's taps cover at least the first `tapped` images. Blocks from `kept_from` on keep `normed`."""
        height, width = self.image_size
        if images.dim() != 4 or images.shape[1:] != (3, height, width) or not _holds_floats(images):
            raise FasError(
                f"the model takes float RGB in [0, 1] of shape [B, 3, {height}, {width}], "
                f"not {images.dtype} {list(images.shape)}"
            )
        taps: list[Taps] = []
        with self.autocast():
            pixels = (images.to(self.mean.dtype) - self.mean) / self.deviation
            features = self.vit(pixels, taps=taps, tapped=tapped, kept_from=kept_from)
        return Encoding(features, list(taps))  # a copy, since a checkpointed block may add to it when it runs again


def _holds_floats(images: Tensor) -> bool:
    return images.is_floating_point() and images.numel() > 0

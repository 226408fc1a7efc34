"""The frozen, adapted image tower that every method is built on."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import timm.layers
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fas.errors import FasError, require_choice
from fas.models.precision import compute_dtype
from fas.nn.adapter import SAdapter, Taps
from fas.nn.fused import FusedBlocks, fusable, has_plain_branches
from fas.ops.backends import BACKENDS, select
from fas.ops.frozen import Layer, frozen_layers


class Encoding(NamedTuple):
    features: Tensor  # [B, D]: what a head reads
    taps: list[Taps]  # of each block


class Backbone(nn.Module):
    """Frozen layers whose matrices are stored once, in the type that they are multiplied in."""

    def __init__(self) -> None:
        super().__init__()
        self.precision = "fp32"

    def matrices(self) -> list[nn.Parameter]:
        """With their biases."""
        raise NotImplementedError

    def set_precision(self, precision: str) -> None:
        """Rounds the frozen matrices, for good. Norms and embeddings stay fp32."""
        self.precision = precision
        for parameter in self.matrices():
            parameter.data = parameter.data.to(compute_dtype(precision, parameter.device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = next(self.parameters()).device
        super()._apply(fn, recurse)
        if next(self.parameters()).device != before:  # `auto` may mean another type there
            self.set_precision(self.precision)
        return self


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Plain modules in the compute type, whatever the caller's own autocast says."""
    half = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(device.type, dtype if half else None, enabled=half, cache_enabled=False)


class Encoder(Backbone):
    """An adapted timm ViT behind its own pixel normalisation.

    It runs fused, or through its plain modules under `kernels="reference"`. Blocks that are not fusable run
    as modules too, on a CPU around the kernels for their frozen branches.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.width: int = vit.head_hidden_size
        self.vit, self.checkpointing = vit, False
        self.image_size: tuple[int, int] = tuple(vit.patch_embed.img_size)
        self.fusable = all(fusable(block) for block in vit.blocks)
        self.plain_branches = all(has_plain_branches(block) for block in vit.blocks)
        for name, key in (("mean", "mean"), ("deviation", "std")):
            self.register_buffer(name, torch.tensor(vit.pretrained_cfg[key]).view(3, 1, 1), persistent=False)
        self.set_kernels("auto")

    def matrices(self) -> list[nn.Parameter]:
        modules = *self.vit.patch_embed.modules(), *self.vit.blocks.modules()
        layers = (module for module in modules if isinstance(module, nn.Linear | nn.Conv2d))
        return [parameter for layer in layers for parameter in layer.parameters() if not parameter.requires_grad]

    def set_kernels(self, kernels: str) -> None:
        require_choice("kernels", kernels, ("auto", *BACKENDS))
        if self.precision == "int8" and not (self.plain_branches and kernels in ("auto", "cpp")):
            raise FasError("precision 'int8' needs the cpp kernels, and a ViT with the usual attention and MLP")
        self.kernels = kernels
        for module in self.modules():
            if isinstance(module, SAdapter):
                module.kernels = kernels

    @property
    def dtype(self) -> torch.dtype:
        return self.vit.patch_embed.proj.weight.dtype

    def is_fused(self) -> bool:
        return self._backend() != "reference" and self.fusable

    def _backend(self) -> str:
        return select(self.kernels, self.mean.device, self.dtype)

    def forward(self, images: Tensor, tapped: int = 0) -> Encoding:
        """The last block's taps cover at least the first `tapped` images."""
        if (
            images.dim() != 4
            or images.shape[1:] != (3, *self.image_size)
            or not images.is_floating_point()
            or not images.numel()
        ):
            raise FasError(
                f"the model takes float RGB in [0, 1] of shape [B, 3, {self.image_size[0]}, {self.image_size[1]}], "
                f"not {images.dtype} {list(images.shape)}"
            )
        vit, fused = self.vit, self.is_fused()
        with autocast(images.device, self.dtype):
            x = (images.to(self.mean.dtype) - self.mean) / self.deviation
            x = self._embed(x) if fused else vit.patch_embed(x)
            x = vit.norm_pre(vit._pos_embed(x.to(self.mean.dtype)))
            x, taps = self._fused(x, tapped) if fused else self._plain(x)
        with torch.autocast(images.device.type, enabled=False):
            return Encoding(vit.forward_head(vit.norm(x), pre_logits=True), taps)

    def _embed(self, pixels: Tensor) -> Tensor:
        """The patch convolution is one more frozen matrix product."""
        embed = self.vit.patch_embed
        if type(embed) is not timm.layers.PatchEmbed or not embed.flatten:
            return embed(pixels)
        (height, width), weight = embed.patch_size, embed.proj.weight
        patches = pixels.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        rows = patches.to(self.dtype, memory_format=torch.contiguous_format).flatten(3).flatten(1, 2)
        return embed.norm(frozen_layers(rows, Layer(weight.flatten(1), embed.proj.bias), kernels=self.kernels))

    def _kernels(self) -> FusedBlocks:
        vit, int8 = self.vit, self.precision == "int8"
        class_token_only = type(vit) is VisionTransformer and vit.global_pool == "token"
        return FusedBlocks(self.kernels, self.dtype, int8, vit.num_prefix_tokens, class_token_only, self.checkpointing)

    def _fused(self, x: Tensor, tapped: int) -> tuple[Tensor, list[Taps]]:
        with torch.autocast(x.device.type, enabled=False):  # every type in there is explicit
            return self._kernels()(list(self.vit.blocks), x, tapped)

    def _plain(self, x: Tensor) -> tuple[Tensor, list[Taps]]:
        taps: list[Taps] = []
        kernels = self._kernels() if self.plain_branches and self._backend() == "cpp" else None
        for block in self.vit.blocks:
            if taps:
                taps[-1].normed = taps[-1].mlp = None  # the wide ones are read of the last block alone
            taps.append(Taps())
            arguments = x, taps[-1], kernels.branches(block) if kernels else None
            recompute = self.checkpointing and torch.is_grad_enabled()
            x = checkpoint(block, *arguments, use_reentrant=False) if recompute else block(*arguments)
        return x, taps

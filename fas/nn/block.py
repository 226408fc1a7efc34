"""A timm block with an adapter beside each branch. Its forward pass is written once, on the operations:
every backend, the reference included, runs this graph."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fas.nn.adapter import Grid, Taps
from fas.nn.branches import Attention, Mlp
from fas.nn.context import ForwardPass, Types, current_pass, within
from fas.nn.half import Half, Residual
from fas.nn.stock import classes, is_stock
from fas.ops import private
from fas.ops.junction import Bottleneck, Joined

PLACEMENTS = ("parallel", "serial", "concat")
Masks = tuple[Tensor | None, Tensor | None]  # for the attention's adapter and the MLP's


@dataclass(frozen=True)
class PatchGrid:
    """Follows the ViT's `set_input_size`, without making its embedding a part of each block."""

    embedding: Any

    @property
    def size(self) -> Grid:
        return self.embedding.grid_size


class AdaptedBlock(nn.Module):
    """What `add_adapters` turns a timm block into. The block's layers keep their names.

    Its `placement` is "parallel"; or an ablation: "serial" feeds the adapter the branch's output, and
    "concat" merges the two through a linear layer instead of a sum.
    """

    adapter_attn: nn.Module | None
    adapter_mlp: nn.Module | None
    merge_attn: nn.Module | None
    merge_mlp: nn.Module | None
    scale_names: tuple[str, str]  # of the two layer scales
    prefix_tokens: int
    grid: PatchGrid
    placement: str
    kernels: str

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """Further arguments are timm's, for the attention."""
        types, forward_pass = Types.of(x), current_pass()
        with types.autocast(False):
            plan = Plan(self, types, forward_pass, arguments, options)
            residual = plan.advance(Residual(x.to(types.wide)))
            return residual.settle(types, self.kernels).to(types.outer)


class Plan:
    """One call of a block."""

    def __init__(
        self,
        block: AdaptedBlock,
        types: Types,
        forward_pass: ForwardPass,
        arguments: tuple[Any, ...] = (),
        options: dict[str, Any] | None = None,
    ) -> None:
        grid = forward_pass.grid or block.grid.size
        first_scale, second_scale = block.scale_names
        parts = private.children(block)
        self.types = types
        self.forward_pass = forward_pass
        self.first = Half(block, ("norm1", first_scale, "drop_path1", "adapter_attn", "merge_attn"), types, grid)
        self.second = Half(block, ("norm2", second_scale, "drop_path2", "adapter_mlp", "merge_mlp"), types, grid)
        self.attention = Attention(parts["attn"], block.kernels, arguments, options or {})
        self.mlp = Mlp(parts["mlp"])
        self.fused = self.first.fused and self.second.fused and self.attention.fused and self.mlp.fused

    def advance(self, residual: Residual, class_token_only: bool = False) -> Residual:
        """`class_token_only` allows the result to hold no other token."""
        masks: Masks = None, None
        if self.fused:  # drawn out here, so that a checkpoint need not save the generator, which a CUDA graph forbids
            masks = self.first.draw_mask(residual.total), self.second.draw_mask(residual.total)
        run = self._class_token if class_token_only and self.fused else self._all_tokens
        if self.forward_pass.checkpointing and torch.is_grad_enabled():
            residual, taps = checkpoint(run, residual, masks, use_reentrant=False, preserve_rng_state=not self.fused)
        else:
            residual, taps = run(residual, masks)
        self.forward_pass.record(taps)
        return residual

    def _all_tokens(self, residual: Residual, masks: Masks) -> tuple[Residual, Taps]:
        joined = self.first.open(residual)
        return self._after_attention(joined, self.attention.run(joined.normed, self.types), masks)

    def _after_attention(self, joined: Joined, attended: Tensor, masks: Masks) -> tuple[Residual, Taps]:
        taps = Taps(normed=joined.normed)
        residual = self.first.close(joined, attended, masks[0], Taps())
        joined = self.second.open(residual)
        taps.mlp = self.mlp.run(joined.normed, self.types)
        return self.second.close(joined, taps.mlp, masks[1], taps), taps

    def _class_token(self, residual: Residual, masks: Masks) -> tuple[Residual, Taps]:
        """The class token of every image, and the other tokens of only those images whose taps are read."""
        joined = self.first.open(residual)
        taps = Taps()
        if self.forward_pass.tapped:
            images = (slice(self.forward_pass.tapped),)
            tapped = _cut(joined, images, images)
            attended = self.attention.run(tapped.normed, self.types)
            _, taps = self._after_attention(tapped, attended, _cut_masks(masks, images))
        taps.normed = joined.normed
        first_token, no_token = (slice(None), slice(1)), (slice(None), slice(0))
        attended = self.attention.run_class_token(joined.normed, self.types)
        residual, _ = self._after_attention(
            _cut(joined, first_token, no_token), attended, _cut_masks(masks, first_token)
        )
        return residual, taps


def _cut(joined: Joined, part: tuple[slice, ...], of_patches: tuple[slice, ...]) -> Joined:
    total, normed, hidden = joined
    if hidden is not None:
        hidden = Bottleneck(hidden.prefix[part], hidden.patches[of_patches])
    return Joined(total[part], normed[part], hidden)


def _cut_masks(masks: Masks, part: tuple[slice, ...]) -> Masks:
    first, second = (None if mask is None else mask[part] for mask in masks)
    return first, second


_BLOCK = classes(AdaptedBlock)


class Blocks(nn.Sequential):
    """Hands what is pending from each block to the next, which saves a pass over the tokens."""

    def forward(self, x: Tensor) -> Tensor:
        types, forward_pass = Types.of(x), current_pass()
        residual = Residual(x.to(types.wide))
        kernels = "auto"  # of the block that left something pending
        with types.autocast(False):
            blocks: list[Any] = list(self)
            for number, block in enumerate(blocks, 1):
                if is_stock(block, _BLOCK):
                    class_token_only = number == len(self) and forward_pass.trimmed is self
                    residual = Plan(block, types, forward_pass).advance(residual, class_token_only)
                    kernels = block.kernels
                else:
                    x = residual.settle(types, kernels).to(types.outer)
                    residual = Residual(types.call(_call_block, block, x, forward_pass).to(types.wide))
            return residual.settle(types, kernels).to(types.outer)


def _call_block(block: nn.Module, x: Tensor, forward_pass: ForwardPass) -> Tensor:
    if not (forward_pass.checkpointing and torch.is_grad_enabled()):
        return block(x)
    inner = dataclasses.replace(forward_pass, checkpointing=False)
    return checkpoint(within, inner, block, x, use_reentrant=False)


def is_fused(block: Any, types: Types) -> bool:
    """Whether no module of it is called."""
    return is_stock(block, _BLOCK) and Plan(block, types, ForwardPass()).fused

"""Runs a ViT's adapted blocks through the fused operations. It holds no weights of its own.

A block is two junctions, with a frozen branch and an adapter's narrow middle after each. What a branch
adds to the residual is left pending, for the next junction to add as it normalises.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import timm.layers
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fas.nn.adapter import SAdapter, Taps
from fas.nn.block import AdaptedBlock, Branches
from fas.ops.attention import attention
from fas.ops.frozen import Layer, frozen_layers
from fas.ops.junction import MAX_WIDTH, Affine, Bottleneck, Joined, Update, junction

Masks = tuple[Tensor | None, Tensor | None]


def has_plain_branches(block: AdaptedBlock) -> bool:
    """Whether its attention and MLP are made of just the layers that have kernels, as the common ViTs' are."""
    attn, mlp = block.attn, block.mlp
    if type(attn) is not timm.layers.Attention or type(mlp) is not timm.layers.Mlp:
        return False
    extras = {name for name, child in attn.named_children() if _acts(child)} - {"qkv", "proj"}
    extras |= {name for name, child in mlp.named_children() if _acts(child)} - {"fc1", "act", "fc2"}
    exact_gelu = type(mlp.act) in (nn.GELU, timm.layers.GELU) and getattr(mlp.act, "approximate", "none") == "none"
    return not extras and (exact_gelu or _is_quick(mlp.act))


def fusable(block: AdaptedBlock) -> bool:
    """Whether all that lies between such branches fits the junction too."""
    adapter = block.adapter_mlp
    return (
        has_plain_branches(block)
        and not (_acts(block.drop_path1) or _acts(block.drop_path2))
        and all(isinstance(norm, nn.LayerNorm) and norm.bias is not None for norm in (block.norm1, block.norm2))
        and (adapter is None or (adapter.kind != "linear" and adapter.up.in_features <= MAX_WIDTH))
        and block.placement == "parallel"
    )


def _acts(module: nn.Module) -> bool:
    return not (isinstance(module, nn.Identity) or (isinstance(module, nn.Dropout) and module.p == 0))


def _is_quick(activation: nn.Module) -> bool:
    return isinstance(activation, timm.layers.activations.QuickGELU)


def _layer(linear: nn.Linear) -> Layer:
    return Layer(linear.weight, linear.bias)


def _masks(block: AdaptedBlock, x: Tensor) -> Masks:
    first, second = block.adapter_attn, block.adapter_mlp
    return (first.draw_mask(x), second.draw_mask(x)) if first and second else (None, None)


def _update(
    branch: Tensor, scale: nn.Module, adapter: SAdapter | None, hidden: Bottleneck | None, keep: Tensor | None
) -> Update:
    up = Affine(adapter.up.weight, adapter.up.bias) if adapter else None
    return Update(branch, getattr(scale, "gamma", None), hidden, up, keep, adapter.dropout if adapter else 0.0)


def _taps(first: Joined, last: Update) -> Taps:
    return Taps(first.normed, last.branch, last.hidden.patches if last.hidden else None)


def _part(joined: Joined, images: int, tokens: int | None = None) -> Joined:
    """The first images, or their first tokens, which must be prefix tokens."""
    total, normed, hidden = joined
    if tokens is None and images == len(total):
        return joined
    if hidden:
        hidden = Bottleneck(hidden.prefix[:images, :tokens], hidden.patches[:images, : None if tokens is None else 0])
    return Joined(total[:images, :tokens], normed[:images, :tokens], hidden)


@dataclass
class FusedBlocks:
    kernels: str
    dtype: torch.dtype
    int8: bool
    prefix_tokens: int
    class_token_only: bool  # whether the head reads nothing else
    checkpointing: bool

    def __call__(self, blocks: list[AdaptedBlock], x: Tensor, tapped: int) -> tuple[Tensor, list[Taps]]:
        """The tokens that the head reads, before the final norm, and each block's taps.

        Only the last block's taps have the wide values. Its MLP's may cover the first `tapped` images alone.
        """
        taps: list[Taps] = []
        update = Update()
        for block in blocks:
            if taps:
                taps[-1].normed = taps[-1].mlp = None
            run: Any = self._block
            if block is blocks[-1] and self.class_token_only:
                run = partial(self._last_block, tapped=tapped)
            if self.checkpointing and torch.is_grad_enabled():
                run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            x, update, tap = run(block, x, update, _masks(block, x))
            taps.append(tap)
        return self._join(x, update, blocks[-1].norm2, None).total, taps

    def branches(self, block: AdaptedBlock) -> Branches:
        """For a block that has plain branches but is not fusable."""
        return lambda x: self._attend(block.attn, x.to(self.dtype)), lambda x: self._mlp(block.mlp, x.to(self.dtype))

    def _block(self, block: AdaptedBlock, x: Tensor, update: Update, masks: Masks) -> tuple[Tensor, Update, Taps]:
        joined = self._join(x, update, block.norm1, block.adapter_attn)
        x, update = self._rest(block, joined, self._attend(block.attn, joined.normed), masks)
        return x, update, _taps(joined, update)

    def _last_block(
        self, block: AdaptedBlock, x: Tensor, update: Update, masks: Masks, tapped: int
    ) -> tuple[Tensor, Update, Taps]:
        """The class token of every image, and the patch tokens of only those that a loss reads."""
        joined, update = self._join(x, update, block.norm1, block.adapter_attn), Update()
        if tapped:
            whole = _part(joined, tapped)
            own = None if masks[0] is None else masks[0][:tapped], None
            _, update = self._rest(block, whole, self._attend(block.attn, whole.normed), own)
        first, second = (None if mask is None else mask[:, :1] for mask in masks)
        attended = self._attend_class_token(block.attn, joined.normed)
        return *self._rest(block, _part(joined, len(x), 1), attended, (first, second)), _taps(joined, update)

    def _rest(self, block: AdaptedBlock, joined: Joined, attended: Tensor, masks: Masks) -> tuple[Tensor, Update]:
        """From the attention's output to the MLP's."""
        hidden = self._mix(block, block.adapter_attn, joined.hidden)
        update = _update(attended, block.ls1, block.adapter_attn, hidden, masks[0])
        x, normed, hidden = self._join(joined.total, update, block.norm2, block.adapter_mlp)
        branch = self._mlp(block.mlp, normed)
        return x, _update(branch, block.ls2, block.adapter_mlp, self._mix(block, block.adapter_mlp, hidden), masks[1])

    def _join(self, x: Tensor, update: Update, norm: nn.LayerNorm, adapter: SAdapter | None) -> Joined:
        down = Affine(adapter.down.weight, adapter.down.bias) if adapter else None
        prefix = min(self.prefix_tokens, x.shape[1])
        return junction(
            x, update, Affine(norm.weight, norm.bias), norm.eps, down, prefix, self.dtype, kernels=self.kernels
        )

    def _mix(self, block: AdaptedBlock, adapter: SAdapter | None, hidden: Bottleneck | None) -> Bottleneck | None:
        if not (adapter and hidden):
            return None
        prefix = adapter.mix_prefix(hidden.prefix)
        patches = adapter.mix_patches(hidden.patches, block.grid.size) if hidden.patches.shape[1] else prefix[:, :0]
        return Bottleneck(prefix, patches)

    def _layers(self, x: Tensor, first: Layer, second: Layer | None = None, quick: bool = False) -> Tensor:
        return frozen_layers(x, first, second, quick, int8=self.int8, kernels=self.kernels)

    def _mlp(self, mlp: Any, normed: Tensor) -> Tensor:
        return self._layers(normed, _layer(mlp.fc1), _layer(mlp.fc2), _is_quick(mlp.act))

    def _attend(self, attn: Any, normed: Tensor) -> Tensor:
        qkv = self._layers(normed, _layer(attn.qkv)).unflatten(2, (3, attn.num_heads, attn.head_dim))
        return self._layers(attention(qkv, kernels=self.kernels).flatten(2), _layer(attn.proj))

    def _attend_class_token(self, attn: Any, normed: Tensor) -> Tensor:
        """With one query it is far cheaper to take the query back through the keys' weights, and to mix
        the tokens before the values' weights, than to compute any key or value. The keys' bias cancels."""
        heads, dim = attn.num_heads, attn.num_heads * attn.head_dim
        for_queries, for_keys, for_values = attn.qkv.weight.split(dim)
        query_bias, _, value_bias = (None,) * 3 if attn.qkv.bias is None else attn.qkv.bias.split(dim)
        query = F.linear(normed[:, 0], for_queries, query_bias).unflatten(1, (heads, -1)).transpose(0, 1)
        probe = (query @ for_keys.unflatten(0, (heads, -1))).transpose(0, 1)  # [B, heads, D]
        tokens = normed.to(torch.promote_types(normed.dtype, torch.float32))
        weights = (probe.to(tokens.dtype) @ tokens.mT * attn.scale).softmax(2)
        mixed = (weights @ tokens).to(normed.dtype).transpose(0, 1)
        values = (mixed @ for_values.unflatten(0, (heads, -1)).mT).transpose(0, 1).flatten(1)[:, None]
        return self._layers(values if value_bias is None else values + value_bias, _layer(attn.proj))

"""A timm block with an adapter beside each branch, in plain modules. fused.py computes the same function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fas.nn.adapter import Grid, SAdapter, Taps

PLACEMENTS = ("parallel", "serial", "concat")
Branches = tuple[Callable[..., Tensor], Callable[..., Tensor]]


@dataclass
class PatchGrid:
    """The size of the patch map, shared by a ViT's blocks. As a hook on the embedding, it follows the images."""

    size: Grid

    def __call__(self, module: nn.Module, inputs: Any, patches: Tensor) -> None:
        self.size = patches.shape[1], patches.shape[2]


class AdaptedBlock(nn.Module):
    """Takes over a block's layers under their own names, so the backbone's weights keep their keys.

    Args:
        placement: "parallel"; or an ablation: "serial" feeds the adapter the branch's output, and
            "concat" merges the two through a linear layer instead of a sum.
    """

    adapter_attn: SAdapter | None
    adapter_mlp: SAdapter | None
    merge_attn: nn.Linear | None
    merge_mlp: nn.Linear | None

    def __init__(self, block: Any, adapters: tuple[SAdapter, SAdapter] | None, grid: PatchGrid, placement: str) -> None:
        super().__init__()
        self.norm1, self.attn, self.ls1, self.drop_path1 = (block.norm1, block.attn, block.ls1, block.drop_path1)
        self.norm2, self.mlp, self.ls2, self.drop_path2 = block.norm2, block.mlp, block.ls2, block.drop_path2
        self.adapter_attn, self.adapter_mlp = adapters or (None, None)
        self.grid, self.placement = grid, placement
        self.merge_attn = self.merge_mlp = None
        if adapters and placement == "concat":
            self.merge_attn, self.merge_mlp = (_summing_layer(adapter.up.out_features) for adapter in adapters)

    def forward(self, x: Tensor, taps: Taps | None = None, branches: Branches | None = None, **options: Any) -> Tensor:
        """`branches` stand in for the attention and the MLP. `options` are timm's, for the attention."""
        attend, mlp = branches or (self.attn, self.mlp)
        normed = self.norm1(x)
        if taps:
            taps.normed = normed
        branch = self.drop_path1(self.ls1(attend(normed, **options)))
        x = self._add(x, normed, branch, self.adapter_attn, self.merge_attn, None)
        normed = self.norm2(x)
        branch = mlp(normed)
        if taps:
            taps.mlp = branch
        return self._add(x, normed, self.drop_path2(self.ls2(branch)), self.adapter_mlp, self.merge_mlp, taps)

    def _add(
        self,
        x: Tensor,
        normed: Tensor,
        branch: Tensor,
        adapter: SAdapter | None,
        merge: nn.Linear | None,
        taps: Taps | None,
    ) -> Tensor:
        if adapter is None:
            return x + branch
        adapted = adapter(branch if self.placement == "serial" else normed, self.grid.size, taps)
        if merge is None:
            return x + branch + adapted
        with torch.autocast(x.device.type, enabled=False):  # the residual stream passes through it
            return merge(torch.cat([x + branch, adapted], 2))


def _summing_layer(dim: int) -> nn.Linear:
    layer = nn.Linear(2 * dim, dim)
    with torch.no_grad():
        layer.weight.copy_(torch.eye(dim).repeat(1, 2))
        layer.bias.zero_()
    return layer

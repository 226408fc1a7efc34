"""Puts adapters into a timm ViT."""

from typing import Any, TypeVar

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from fas.errors import FasError, require_choice
from fas.nn.adapter import KINDS, SAdapter
from fas.nn.block import PLACEMENTS, AdaptedBlock, PatchGrid

Vit = TypeVar("Vit", bound=nn.Module)


def require_adaptable(vit: nn.Module) -> None:
    name = getattr(vit, "pretrained_cfg", {}).get("architecture") or type(vit).__name__
    if not isinstance(vit, VisionTransformer):
        reason = f"it is a {type(vit).__name__}, not timm's VisionTransformer"
    elif any(isinstance(block, AdaptedBlock) for block in vit.blocks):
        reason = "it has adapters already"
    elif odd := [block for block in vit.blocks if type(block) is not Block]:
        reason = f"its blocks are {type(odd[0]).__name__}, not the plain pre-norm Block"
    elif not isinstance(vit.patch_embed.proj, nn.Conv2d):
        reason = "its patches come from a convolutional network with no projection"
    elif not isinstance(vit.patch_drop, nn.Identity):
        reason = "patch dropout breaks up the map of patches"
    else:
        return
    raise FasError(f"{name} cannot be adapted: {reason}. Use a ViT such as vit_base_patch16_224")


def add_adapters(vit: Vit, *, kind: str = "s-adapter", placement: str = "parallel", **options: Any) -> Vit:
    """Freezes a timm ViT, all but its classifier, and gives each block two adapters, in place.

    No weight changes, and the adapters start at zero, so the model's output is what it was.

    Args:
        kind: as for `SAdapter`, or "none" to train the head alone.
        placement: "parallel", or the ablations "serial" and "concat".
        options: for each `SAdapter`: width, bins, theta, dropout and kernels.
    """
    require_adaptable(vit)
    require_choice("adapter", kind, (*KINDS, "none"))
    require_choice("placement", placement, PLACEMENTS)
    model: Any = vit
    grid, blocks = PatchGrid(tuple(model.patch_embed.grid_size)), []

    def adapter() -> SAdapter:
        return SAdapter(model.embed_dim, kind=kind, prefix_tokens=model.num_prefix_tokens, **options)

    for block in model.blocks:
        with torch.device(next(block.parameters()).device):
            blocks.append(AdaptedBlock(block, None if kind == "none" else (adapter(), adapter()), grid, placement))
    heads = {id(p) for name, p in vit.named_parameters() if name.startswith(("head.", "head_dist."))}
    for parameter in vit.parameters():
        parameter.requires_grad_(id(parameter) in heads)
    for i, block in enumerate(blocks):
        model.blocks[i] = block.train(model.blocks[i].training)
    if model.dynamic_img_size:
        model.patch_embed.register_forward_hook(grid)
    return vit

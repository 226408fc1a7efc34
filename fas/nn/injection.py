"""Puts adapters into a timm ViT."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fas.backbones import family_of
from fas.errors import FasError, require_choice
from fas.nn.adapter import KINDS, SAdapter
from fas.nn.block import PLACEMENTS, AdaptedBlock, Blocks, PatchGrid
from fas.nn.frozen import FrozenLinear, FrozenPatches, use_frozen_layers
from fas.nn.vit import AdaptedVit, adapted_class
from fas.ops.backends import require_kernels


def add_adapters[Vit: nn.Module](
    vit: Vit,
    *,
    kind: str = "s-adapter",
    placement: str = "parallel",
    kernels: str = "auto",
    adapter: Callable[..., nn.Module] = SAdapter,
    **options: Any,
) -> Vit:
    """Freezes a timm ViT, all but its classifier, gives each block two adapters and fuses it, in place.

    No weight changes, and the adapters start at zero, so the model's output is what it was.

    Args:
        kind: as for `SAdapter`, or "none" to train the head alone.
        placement: "parallel", or the ablations "serial" and "concat".
        kernels: auto, cpp, triton, cuda or reference.
        adapter: makes each adapter, from the arguments that `SAdapter` takes.
        options: for each adapter: width, bins, theta and dropout.
    """
    if isinstance(vit, AdaptedVit):
        raise FasError(f"this {type(vit).__name__} cannot be adapted: it has adapters already")
    family = family_of(vit)
    require_choice("adapter", kind, (*KINDS, "none"))
    require_choice("placement", placement, PLACEMENTS)
    require_kernels(kernels)
    model: Any = vit

    def new_adapter() -> nn.Module:
        return adapter(model.embed_dim, kind=kind, prefix_tokens=model.num_prefix_tokens, **options)

    # Made first, so that a refused option leaves the ViT as it was.
    additions = [
        _new_parts(block, None if kind == "none" else new_adapter, placement, model.embed_dim) for block in model.blocks
    ]
    for name, parameter in vit.named_parameters():
        parameter.requires_grad_(name.startswith(("head.", "head_dist.")))
    use_frozen_layers(model.patch_embed.proj)
    use_frozen_layers(model.blocks)
    for block, parts in zip(model.blocks, additions, strict=True):
        block.__class__ = AdaptedBlock
        block.scale_names = family.scale_names
        block.prefix_tokens = model.num_prefix_tokens
        block.grid = PatchGrid(model.patch_embed)
        block.placement = placement
        for name in ("adapter_attn", "adapter_mlp", "merge_attn", "merge_mlp"):
            setattr(block, name, parts.get(name))
    if type(model.blocks) is nn.Sequential:
        model.blocks.__class__ = Blocks
    model.trims_last_block = type(vit) is family.model
    model.recomputes = vars(vit).pop("grad_checkpointing")
    model.__class__ = adapted_class(model.__class__)
    set_kernels(vit, kernels)
    return vit


def set_kernels(root: nn.Module, kernels: str) -> None:
    """For every block, frozen layer and adapter in it."""
    require_kernels(kernels)
    for module in root.modules():
        if isinstance(module, AdaptedBlock | FrozenLinear | FrozenPatches | SAdapter):
            module.kernels = kernels


def _new_parts(
    block: nn.Module, new_adapter: Callable[[], nn.Module] | None, placement: str, dim: int
) -> dict[str, nn.Module]:
    if new_adapter is None:
        return {}
    like = next(block.parameters())
    with torch.device(like.device):
        parts = {"adapter_attn": new_adapter(), "adapter_mlp": new_adapter()}
        if placement == "concat":
            parts |= {"merge_attn": _summing_layer(dim), "merge_mlp": _summing_layer(dim)}
    return {name: part.to(like.dtype).train(block.training) for name, part in parts.items()}


def _summing_layer(dim: int) -> nn.Linear:
    layer = nn.Linear(2 * dim, dim)
    with torch.no_grad():
        layer.weight.copy_(torch.eye(dim).repeat(1, 2))
        layer.bias.zero_()
    return layer

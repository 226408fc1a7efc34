"""The timm models that can be adapted, one file a family, and how their weights are found and recognised."""

from typing import Any

from torch import nn

from fas.backbones import eva, vit
from fas.backbones.family import Family
from fas.errors import FasError

FAMILIES = (vit.FAMILY, eva.FAMILY)


def family_of(model: Any) -> Family:
    """Refuses a model that cannot be adapted."""
    family = next((family for family in FAMILIES if isinstance(model, family.model)), None)
    if family is None:
        accepted = " or ".join(family.model.__name__ for family in FAMILIES)
        reason = f"it is a {type(model).__name__}, not timm's {accepted}"
    elif odd := [block for block in model.blocks if type(block) is not family.block]:
        reason = f"its blocks are {type(odd[0]).__name__}, not the plain pre-norm {family.block.__name__}"
    elif not isinstance(model.patch_embed.proj, nn.Conv2d):
        reason = "its patches come from a convolutional network with no projection"
    elif not isinstance(model.patch_drop, nn.Identity | None):
        reason = "patch dropout breaks up the map of patches"
    else:
        return family
    name = getattr(model, "pretrained_cfg", {}).get("architecture") or type(model).__name__
    raise FasError(f"{name} cannot be adapted: {reason}. Use a ViT such as vit_base_patch16_224")

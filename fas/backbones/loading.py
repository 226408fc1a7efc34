"""Builds the backbone that a model's settings name."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fas.backbones import family_of
from fas.backbones.hub import first_line, hub_file, require_file
from fas.errors import FasError, suggestion
from fas.settings.methods import default_backbone
from fas.settings.model import ModelSettings

_CLASSIFIER = ("head.", "head_dist.", "pre_logits.")


class Unfilled(TorchFunctionMode):
    """Layers built under it draw no start values. That takes seconds, for weights that are about to be replaced.

    Each such weight begins with a NaN, which stays if nothing replaces it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.kaiming_uniform_, nn.init.normal_):
            return kwargs["tensor"]
        result = func(*args, **(kwargs or {}))
        if func is torch.empty and result.is_floating_point():
            result.detach().view(-1)[:1] = torch.nan
        return result


@contextmanager
def reading_weights(file: str, name: str) -> Iterator[None]:
    """Turns a failure to read or load a file into a message that names it."""
    try:
        yield
    except FasError:
        raise
    except (
        *(OSError, EOFError, UnpicklingError, SafetensorError),
        *(RuntimeError, KeyError, ValueError, TypeError, AttributeError),  # timm's, on whatever else a file holds
    ) as error:
        architecture = name.partition(".")[0]
        raise FasError(f"{file} does not hold weights for {architecture}: {first_line(error)}") from error


def tagged_name(settings: ModelSettings) -> str:
    """The backbone's name with its weights' tag, since timm's default tag for an architecture can change."""
    name, usual = settings.backbone_name, default_backbone(settings.method)
    if name == usual.partition(".")[0]:
        name = usual
    if "." in name or not timm.is_model(name):
        return name
    config = timm.get_pretrained_cfg(name)
    return f"{config.architecture}.{config.tag}" if config and config.tag else name


def pin[Settings: ModelSettings](settings: Settings, crop_size: int = 224) -> Settings:
    """The settings of a new model, with what they leave open about the backbone written in.

    A backbone whose name states no image size, such as DINOv2 with its 518 pixels, does not enlarge the crops.
    """
    name, image_size = tagged_name(settings), settings.image_size
    config = timm.get_pretrained_cfg(name) if name in timm.list_pretrained() else None
    if image_size is None and config:
        own_size = config.input_size[-1]
        if own_size > crop_size and str(own_size) not in name:
            patch = _outline(name).patch_embed.feat_ratio()
            image_size = max(round(crop_size / patch), 2) * patch
    return dataclasses.replace(settings, backbone=name, image_size=image_size)


def weights_file(settings: ModelSettings, filenames: list[str] | None = None) -> str | None:
    """The local file of the backbone's weights, downloaded if it must be. None for a random backbone."""
    if not settings.pretrained:
        return None
    if settings.weights:
        return require_file(settings.weights)
    name = tagged_name(settings)
    config = timm.get_pretrained_cfg(name)
    return hub_file(name, config.to_dict() if config else {}, filenames)


def load_vit(settings: ModelSettings, classes: int = 0, file: str | None = None) -> Any:
    """The timm model, with no adapters yet. A random one is filled later, from the seed."""
    name = tagged_name(settings)
    outline = _outline(name, num_classes=classes)  # refused before anything is downloaded
    options: dict[str, Any] = {"num_classes": classes, **family_of(outline).unfilled}
    if settings.image_size:
        patch = outline.patch_embed.feat_ratio()
        if settings.image_size % patch:
            raise FasError(f"image_size must be a multiple of {name}'s patch size, {patch}")
        options["img_size"] = settings.image_size
    if settings.depth and settings.depth > len(outline.blocks):
        raise FasError(f"depth is {settings.depth}, but {name} has {len(outline.blocks)} blocks")

    file = file or weights_file(settings)
    if file is None:
        if settings.depth:
            options["depth"] = settings.depth
        with Unfilled():
            return timm.create_model(name, **options)
    is_numpy = file.endswith(".npz")
    source: dict[str, Any] = {"file": file, "custom_load": is_numpy}
    with reading_weights(file, name):
        if settings.weights and not is_numpy:
            _require_fit(timm.models.load_state_dict(file), outline)
            source["num_classes"] = classes or 1  # so that timm drops whatever classifier the file has
        with Unfilled():
            vit: Any = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **options)
        _require_none_lacking([key for key, weight in vit.named_parameters() if weight.flatten()[:1].isnan().any()])
    vit.blocks = vit.blocks[: settings.depth]
    return vit


def _outline(name: str, **options: Any) -> Any:
    """The model without any memory for its weights."""
    if not timm.is_model(name):
        raise FasError(f"unknown backbone {name!r}. {suggestion(name, timm.list_models(['*vit*', 'eva*']))}")
    try:
        with torch.device("meta"):
            outline = timm.create_model(name, **options)
    except RuntimeError as error:
        raise FasError(f"backbone {name!r}: {error}") from error
    family_of(outline)
    return outline


def _require_fit(weights: dict[str, Tensor], outline: Any) -> None:
    """Without its classifier, timm takes any file: it skips spare and missing weights, and resamples the patches."""
    patches = outline.patch_embed.proj.weight.shape
    for value in weights.values():
        if isinstance(value, Tensor) and value.dim() == 4 and value.shape[:2] == patches[:2] and value.shape != patches:
            raise RuntimeError(f"its patches are {value.shape[2]} pixels wide, not {patches[2]}")
    found = family_of(outline).convert(weights, outline)
    expected = outline.state_dict()
    _require_none_lacking([key for key in expected if key not in found and not key.startswith(_CLASSIFIER)])
    spare = [key for key in found if key not in expected and not key.startswith((*_CLASSIFIER, "attn_pool."))]
    if spare:
        raise RuntimeError(f"it is another model's, with {len(spare)} that this one has no use for, such as {spare[0]}")


def _require_none_lacking(lacking: list[str]) -> None:
    if lacking:
        raise RuntimeError(f"it lacks {len(lacking)} of them, such as {lacking[0]}")

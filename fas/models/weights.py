"""Finds a backbone's weights, and recognises them again."""

import dataclasses
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeVar

import numpy as np
import timm
import torch
from safetensors import SafetensorError
from torch import nn
from torch.overrides import TorchFunctionMode

from fas.errors import FasError, suggestion
from fas.nn.injection import require_adaptable
from fas.settings.methods import default_backbone
from fas.settings.model import ModelSettings

Settings = TypeVar("Settings", bound=ModelSettings)


@contextmanager
def explaining_absence(name: str, source: str | None, file: str | None) -> Iterator[None]:
    """Turns a failure to download or read weights into a message that says what to do."""
    if file and not Path(file).is_file():
        raise FasError(f"the backbone weights {file} do not exist. Give their place with --weights")
    try:
        yield
    except (OSError, RuntimeError, KeyError, EOFError, UnpicklingError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if file:
            raise FasError(f"{file} does not hold weights for {name}: {cause}") from error
        raise FasError(
            f"could not get the pretrained weights of {name} from huggingface.co/{source} ({cause}). "
            "Download that repository's .safetensors file on another machine, and pass --weights FILE"
        ) from error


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


def load_vit(settings: ModelSettings, file: str | None = None, classes: int = 0) -> Any:
    name, file = settings.backbone_name, file or settings.weights
    if not timm.is_model(name):
        raise FasError(f"unknown backbone {name!r}. {suggestion(name, timm.list_models('*vit*'))}")
    options: dict[str, Any] = {"num_classes": classes}
    try:
        with torch.device("meta"):  # refused before anything is downloaded
            outline: Any = timm.create_model(name, **options)
    except RuntimeError as error:
        raise FasError(f"backbone {name!r}: {error}") from error
    require_adaptable(outline)
    if settings.image_size:
        if settings.image_size % (patch := outline.patch_embed.feat_ratio()):
            raise FasError(f"image_size must be a multiple of {name}'s patch size, {patch}")
        options["img_size"] = settings.image_size
    if settings.depth:
        if settings.depth > len(outline.blocks):
            raise FasError(f"depth is {settings.depth}, but {name} has {len(outline.blocks)} blocks")
        options["depth"] = settings.depth
    options["weight_init"] = "skip"
    if not settings.pretrained:  # `randomise` fills it
        with Unfilled():
            return timm.create_model(name, **options)
    if file:
        options["pretrained_cfg_overlay"] = {"file": file, "custom_load": file.endswith(".npz")}
    with explaining_absence(name, outline.pretrained_cfg.get("hf_hub_id", "timm"), file), Unfilled():
        options.pop("depth", None)
        vit: Any = timm.create_model(name, pretrained=True, **options)
        # Once the classifier is dropped, timm lets any weight be missing.
        if lacking := [key for key, weight in vit.named_parameters() if weight.flatten()[:1].isnan().any()]:
            raise RuntimeError(f"it lacks {len(lacking)} of them, such as {lacking[0]}")
    vit.blocks = vit.blocks[: settings.depth]
    return vit


def pinned(settings: ModelSettings) -> str:
    """The backbone's name with its weights' tag, since timm's default tag for an architecture can change."""
    name, usual = settings.backbone_name, default_backbone(settings.method)
    name = usual if name == usual.partition(".")[0] else name
    config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    return f"{config.architecture}.{config.tag}" if config and config.tag else name


def pin(settings: Settings, crop_size: int = 224) -> Settings:
    """The settings of a new model, with what they leave open about the backbone written in."""
    return dataclasses.replace(settings, backbone=pinned(settings))


def randomise(model: nn.Module, seed: int) -> None:
    """Fills the frozen weights from NumPy's frozen generator, so that any later version rebuilds the same."""
    generator = np.random.RandomState(seed)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad and (parameter.dim() > 1 or name.endswith("bias")):
            values = generator.randint(-(2**15), 2**15, parameter.shape, dtype=np.int16)
            parameter.copy_(torch.from_numpy(values) * 2.0**-20)


def fingerprint(model: nn.Module) -> str:
    """A hash of a thousand values of each frozen weight.

    Position embeddings are left out: they are resampled for other image sizes, and rounding there varies.
    """
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad and "pos_embed" not in name:
            values = parameter.detach().flatten()
            digest.update(values[:: len(values) // 1000 + 1].numpy().tobytes())
    return digest.hexdigest()[:16]

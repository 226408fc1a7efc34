"""Every setting of a model, a crop and a run. Flags, YAML keys and their help all come from here.

This module imports nothing heavy, so that `fas train --help` answers at once.
"""

import contextlib
import dataclasses
import functools
import os
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from fas.errors import FasError, require_choice

Kernels = Literal["auto", "cpp", "triton", "cuda", "reference"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
Split = Literal["train", "dev", "test", "all"]
Level = Literal["video", "frame"]


@dataclass(frozen=True)
class Method:
    model: str  # its class
    backbone: str
    batch_size: int
    foreign: tuple[str, ...]  # settings that only other methods read


METHODS = {
    "s-adapter": Method("fas.models.s_adapter.SAdapterModel", "vit_base_patch16_224", 48, ("prompts",)),
    "s-cptl": Method(
        "fas.models.s_cptl.SCptlModel",
        "vit_base_patch16_clip_quickgelu_224.openai",
        32,
        ("style_weight", "adapter.kind", "adapter.placement", "adapter.bins", "adapter.theta"),
    ),
}


def _within(least: float, most: float, default: Any) -> Any:
    return field(default=default, metadata={"range": (least, most)})


class Checked:
    """Refuses values outside their fields' ranges."""

    def __post_init__(self) -> None:
        for item in dataclasses.fields(self):  # type: ignore[arg-type]
            value, (least, most) = getattr(self, item.name), item.metadata.get("range", (None, None))
            if least is not None and value is not None and not least <= value <= most:
                raise FasError(f"{item.name} must be between {least} and {most}, not {value}")


@dataclass(frozen=True)
class AdapterSettings(Checked):
    """The adapters beside each block's attention and MLP."""

    kind: Literal["s-adapter", "no-histogram", "convpass", "linear", "none"] = "s-adapter"
    """The S-Adapter, or one of the paper's ablations. "none" trains the head alone."""
    placement: Literal["parallel", "serial", "concat"] = "parallel"
    """Beside the frozen branch; after it; or beside it and merged by a linear layer."""
    width: int = _within(1, 64, 8)
    """Channels of the bottleneck."""
    bins: int = _within(1, 16, 1)
    """Histogram bins for each channel."""
    theta: float = _within(-10, 10, 0.7)
    """Weight of the central difference."""
    dropout: float = _within(0, 0.99, 0.1)
    """Rate before the up-projection."""


@dataclass(frozen=True)
class PromptSettings(Checked):
    """S-CPTL's text side."""

    variant: Literal["full", "ptl", "ptl-ad", "ad", "ad-hsam", "head", "coop", "cocoop", "zero-shot"] = "full"
    """The whole method, a row of its ablation table, or a baseline."""
    tokens: int = _within(1, 32, 4)
    """Learnable tokens, M."""
    depth: int = _within(1, 64, 9)
    """Text layers that get fresh tokens, J."""
    alpha: float = _within(0, 100, 0.1)
    """Style statistics are mixed by a weight from Beta(alpha, alpha). 0 turns mixing off."""
    bonafide: str = "a photo of a real face"
    """The sentence for live faces."""
    attack: str = "a photo of a spoof face"
    """The sentence for attacks."""


@dataclass(frozen=True)
class CropSettings(Checked):
    """How a frame becomes a face crop. A run carries them, and crops new frames alike."""

    detector: Literal["mtcnn", "none"] = "mtcnn"
    """With none, the images are taken to be face crops already."""
    margin: float = _within(0, 2, 0.0)
    """Added on each side of the face's box, as a share of its size."""
    size: int = _within(16, 1024, 224)
    """Side of a crop in pixels."""
    min_face: float = _within(0.01, 0.5, 0.075)
    """The smallest face to look for, as a share of the frame's shorter side."""
    frames: int = _within(1, 100_000, 10)
    """Evenly spaced frames to keep from each video."""


@dataclass(frozen=True)
class SourceSettings:
    """How to read a manifest."""

    root: Path | None = None
    """The folder that relative paths start from. By default the manifest's own."""
    bonafide_label: int | None = None
    """Where labels are numbers, the one that means bona fide. Every other is an attack."""
    cropped: bool = False
    """The images are face crops already, so no detector runs."""
    skip_bad: bool = False
    """Go on without files that are missing, listed twice or unreadable."""


@dataclass(frozen=True)
class ModelSettings(Checked):
    method: Literal["s-adapter", "s-cptl"] = "s-adapter"
    """Which paper's model."""
    backbone: str | None = None
    """A timm ViT. By default ViT-B/16, with ImageNet weights for S-Adapter and CLIP's for S-CPTL."""
    pretrained: bool = True
    """Otherwise the backbone is random, and rebuilt from the seed."""
    weights: str | None = None
    """A local file of the backbone's weights, instead of a download."""
    image_size: int | None = _within(16, 1024, None)
    """Side of the model's input, if not the backbone's own."""
    depth: int | None = _within(1, 64, None)
    """Keep only this many of the backbone's blocks."""
    style_weight: float = _within(0, 1e6, 0.1)
    """Weight of token style regularisation, lambda."""
    seed: int = _within(0, 2**32 - 1, 0)
    """Of the start values, the validation split, the sample order, the augmentation and dropout."""
    adapter: AdapterSettings = AdapterSettings()
    prompts: PromptSettings = PromptSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("method", self.method, METHODS)
        for name in filter(self._is_changed, METHODS[self.method].foreign):
            raise FasError(f"{name} does not apply to method {self.method}")

    def _is_changed(self, name: str) -> bool:
        given, default = (functools.reduce(getattr, name.split("."), of) for of in (self, ModelSettings))
        return given != default

    def ignored(self) -> list[str]:
        """The changed settings that this kind of adapter, or this variant, never reads."""
        kind, variant = self.adapter.kind, self.prompts.variant
        read = {
            "weights": self.pretrained,
            "adapter.bins": kind == "s-adapter",
            "adapter.theta": kind in ("s-adapter", "no-histogram"),
            "prompts.depth": variant in ("full", "ptl", "ptl-ad", "ad-hsam"),
            "prompts.alpha": variant in ("full", "ad-hsam"),
        }
        return [name for name, used in read.items() if not used and self._is_changed(name)]

    @property
    def backbone_name(self) -> str:
        return self.backbone or METHODS[self.method].backbone


@dataclass(frozen=True)
class TrainSettings(ModelSettings):
    steps: int = _within(1, 10**9, 4000)
    """Optimiser steps."""
    batch_size: int | None = _within(2, 65_536, None)
    """Images a step in each process, rounded down to what balances. By default 48, or 32 for S-CPTL."""
    lr: float = _within(0, 1e30, 1e-4)
    """Adam's learning rate."""
    target: str | None = None
    """A domain to keep out of training, and to evaluate at the end."""
    validation_share: float = _within(0, 0.9, 0.2)
    """Of the source, held out by subject or video where the manifest has no validation split."""
    validate_every: int | None = _within(1, 10**9, None)
    """Steps between validations. By default a tenth of the run."""
    flip: bool = True
    """Mirror half of the training images."""
    min_crop: float = _within(0.1, 1, 0.85)
    """Random crops keep at least this share of each side. 1 turns them off."""
    accumulate: int = _within(1, 4096, 1)
    """Split each batch into this many passes, to save memory."""
    checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    kernels: Kernels = "auto"
    """The backend of the fused operations."""
    precision: Precision = "auto"
    """Type of the frozen backbone's products."""
    device: str = "auto"
    """cpu, cuda, cuda:1 and so on. By default a GPU if there is one."""
    workers: int | None = _within(0, 256, None)
    """Threads that load images. By default 1 on a CPU and 8 on a GPU."""
    tensorboard: bool = False
    """Also log to RUN/tensorboard."""


# A repeated `train` command may change these. They alter no sample, mask or equation.
RESUMABLE = ("steps", "kernels", "device", "workers", "checkpointing", "tensorboard", "weights")

Settings = TypeVar("Settings")


def from_dict(kind: type[Settings], values: Any, within: str = "") -> Settings:
    """Settings from nested mappings, as YAML and JSON give them. A wrong key or type is refused by name."""
    if not isinstance(values, Mapping):
        raise FasError(f"{within.rstrip('.') or 'the settings'} must be a mapping of names to values, not {values!r}")
    hints, checked = typing.get_type_hints(kind), {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        require_choice("setting", within + name, [within + known for known in hints])
        checked[name] = _as_type(hints[name], value, within + name)
    return kind(**checked)


def _as_type(hint: Any, value: Any, name: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return value if isinstance(value, hint) else from_dict(hint, value, f"{name}.")
    if typing.get_origin(hint) is Literal:
        require_choice(name, value, typing.get_args(hint))
        return value
    if isinstance(hint, types.UnionType):
        return None if value is None else _as_type(typing.get_args(hint)[0], value, name)
    if hint is float and type(value) in (int, str):  # YAML reads 1e-4 as text
        with contextlib.suppress(ValueError):
            return float(value)
    if hint is str and (type(value) is int or isinstance(value, os.PathLike)):
        return str(value)
    if not isinstance(value, hint) or (hint is int and isinstance(value, bool)):
        raise FasError(f"{name} must be of type {hint.__name__}, not {value!r}")
    return value


def differences(first: Mapping[str, Any], second: Mapping[str, Any], within: str = "") -> list[str]:
    """A phrase for each value that differs between two nested mappings."""
    found = []
    for name, value in first.items():
        if isinstance(value, Mapping) and isinstance(second.get(name), Mapping):
            found += differences(value, second[name], f"{within}{name}.")
        elif value != second.get(name):
            found.append(f"{within}{name} is {value}, not {second.get(name)}")
    return found

"""What defines a model."""

import contextlib
import dataclasses
import json
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

from fas.errors import FasError
from fas.settings.fields import Checked, from_dict, within
from fas.settings.methods import BUILT_IN, default_backbone, method_class

Kernels = Literal["auto", "cpp", "triton", "cuda", "reference"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]


@dataclass(frozen=True)
class NoOptions:
    """For a method with no settings of its own."""


def read_options(kind: type, values: Mapping[str, Any]) -> Any:
    """A method's own settings. The command line gives every value as text."""
    hints = typing.get_type_hints(kind)
    if values and not hints:
        raise FasError(f"this method takes no options, but was given {', '.join(map(str, values))}")
    parsed = dict(values)
    for name, value in values.items():
        if isinstance(value, str) and not _takes_text(hints.get(str(name).replace("-", "_"))):
            with contextlib.suppress(ValueError):  # from_dict names what is wrong with it
                parsed[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return from_dict(kind, parsed, "options.")


def _takes_text(hint: Any) -> bool:
    return hint is str or any(part is str or isinstance(part, str) for part in typing.get_args(hint))


@dataclass(frozen=True)
class AdapterSettings(Checked):
    """The adapters beside each block's attention and MLP."""

    kind: Literal["s-adapter", "no-histogram", "convpass", "linear", "none"] = "s-adapter"
    """The S-Adapter, or one of the paper's ablations. "none" trains the head alone."""
    placement: Literal["parallel", "serial", "concat"] = "parallel"
    """Beside the frozen branch; after it; or beside it and merged by a linear layer."""
    width: int = within(1, 64, 8)
    """Channels of the bottleneck."""
    bins: int = within(1, 16, 1)
    """Histogram bins for each channel."""
    theta: float = within(-10, 10, 0.7)
    """Weight of the central difference."""
    dropout: float = within(0, 0.99, 0.1)
    """Rate before the up-projection."""


@dataclass(frozen=True)
class PromptSettings(Checked):
    """S-CPTL's text side."""

    variant: Literal["full", "ptl", "ptl-ad", "ad", "ad-hsam", "head", "coop", "cocoop", "zero-shot"] = "full"
    """The whole method, a row of its ablation table, or a baseline."""
    tokens: int = within(1, 32, 4)
    """Learnable tokens, M."""
    depth: int = within(1, 64, 9)
    """Text layers that get fresh tokens, J."""
    alpha: float = within(0, 100, 0.1)
    """Style statistics are mixed by a weight from Beta(alpha, alpha). 0 turns mixing off."""
    bonafide: str = "a photo of a real face"
    """The sentence for live faces."""
    attack: str = "a photo of a spoof face"
    """The sentence for attacks."""


@dataclass(frozen=True)
class ModelSettings(Checked):
    method: str = "s-adapter"
    """s-adapter, s-cptl, combined (both papers together), or one that an installed package adds."""
    backbone: str | None = None
    """A timm ViT. By default ViT-B/16, with ImageNet weights for S-Adapter and CLIP's for the others."""
    pretrained: bool = True
    """Otherwise the backbone is random, and rebuilt from the seed."""
    weights: str | None = None
    """A local file of the backbone's weights, instead of a download."""
    image_size: int | None = within(16, 1024, None)
    """Side of the model's input, if not the backbone's own."""
    depth: int | None = within(1, 64, None)
    """Keep only this many of the backbone's blocks."""
    style_weight: float = within(0, 1e6, 0.1)
    """Weight of token style regularisation, lambda."""
    label_smoothing: float = within(0, 1, 0.0)
    """Share of each label that the cross-entropy spreads over both classes."""
    readout: bool = False
    """After training, fit a linear classifier on several blocks, and score with that in place of the method's head."""
    seed: int = within(0, 2**32 - 1, 0)
    """Of the start values, the validation split, the sample order, the augmentation and dropout."""
    adapter: AdapterSettings = AdapterSettings()
    prompts: PromptSettings = PromptSettings()
    options: dict = field(default_factory=dict, hash=False)
    """The own settings of a method from another package, as pairs of a name and a value."""

    def __post_init__(self) -> None:
        super().__post_init__()
        differs_by_method = any(self._is_changed(name) for name in ("style_weight", "adapter", "prompts"))
        if self.method in BUILT_IN and not self.options and not differs_by_method:
            return  # nothing to check, so `--help` need not import the method
        method = method_class(self.method)
        for name in method.foreign_settings:
            if self._is_changed(name):
                raise FasError(f"{name} does not apply to method {self.method}")
        # With their defaults, so that a run keeps its meaning when the method's defaults change.
        options = dataclasses.asdict(read_options(method.Options, self.options))
        object.__setattr__(self, "options", options)

    def _is_changed(self, name: str) -> bool:
        return attrgetter(name)(self) != attrgetter(name)(ModelSettings)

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
        return self.backbone or default_backbone(self.method)

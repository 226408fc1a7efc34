"""What defines a model."""

import functools
from dataclasses import dataclass
from typing import Literal

from fas.errors import FasError, require_choice
from fas.settings.fields import Checked, within

Kernels = Literal["auto", "cpp", "triton", "cuda", "reference"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]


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
    method: Literal["s-adapter", "s-cptl"] = "s-adapter"
    """Which paper's model."""
    backbone: str | None = None
    """A timm ViT. By default ViT-B/16, with ImageNet weights for S-Adapter and CLIP's for S-CPTL."""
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
    seed: int = within(0, 2**32 - 1, 0)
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

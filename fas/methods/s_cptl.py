"""S-CPTL: frozen CLIP with prompt tokens, Convpass adapters and a style condition; and its baselines."""

from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fas.backbones.hub import CLIP_FILE
from fas.backbones.loading import load_vit, reading_weights, tagged_name, weights_file
from fas.errors import FasError
from fas.models.base import Model, StyleLayout, new_head
from fas.models.clip_text import TextTower
from fas.models.encoder import Encoder, Encoding
from fas.nn import add_adapters
from fas.nn.adapter import Taps
from fas.settings.model import ModelSettings

# The image towers that share their text tower's shape.
BACKBONES = ("vit_base_patch16_clip_quickgelu_224.openai", "vit_base_patch32_clip_quickgelu_224.openai")
FEATURES = 512
LOGIT_SCALE = 100.0  # where CLIP's training clamps it, and where the released weights ended
START_DEVIATION = 0.01


class Variant(NamedTuple):
    tokens: bool = False  # learnable prompt tokens
    adapters: bool = False
    style: bool = False  # prompts conditioned on the adapters' statistics
    image: bool = False  # prompts conditioned on the image feature
    shallow: bool = False  # prompts in the first layer only
    head: bool = False  # a linear head instead of the text tower


VARIANTS = {
    "full": Variant(tokens=True, adapters=True, style=True),
    "ptl": Variant(tokens=True),
    "ptl-ad": Variant(tokens=True, adapters=True),
    "ad": Variant(adapters=True),
    "ad-hsam": Variant(adapters=True, style=True),
    "head": Variant(head=True),
    "coop": Variant(tokens=True, shallow=True),
    "cocoop": Variant(tokens=True, shallow=True, image=True),
    "zero-shot": Variant(),
}


def _clip_file(settings: ModelSettings) -> str | None:
    """One file holds both towers."""
    if settings.pretrained and tagged_name(settings) not in BACKBONES:
        raise FasError(f"S-CPTL needs CLIP's own image tower, {' or '.join(BACKBONES)}, not {settings.backbone_name}")
    return weights_file(settings, [CLIP_FILE])


def _draw_start_values(parameters: dict[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0 if name.endswith("bias") else START_DEVIATION)


class SCptlModel(Model):
    default_backbone = BACKBONES[0]
    default_batch_size = 32
    foreign_settings: ClassVar[tuple[str, ...]] = (
        "style_weight",
        "adapter.kind",
        "adapter.placement",
        "adapter.bins",
        "adapter.theta",
    )

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.variant = VARIANTS[settings.prompts.variant]
        file = _clip_file(settings)
        vit = load_vit(settings, FEATURES, file)
        self.adapt(vit)
        vit.head.requires_grad_(False)  # it is CLIP's projection
        self.encoder = Encoder(vit)
        if self.variant.head:
            self.head = new_head(FEATURES)
        else:
            self._add_text_side(vit, file)

    def _add_text_side(self, vit: Any, file: str | None) -> None:
        prompts, variant = self.settings.prompts, self.variant
        layers = len(vit.blocks)
        width = vit.embed_dim * 2 // 3 // 8 * 8  # 512 for ViT-B
        self.alpha = prompts.alpha
        self.depth = 1 if variant.shallow else prompts.depth
        self.count = prompts.tokens if variant.tokens or variant.style else 0
        if self.count and self.depth > layers:
            raise FasError(f"prompts.depth is {self.depth}, but the towers have {layers} layers")
        sentences = prompts.bonafide, prompts.attack
        self.text = TextTower(sentences, self.count, width=width, heads=8, layers=layers, output_dim=FEATURES)
        if file:
            with reading_weights(file, self.settings.backbone_name):
                self.text.load(file)
        if variant.tokens:
            self.tokens = nn.Parameter(torch.empty(self.depth, self.count, width))
        if variant.style:
            # The statistics' projector. Runs store it under these names; TSR's weight is `Tsr.weight`.
            adapter = self.settings.adapter
            channels = adapter.width * (adapter.bins if adapter.kind == "s-adapter" else 1)
            self.style_weight = nn.Parameter(torch.empty(self.depth, 2 * channels, width))
            self.style_bias = nn.Parameter(torch.empty(self.depth, 1, width))
        _draw_start_values(dict(self.named_parameters(recurse=False)))
        self.start_adapters()
        if variant.image:
            self.meta = nn.Sequential(nn.Linear(FEATURES, FEATURES // 16), nn.ReLU(), nn.Linear(FEATURES // 16, width))

    def adapt(self, vit: Any) -> None:
        """Freezes the ViT and gives it its adapters."""
        adapter = self.settings.adapter
        kind = "convpass" if self.variant.adapters else "none"
        add_adapters(vit, kind=kind, width=adapter.width, dropout=adapter.dropout, convolve_prefix=True)

    def start_adapters(self) -> None:
        _draw_start_values(dict(self.encoder.named_parameters()))

    def compute(self, images: Tensor, layout: StyleLayout) -> tuple[Tensor, Tensor | None]:
        return self.classify(self.encode(images)), None

    def encode(self, images: Tensor, tapped: int = 0) -> Encoding:
        reads_last_block = self.variant.style and self.depth == len(self.encoder.vit.blocks)
        return self.encoder(images, images.shape[0] if reads_last_block else tapped)

    def classify(self, encoding: Encoding) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            features = self.encoder.vit.head(encoding.features)
            if self.variant.head:
                return self.head(features)
            features = F.normalize(features, dim=1)
            sentences = F.normalize(self._sentences(features, encoding.taps), dim=2)
            return LOGIT_SCALE * (sentences * features[:, None]).sum(2)

    def _sentences(self, features: Tensor, taps: list[Taps]) -> Tensor:
        """[B, 2, size]; or [1, 2, size] where no image conditions them."""
        tokens = self.tokens[:, None] if self.variant.tokens else None
        if self.variant.style:
            condition = torch.baddbmm(self.style_bias, self.statistics(taps), self.style_weight)[:, :, None]
        elif self.variant.image:
            condition = self.meta(features)[None, :, None]
        else:
            return self.text(tokens, self.encoder.kernels, shared=True)
        prompts = condition.expand(-1, -1, self.count, -1) if tokens is None else tokens + condition
        return self.text(prompts, self.encoder.kernels)

    def statistics(self, taps: list[Taps]) -> Tensor:
        """[J, B, 2 C]: each image's mean and deviation in each layer, mixed with another image's in training."""
        mixed = [tap.mixed for tap in taps[: self.depth] if tap.mixed is not None]
        if len(mixed) < self.depth:
            raise FasError("the style condition reads each MLP adapter's convolution, so each must set `taps.mixed`")
        maps = torch.stack([value.to(self.style_weight.dtype) for value in mixed])
        mean = maps.mean(2)
        deviation = ((maps - mean[:, :, None]).square().mean(2) + 1e-6).sqrt()
        own = torch.cat([mean, deviation], 2)
        if not (self.training and self.alpha):
            return own
        alpha = own.new_full((*own.shape[:2], 1), self.alpha)
        share = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
        others = torch.rand_like(alpha).argsort(1).expand_as(own)
        return torch.lerp(own.gather(1, others), own, share)

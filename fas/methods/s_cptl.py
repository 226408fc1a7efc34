"""S-CPTL: frozen CLIP with prompt tokens, Convpass adapters and a style condition; and its baselines."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from fas.errors import FasError
from fas.models.base import Model, StyleLayout, new_head
from fas.models.clip_text import TextTower
from fas.models.encoder import Encoder, Encoding
from fas.models.weights import explaining_absence, load_vit, pinned
from fas.nn import add_adapters
from fas.nn.adapter import Taps
from fas.settings.model import ModelSettings

CLIP_REPOSITORY = "timm/vit_base_patch16_clip_224.openai"
REPOSITORIES = {
    "vit_base_patch16_clip_quickgelu_224.openai": CLIP_REPOSITORY,
    "vit_base_patch32_clip_quickgelu_224.openai": "timm/vit_base_patch32_clip_224.openai",
}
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
    if not settings.pretrained:
        return None
    name = pinned(settings)
    if name not in REPOSITORIES:
        raise FasError(f"S-CPTL needs CLIP's own image tower, {' or '.join(REPOSITORIES)}, not {name}")
    with explaining_absence(name, REPOSITORIES[name], settings.weights):
        return settings.weights or hf_hub_download(REPOSITORIES[name], "open_clip_model.safetensors")


def _draw_start_values(parameters: dict[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0 if name.endswith("bias") else START_DEVIATION)


class SCptlModel(Model):
    default_backbone = "vit_base_patch16_clip_quickgelu_224.openai"
    default_batch_size = 32
    foreign_settings: tuple[str, ...] = (
        "style_weight",
        "adapter.kind",
        "adapter.placement",
        "adapter.bins",
        "adapter.theta",
    )

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        options, file = settings.prompts, _clip_file(settings)
        self.variant, self.alpha = (variant := VARIANTS[options.variant]), options.alpha
        vit = load_vit(settings, file, FEATURES).requires_grad_(False)  # its head is CLIP's projection
        self.adapt(vit)
        vit.head.requires_grad_(False)
        self.encoder = Encoder(vit)
        if variant.head:
            self.head = new_head(FEATURES)
            return

        layers, width = len(vit.blocks), vit.embed_dim * 2 // 3 // 8 * 8  # 12 and 512 for ViT-B
        self.depth = 1 if variant.shallow else options.depth
        self.count = options.tokens if variant.tokens or variant.style else 0
        if self.count and self.depth > layers:
            raise FasError(f"prompts.depth is {self.depth}, but the towers have {layers} layers")
        sentences = options.bonafide, options.attack
        self.text = TextTower(sentences, self.count, width=width, heads=8, layers=layers, output_dim=FEATURES)
        if file:
            with explaining_absence(settings.backbone_name, CLIP_REPOSITORY, file):
                self.text.load(file)
        if variant.tokens:
            self.tokens = nn.Parameter(torch.empty(self.depth, self.count, width))
        if variant.style:
            self.style_weight = nn.Parameter(
                torch.empty(self.depth, 2 * vit.blocks[0].adapter_mlp.up.in_features, width)
            )
            self.style_bias = nn.Parameter(torch.empty(self.depth, 1, width))
        _draw_start_values(dict(self.named_parameters(recurse=False)))
        self.start_adapters()
        if variant.image:
            self.meta = nn.Sequential(nn.Linear(FEATURES, FEATURES // 16), nn.ReLU(), nn.Linear(FEATURES // 16, width))
        self._remembered: tuple[Any, Tensor] | None = None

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
            return self._unconditioned(tokens)
        prompts = condition.expand(-1, -1, self.count, -1) if tokens is None else tokens + condition
        return self.text(prompts, self.encoder.kernels)

    def _unconditioned(self, tokens: Tensor | None) -> Tensor:
        """Computed again only when a gradient is wanted or a weight has changed."""
        if (tokens is not None and (self.training or torch.is_grad_enabled())) or torch.compiler.is_compiling():
            return self.text(tokens, self.encoder.kernels)
        weights = [*self.text.parameters(), *([self.tokens] if tokens is not None else [])]
        state = self.encoder.kernels, [(p.data_ptr(), p.is_inference() or p._version) for p in weights]
        if not self._remembered or self._remembered[0] != state:
            with torch.inference_mode(False), torch.no_grad():
                self._remembered = (
                    state,
                    self.text(None if tokens is None else self.tokens[:, None], self.encoder.kernels),
                )
        return self._remembered[1]

    def train(self, mode: bool = True) -> "SCptlModel":
        if self.variant.tokens:  # fused optimisers and CUDA graphs change weights without counting it
            self._remembered = None
        return super().train(mode)

    def statistics(self, taps: list[Taps]) -> Tensor:
        """[J, B, 2 C]: each image's mean and deviation in each layer, mixed with another image's in training."""
        maps = torch.stack([tap.mixed for tap in taps[: self.depth]]).to(self.style_weight.dtype)  # type: ignore[misc]
        mean = maps.mean(2)
        deviation = ((maps - mean[:, :, None]).square().mean(2) + 1e-6).sqrt()
        own = torch.cat([mean, deviation], 2)
        if not (self.training and self.alpha):
            return own
        alpha = own.new_full((*own.shape[:2], 1), self.alpha)
        share = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
        others = torch.rand_like(alpha).argsort(1).expand_as(own)
        return torch.lerp(own.gather(1, others), own, share)

"""S-Adapter with token style regularisation: a frozen ViT, its adapters and a two-class head."""

import torch
from torch import Tensor

from fas.models.base import Model, StyleLayout, new_head
from fas.models.encoder import Encoder
from fas.models.weights import load_vit
from fas.nn import add_adapters
from fas.ops import style_loss
from fas.settings.model import ModelSettings


class SAdapterModel(Model):
    def __init__(self, settings: ModelSettings, kernels: str, precision: str) -> None:
        super().__init__()
        adapter = settings.adapter
        vit = add_adapters(
            load_vit(settings),
            kind=adapter.kind,
            placement=adapter.placement,
            width=adapter.width,
            bins=adapter.bins,
            theta=adapter.theta,
            dropout=adapter.dropout,
        )
        self.encoder = Encoder(vit, kernels, precision)
        self.head = new_head(vit.head_hidden_size)
        self.style_weight = 0.0 if adapter.kind == "none" else settings.style_weight

    def compute(self, images: Tensor, layout: StyleLayout) -> tuple[Tensor, Tensor | None]:
        styled = layout.domains * layout.samples if self.style_weight and layout.domains > 1 else 0
        features, taps = self.encoder(images, styled)
        with torch.autocast(images.device.type, enabled=False):
            logits = self.head(features)
        if not styled:
            return logits, None
        tokens = taps[-1].mlp[:styled, self.encoder.vit.num_prefix_tokens :].unflatten(0, tuple(layout))
        return logits, self.style_weight * style_loss(tokens, kernels=self.encoder.kernels)

    def notes(self, layout: StyleLayout) -> list[str]:
        if self.style_weight and layout.domains < 2:
            return ["Training without TSR: it needs bona fide samples from two source domains or more."]
        return []

"""S-Adapter with token style regularisation: a frozen ViT, its adapters and a two-class head."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fas.backbones.loading import load_vit
from fas.methods.tsr import Tsr
from fas.models.base import Model, StyleLayout, new_head
from fas.models.encoder import Encoder
from fas.nn import add_adapters
from fas.settings.model import ModelSettings


class SAdapterModel(Model):
    foreign_settings = ("prompts",)

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        vit = load_vit(settings)
        self.adapt(vit)
        self.encoder = Encoder(vit)
        self.head = new_head(self.encoder.width)
        self.tsr = Tsr(0.0 if settings.adapter.kind == "none" else settings.style_weight)

    def adapt(self, vit: Any) -> None:
        """Freezes the ViT and gives it its adapters."""
        add_adapters(vit, **dataclasses.asdict(self.settings.adapter))

    def compute(self, images: Tensor, layout: StyleLayout) -> tuple[Tensor, Tensor | None]:
        encoding = self.encoder(images, self.tsr.images(layout))
        with torch.autocast(images.device.type, enabled=False):
            logits = self.head(encoding.features)
        return logits, self.tsr.loss(self.encoder, encoding, layout)

    def notes(self, layout: StyleLayout) -> list[str]:
        return self.tsr.notes(layout)

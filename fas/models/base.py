"""The interface that the trainer and every command know a method by."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fas.models.encoder import Encoder


class StyleLayout(NamedTuple):
    """A training batch begins with `samples` bona fide images from each of `domains` domains in turn."""

    domains: int = 0
    samples: int = 0


def new_head(features: int) -> nn.Linear:
    head = nn.Linear(features, 2)
    nn.init.normal_(head.weight, std=0.02)
    nn.init.zeros_(head.bias)
    return head


class Model(nn.Module):
    """Float RGB in [0, 1], [B, 3, H, W], to logits [B, 2]: bona fide, then attack."""

    encoder: Encoder
    fingerprint: str  # of the frozen weights, as they were before any rounding

    def forward(self, images: Tensor, layout: StyleLayout | None = None) -> Any:
        """The logits; or, given a training batch's layout, the logits and the method's weighted auxiliary loss."""
        logits, auxiliary = self.compute(images, layout or StyleLayout())
        if layout is None:
            return logits
        return logits, logits.new_zeros(()) if auxiliary is None else auxiliary

    def compute(self, images: Tensor, layout: StyleLayout) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def notes(self, layout: StyleLayout) -> list[str]:
        """What a user should know about training on batches of this layout."""
        return []

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    @property
    def device(self) -> torch.device:
        return self.encoder.mean.device

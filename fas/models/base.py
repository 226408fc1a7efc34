"""The interface that the trainer and every command know a method by."""

from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fas.models.encoder import Encoder
from fas.models.readout import Readout
from fas.nn.replay import Replayable, forget_replays, replayed
from fas.settings.model import ModelSettings, NoOptions, read_options


class StyleLayout(NamedTuple):
    """A training batch begins with `samples` bona fide images from each of `domains` domains in turn."""

    domains: int = 0
    samples: int = 0


class Batch(NamedTuple):
    """What a method's losses see, on the model's device."""

    images: Tensor  # [B, 3, H, W]: float RGB in [0, 1]
    labels: Tensor  # [B]: 0 for bona fide, 1 for attack
    domains: Tensor  # [B]: the index of each image's domain
    layout: StyleLayout = StyleLayout()


def new_head(features: int) -> nn.Linear:
    head = nn.Linear(features, 2)
    nn.init.normal_(head.weight, std=0.02)
    nn.init.zeros_(head.bias)
    return head


class Model(Replayable):
    """Float RGB in [0, 1], [B, 3, H, W], to logits [B, 2]: bona fide, then attack.

    A method sets `encoder` and defines `compute`. It overrides `losses` to train on anything else.
    """

    Options: ClassVar[type] = NoOptions  # the dataclass that `settings.options` fills
    default_backbone: ClassVar[str] = "vit_base_patch16_224"
    default_batch_size: ClassVar[int] = 48
    foreign_settings: ClassVar[tuple[str, ...]] = ()  # which only other methods read, and so are refused

    encoder: Encoder
    fingerprint: str  # of the frozen weights, as they were before any rounding

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        self.readout: Readout | None = None  # which takes the place of the method's own head once it is trained
        self.options: Any = read_options(self.Options, settings.options)

    def forward(self, images: Tensor, layout: StyleLayout | None = None) -> Any:
        """The logits; or, given a training batch's layout, the logits and the method's weighted auxiliary loss."""
        if layout is None:
            return replayed(self, self._logits, images)
        forget_replays(self)
        logits, auxiliary = self.compute(images, layout)
        if auxiliary is None:
            auxiliary = logits.new_zeros(())
        return logits, auxiliary

    def _logits(self, images: Tensor) -> Tensor:
        if self.readout and not self.training:
            return self.readout(self.readout.features(self.encoder, images))
        logits, _ = self.compute(images, StyleLayout())
        return logits

    def compute(self, images: Tensor, layout: StyleLayout) -> tuple[Tensor, Tensor | None]:
        """The logits, and the auxiliary loss if there is one."""
        raise NotImplementedError

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Named scalars, already weighted, with the same names at every step. Training minimises their sum."""
        logits, auxiliary = self(batch.images, batch.layout)
        cross_entropy = F.cross_entropy(logits, batch.labels, label_smoothing=self.settings.label_smoothing)
        return {"cross_entropy": cross_entropy, "auxiliary": auxiliary}

    def notes(self, layout: StyleLayout) -> list[str]:
        """What a user should know about training on batches of this layout."""
        return []

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    @property
    def device(self) -> torch.device:
        return self.encoder.mean.device

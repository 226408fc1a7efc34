"""What defines a training run. The defaults here are the `paper` recipe; recipes.py has the others."""

from dataclasses import dataclass
from typing import Literal

from fas.errors import FasError
from fas.settings.crop import DecisionSettings, View
from fas.settings.fields import within
from fas.settings.model import Kernels, ModelSettings, Precision

Recipe = Literal["default", "fast", "paper"]


@dataclass(frozen=True)
class TrainSettings(ModelSettings):
    recipe: Recipe = "paper"
    """The defaults that every other setting overrides: the most accurate, a cheaper model, or the papers' own."""
    steps: int | None = within(0, 10**9, 4000)
    """Optimiser steps. With None, their number follows the data. With 0, only the readout is fitted."""
    least_people: int = within(0, 10**9, 0)
    """Where steps follow the data: with fewer people (or recordings) in a class, only the readout is fitted."""
    batch_size: int | None = within(2, 65_536, None)
    """Images a step in each process, rounded down to what balances. With None, the recipe chooses."""
    optimizer: str = "adam"
    """adam, adamw or sgd."""
    lr: float = within(0, 1e30, 1e-4)
    """The learning rate, at its highest."""
    weight_decay: float = within(0, 100, 0.0)
    """Of the optimiser."""
    schedule: str = "constant"
    """Of the learning rate: constant, or cosine, which also warms up for a tenth of the run."""
    average: float = within(0, 1, 0.0)
    """Keep a running mean of the weights over about this last share of the steps, and use that. 0 turns it off."""
    augment: str = "none"
    """Beyond flips and crops: none, or exposure, which makes each image brighter or darker."""
    flip: bool = True
    """Mirror half of the training images."""
    min_crop: float = within(0.1, 1, 0.85)
    """Random crops keep at least this share of each side. 1 turns them off."""
    close_ups: float = within(0, 1, 0.0)
    """The share of context crops that training cuts down to a close-up of the face."""
    view: View = "face"
    """What the model sees: the face's box, or the face with its surroundings."""
    decision: DecisionSettings = DecisionSettings()
    target: str | None = None
    """A domain to keep out of training, and to evaluate at the end."""
    selection: Literal["validation", "last"] = "validation"
    """Let validation choose the checkpoint and the threshold; or keep the last step, with a threshold of 0.5."""
    validation_share: float = within(0, 0.9, 0.2)
    """Of the source, held out by subject or video where the manifest has no validation split."""
    validate_every: int | None = within(1, 10**9, None)
    """Steps between validations. With None, a tenth of the run."""
    accumulate: int = within(1, 4096, 1)
    """Split each batch into this many passes, to save memory."""
    checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    kernels: Kernels = "auto"
    """The backend of the fused operations."""
    precision: Precision = "auto"
    """Type of the frozen backbone's products. int8 is for x86 CPUs."""
    device: str = "auto"
    """cpu, cuda, cuda:1 and so on. By default a GPU if there is one."""
    workers: int | None = within(0, 256, None)
    """Threads that load images. With None, 1 on a CPU, and up to 16 on a GPU."""
    tensorboard: bool = False
    """Also log to RUN/tensorboard."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps == 0 and not self.readout:
            raise FasError("steps must be between 1 and 1000000000 where there is no readout to fit, not 0")

    @property
    def description(self) -> str:
        """Of the model that comes out."""
        if self.steps == 0:
            return f"a readout on {self.backbone_name}"
        return f"{self.method}{' with a readout' if self.readout else ''} on {self.backbone_name}"


# A repeated `train` command may change these. They alter no sample, mask or equation.
RESUMABLE = ("steps", "kernels", "device", "workers", "checkpointing", "tensorboard", "weights")

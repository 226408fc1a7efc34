"""What defines a training run."""

from dataclasses import dataclass

from fas.settings.crop import DecisionSettings, View
from fas.settings.fields import within
from fas.settings.model import Kernels, ModelSettings, Precision


@dataclass(frozen=True)
class TrainSettings(ModelSettings):
    steps: int = within(1, 10**9, 4000)
    """Optimiser steps."""
    batch_size: int | None = within(2, 65_536, None)
    """Images a step in each process, rounded down to what balances. By default 48, or 32 for S-CPTL."""
    lr: float = within(0, 1e30, 1e-4)
    """Adam's learning rate."""
    target: str | None = None
    """A domain to keep out of training, and to evaluate at the end."""
    validation_share: float = within(0, 0.9, 0.2)
    """Of the source, held out by subject or video where the manifest has no validation split."""
    validate_every: int | None = within(1, 10**9, None)
    """Steps between validations. By default a tenth of the run."""
    flip: bool = True
    """Mirror half of the training images."""
    min_crop: float = within(0.1, 1, 0.85)
    """Random crops keep at least this share of each side. 1 turns them off."""
    view: View = "face"
    """What the model sees: the face's box, or the face with its surroundings."""
    decision: DecisionSettings = DecisionSettings()
    accumulate: int = within(1, 4096, 1)
    """Split each batch into this many passes, to save memory."""
    checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    kernels: Kernels = "auto"
    """The backend of the fused operations."""
    precision: Precision = "auto"
    """Type of the frozen backbone's products."""
    device: str = "auto"
    """cpu, cuda, cuda:1 and so on. By default a GPU if there is one."""
    workers: int | None = within(0, 256, None)
    """Threads that load images. By default 1 on a CPU and 8 on a GPU."""
    tensorboard: bool = False
    """Also log to RUN/tensorboard."""


# A repeated `train` command may change these. They alter no sample, mask or equation.
RESUMABLE = ("steps", "kernels", "device", "workers", "checkpointing", "tensorboard", "weights")

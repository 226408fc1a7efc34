"""Fills a random backbone from its seed, and recognises a backbone's weights again."""

import hashlib

import numpy as np
import torch
from torch import nn


def randomise(model: nn.Module, seed: int) -> None:
    """Fills the frozen weights from NumPy's frozen generator, so that any later version rebuilds the same."""
    generator = np.random.RandomState(seed)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad and (parameter.dim() > 1 or name.endswith("bias")):
            values = generator.randint(-(2**15), 2**15, parameter.shape, dtype=np.int16)
            parameter.copy_(torch.from_numpy(values) * 2.0**-20)


def fingerprint(model: nn.Module) -> str:
    """A hash of a thousand values of each frozen weight.

    Position embeddings are left out: they are resampled for other image sizes, and rounding there varies.
    """
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad and "pos_embed" not in name:
            values = parameter.detach().flatten()
            sample = values[:: len(values) // 1000 + 1].clone()  # memory that NumPy has seen cannot be watched
            digest.update(sample.numpy().tobytes())
    return digest.hexdigest()[:16]

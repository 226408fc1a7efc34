"""Looks inside a trained model, for the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fas.data.batches import as_floats, load_images
from fas.data.manifest import Sample
from fas.models.base import Model
from fas.nn import SAdapter


@dataclass(frozen=True)
class Probe:
    features: np.ndarray  # [n, D]: the class token
    attention: np.ndarray  # [n, 2, H, W]: of the last block, from the first token and from the central patch


@torch.no_grad()
def probe(model: Model, samples: Sequence[Sample]) -> Probe:
    """The model must run its plain modules, so that the hook fires."""
    encoder, features, maps = model.encoder, [], []
    block, prefix = encoder.vit.blocks[-1], encoder.vit.num_prefix_tokens
    height, width = block.grid.size

    def record(attn: Any, inputs: tuple[Tensor], _: Tensor) -> None:
        queries, keys, _ = attn.qkv(inputs[0]).unflatten(2, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
        queries = attn.q_norm(queries)[:, :, [0, prefix + height // 2 * width + width // 2]]
        weights = (queries @ attn.k_norm(keys).mT * attn.scale).float().softmax(3).mean(1)
        maps.append(weights[:, :, prefix:].unflatten(2, (height, width)).cpu())

    with block.attn.register_forward_hook(record):
        for start in range(0, len(samples), 16):
            images = load_images(samples[start : start + 16], encoder.image_size).to(model.device)
            features.append(encoder(as_floats(images)).features.cpu())
    return Probe(torch.cat(features).numpy(), torch.cat(maps).numpy())


def learned_bins(model: Model) -> tuple[np.ndarray, np.ndarray] | None:
    """Centres and widths, as [adapters, C * K]. None if the model has no histograms."""
    adapters = [module for module in model.modules() if isinstance(module, SAdapter) and module.kind == "s-adapter"]
    if not adapters:
        return None
    centers, widths = (
        torch.stack([getattr(a, name).detach().flatten() for a in adapters]) for name in ("centers", "widths")
    )
    return centers.cpu().numpy(), widths.cpu().numpy()

"""Looks inside a trained model, for the report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fas.data.samples import Sample
from fas.models.base import Model
from fas.models.encoder import Encoder, autocast
from fas.nn import SAdapter
from fas.runs.inputs import as_floats, load_images
from fas.runs.scoring import batch_size


@dataclass(frozen=True)
class Probe:
    features: np.ndarray  # [n, D]: the class token
    attention: np.ndarray  # [n, 2, H, W]: of the last block, from the first token and from the central patch


def _attention(encoder: Encoder, normed: Tensor) -> Tensor:
    block, prefix = encoder.vit.blocks[-1], encoder.vit.num_prefix_tokens
    attn, (height, width) = block.attn, block.grid.size
    with autocast(normed.device, encoder.dtype):
        queries, keys, _ = attn.qkv(normed).unflatten(2, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
        queries = attn.q_norm(queries)[:, :, [0, prefix + height // 2 * width + width // 2]]
        weights = (queries @ attn.k_norm(keys).mT * attn.scale).float().softmax(3).mean(1)
    return weights[:, :, prefix:].unflatten(2, (height, width))


@torch.no_grad()
def probe(model: Model, samples: Sequence[Sample]) -> Probe:
    encoder, features, maps, size = model.encoder, [], [], batch_size(model.device)
    for start in range(0, len(samples), size):
        found = encoder(as_floats(load_images(samples[start : start + size], encoder.image_size).to(model.device)))
        features.append(found.features.cpu())
        maps.append(_attention(encoder, found.taps[-1].normed).cpu())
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

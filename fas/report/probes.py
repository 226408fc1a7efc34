"""Looks inside a trained model, for the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fas.data.samples import Sample
from fas.models.base import Model
from fas.models.encoder import Encoder
from fas.nn import SAdapter
from fas.nn.block import AdaptedBlock
from fas.runs.inputs import as_floats, load_images
from fas.runs.scoring import batch_size


@dataclass(frozen=True)
class Probe:
    features: np.ndarray  # [n, D]: the class token
    attention: np.ndarray  # [n, 2, H, W]: of the last block, from the first token and from the central patch


class _Attending(TorchFunctionMode):
    """Catches some tokens' attention weights in any timm attention, after whatever norm or rotation it applies."""

    def __init__(self, tokens: list[int]) -> None:
        super().__init__()
        self.tokens = tokens
        self.latest = torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.scaled_dot_product_attention and args[0].shape[2] > max(self.tokens):
            queries, keys = args[0][:, :, self.tokens], args[1]
            self.latest = (queries @ keys.mT * keys.shape[3] ** -0.5).float().softmax(3)
        elif func is Tensor.softmax and result.dim() == 4 and result.shape[2] > max(self.tokens):
            self.latest = result[:, :, self.tokens].float()
        return result


def _encode(encoder: Encoder, images: Tensor) -> tuple[Tensor, Tensor]:
    """The features, and the last block's attention."""
    block: Any = [module for module in encoder.vit.modules() if isinstance(module, AdaptedBlock)][-1]
    height, width = block.grid.size
    centre = block.prefix_tokens + height // 2 * width + width // 2
    found: list[Tensor] = []
    attending = _Attending([0, centre])
    # With a hook on it, the module is called instead of our kernel.
    with attending, block.attn.register_forward_hook(lambda *_: found.append(attending.latest)):
        features = encoder(images).features
    return features, found[0].mean(1)[:, :, block.prefix_tokens :].unflatten(2, (height, width))


@torch.no_grad()
def probe(model: Model, samples: Sequence[Sample]) -> Probe:
    features, maps = [], []
    size = batch_size(model.device)
    for start in range(0, len(samples), size):
        images = load_images(samples[start : start + size], model.encoder.image_size)
        found, attention = _encode(model.encoder, as_floats(images.to(model.device)))
        features.append(found.cpu())
        maps.append(attention.cpu())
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

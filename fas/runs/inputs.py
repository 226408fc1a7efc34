"""From stored crops to a model's input."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.data.samples import Sample
from fas.media.stills import model_input, read_image


def load_images(samples: Sequence[Sample], size: tuple[int, int], pin: bool = False) -> Tensor:
    images = torch.empty((len(samples), *size, 3), dtype=torch.uint8, pin_memory=pin)
    for into, sample in zip(images.numpy(), samples, strict=True):
        into[:] = model_input(read_image(sample.path), size)
    return images


def as_floats(images: Tensor, views: Tensor | None = None) -> Tensor:
    """[B, H, W, 3] bytes to a model's input, on their own device, through each image's view if given."""
    floats = images.permute(0, 3, 1, 2).float().div_(255)
    if views is None:
        return floats
    grid = F.affine_grid(views, list(floats.shape), align_corners=False)
    return F.grid_sample(floats, grid, padding_mode="border", align_corners=False)

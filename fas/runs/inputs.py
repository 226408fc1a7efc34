"""From stored crops to a model's input."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.data.samples import Sample
from fas.media.stills import model_input, read_image
from fas.settings.crop import View


def load_images(samples: Sequence[Sample], size: tuple[int, int], view: View = "face", pin: bool = False) -> Tensor:
    """[B, H, W, 3] bytes: that view of each sample's largest face."""
    return load_crops([sample.crop_path(view) for sample in samples], size, pin)


def load_crops(paths: Sequence[str], size: tuple[int, int], pin: bool = False) -> Tensor:
    images = torch.empty((len(paths), *size, 3), dtype=torch.uint8, pin_memory=pin)
    for into, path in zip(images.numpy(), paths, strict=True):
        into[:] = model_input(read_image(path), size)
    return images


def as_floats(images: Tensor, views: Tensor | None = None) -> Tensor:
    """[B, H, W, 3] bytes to a model's input, on their own device, through each image's view if given."""
    floats = images.permute(0, 3, 1, 2).float().div_(255)
    if views is None:
        return floats
    grid = F.affine_grid(views, list(floats.shape), align_corners=False)
    return F.grid_sample(floats, grid, padding_mode="border", align_corners=False)

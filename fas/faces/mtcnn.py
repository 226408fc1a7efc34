"""The MTCNN cascade (Zhang et al., 2016), on the three networks and weights of facenet-pytorch.

That package's own cascade spends most of its time resampling in floating point and pooling with channels
first. Here Pillow resamples bytes, and the networks run channels-last.
"""

import functools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import nms

WINDOW, STRIDE = 12, 2  # of the first network
PYRAMID_STEP = 0.709  # halves the area
THRESHOLDS = (0.6, 0.7, 0.7)


@functools.cache
def networks() -> tuple[Any, ...]:
    from facenet_pytorch import ONet, PNet, RNet

    with torch.random.fork_rng([]), torch.inference_mode(False):  # building them draws start values
        return tuple(
            net().eval().requires_grad_(False).to(memory_format=torch.channels_last) for net in (PNet, RNet, ONet)
        )


def _pixels(images: list[Image.Image]) -> Tensor:
    stacked = np.stack([np.asarray(image) for image in images])
    return torch.from_numpy((stacked - np.float32(127.5)) / 128).permute(0, 3, 1, 2)


def _shifted(boxes: Tensor, shifts: Tensor) -> Tensor:
    return boxes + shifts * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)


def _propose(image: Image.Image, smallest: float) -> Tensor:
    """Slides the first network over a pyramid of the image."""
    found, scale = [torch.empty(0, 9)], WINDOW / smallest
    while min(image.size) * scale >= WINDOW:
        level = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BOX)
        shifts, chances = (output[0].numpy() for output in networks()[0](_pixels([level])))
        rows, columns = np.nonzero(chances[1] >= THRESHOLDS[0])
        corners = STRIDE * np.stack([columns, rows], 1)
        boxes = np.hstack([corners, corners + WINDOW]) * np.tile(np.divide(image.size, level.size), 2)
        each = torch.from_numpy(np.column_stack([boxes, chances[1, rows, columns], shifts[:, rows, columns].T])).float()
        found.append(each[nms(each[:, :4], each[:, 4], 0.5)])
        scale *= PYRAMID_STEP
    each = torch.cat(found)
    each = each[nms(each[:, :4], each[:, 4], 0.7)]
    return _shifted(each[:, :4], each[:, 5:])


def _refine(image: Image.Image, boxes: Tensor, stage: int) -> Tensor:
    """Shows the square around each box to the next network. Returns those that pass, the surest first."""
    centres, reach = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).amax(1, keepdim=True) / 2
    squares = torch.cat([centres - reach, centres + reach], 1)
    inside = squares.clamp(min=0).minimum(torch.tensor(image.size).repeat(2))
    usable = (inside[:, 2:] - inside[:, :2] >= 1).all(1)
    if not usable.any():
        return boxes[:0]
    size, squares = (24 * stage,) * 2, squares[usable]
    patches = [image.resize(size, Image.Resampling.BOX, tuple(box)) for box in inside[usable].tolist()]
    shifts, *_, chances = networks()[stage](_pixels(patches))
    passed = chances[:, 1] > THRESHOLDS[stage]
    squares, shifts, chances = squares[passed], shifts[passed], chances[passed, 1]
    kept = nms(squares, chances, 0.7) if stage == 1 else chances.argsort(descending=True, stable=True)
    return _shifted(squares[kept], shifts[kept])


@torch.inference_mode()
@torch.autocast("cpu", enabled=False)
def detect(image: Image.Image, smallest: float) -> list[np.ndarray]:
    """Boxes as left, top, right and bottom, of faces from `smallest` pixels up. They may reach past the image."""
    faces: list[np.ndarray] = []
    for box in _refine(image, _refine(image, _propose(image, smallest), 1), 2).numpy():
        if all(_overlap(box, other) <= 0.7 for other in faces):
            faces.append(box)
    return faces


def _overlap(first: np.ndarray, second: np.ndarray) -> float:
    """As a share of the smaller box, so that a box inside another counts as the same face."""
    shared = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0).prod()
    return float(shared / max(1, min((box[2:] - box[:2]).prod() for box in (first, second))))

"""Face boxes, and those that data sets come with."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from fas.media.stills import Still

Box = tuple[int, int, int, int]  # left, top, right, bottom

# Why a picture has no box
NO_FACE = "no face was found"
TOO_SMALL = "the face is too small to judge. Move closer"


def rescaled(boxes: np.ndarray, size: tuple[int, int], new_size: tuple[int, int]) -> np.ndarray:
    """Boxes of a picture, as they lie in the same picture at another size."""
    return np.rint(boxes * np.tile(np.divide(new_size, size), 2)).astype(np.int64)


def fine_enough(still: Still, coarse: Image.Image, region: np.ndarray, pixels: int) -> Image.Image:
    """The still at the smallest scale, from `coarse` up, at which that region of it is `pixels` long."""
    length = int((region[2:] - region[:2]).max())
    return coarse if length >= pixels else still.picture(math.ceil(min(coarse.size) * pixels / length))


def given_box(image: Image.Image, source: str) -> Box | None:
    """The box that a sample's `box` column stands for. None if there is none, or it is unusable."""
    if source == "whole":
        return 0, 0, *image.size
    if source == "trim":  # CASIA-SURF's black borders
        return image.getbbox()
    try:
        left, top, third, fourth = map(float, Path(source).read_text("utf-8-sig").replace(",", " ").split()[:4])
        if not source.lower().endswith("_bb.txt"):
            return _within(image, left, top, third, fourth)
        across, down = image.width / 224, image.height / 224  # CelebA-Spoof gives a width and a height, out of 224
        return _within(image, left * across, top * down, (left + third) * across, (top + fourth) * down)
    except (OSError, ValueError, OverflowError):
        return None


def _within(image: Image.Image, left: float, top: float, right: float, bottom: float) -> Box | None:
    """The part of a box that lies in the image, if any does."""
    box = (max(round(left), 0), max(round(top), 0), min(round(right), image.width), min(round(bottom), image.height))
    return box if box[0] < box[2] and box[1] < box[3] else None

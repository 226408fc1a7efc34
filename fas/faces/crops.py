"""Finds faces and cuts them out. Preparation and prediction share this, so both see the same pixels."""

from pathlib import Path

from PIL import Image

from fas.settings.crop import CropSettings

Box = tuple[int, int, int, int]  # left, top, right, bottom

SMALLEST_FACE = 24  # pixels: what MTCNN's second network sees


def load_detector(settings: CropSettings) -> None:
    """Once, before threads or forked workers would each do it."""
    find_faces(Image.new("RGB", (32, 32)), settings)


def find_faces(image: Image.Image, settings: CropSettings) -> list[Box]:
    """Boxes inside the image, the largest first."""
    if settings.detector == "none":
        return [(0, 0, *image.size)]
    from fas.faces.mtcnn import detect

    smallest = max(SMALLEST_FACE, settings.min_face * min(image.size))
    shrink = int(smallest // SMALLEST_FACE)  # by a whole number, which is quick
    found = detect(image.reduce(shrink), smallest / shrink)
    boxes = [box for corners in found if (box := clamped(image, *(corners * shrink).tolist()))]
    return sorted(boxes, key=lambda box: (box[0] - box[2]) * (box[3] - box[1]))


def clamped(image: Image.Image, left: float, top: float, right: float, bottom: float) -> Box | None:
    """The part of a box that lies in the image, if any does."""
    box = (max(round(left), 0), max(round(top), 0), min(round(right), image.width), min(round(bottom), image.height))
    return box if box[0] < box[2] and box[1] < box[3] else None


def given_box(image: Image.Image, source: str) -> Box | None:
    """The box that a sample's `box` column stands for. None if there is none, or it is unusable."""
    if source == "whole":
        return 0, 0, *image.size
    if source == "trim":  # CASIA-SURF's black borders
        return image.getbbox()
    try:
        a, b, c, d = map(float, Path(source).read_text().replace(",", " ").split()[:4])
        if source.endswith("_BB.txt"):  # CelebA-Spoof: x, y, width and height, on a scale of 224
            across, down = image.width / 224, image.height / 224
            return clamped(image, a * across, b * down, (a + c) * across, (b + d) * down)
        return clamped(image, a, b, c, d)
    except (OSError, ValueError, OverflowError):
        return None


def cut(image: Image.Image, box: Box, settings: CropSettings) -> Image.Image:
    left, top, right, bottom = box
    across, down = settings.margin * (right - left), settings.margin * (bottom - top)
    region = clamped(image, left - across, top - down, right + across, bottom + down)
    return image.crop(region).resize((settings.size, settings.size), Image.Resampling.BILINEAR)

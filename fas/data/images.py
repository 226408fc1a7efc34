"""Any still image as the upright 8-bit RGB picture that a viewer shows."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fas.errors import FasError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif", ".avif")
VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".3gp", ".hdf5")


def is_video(path: str | Path) -> bool:
    return str(path).lower().endswith(VIDEO_SUFFIXES)


def is_media(path: str | Path) -> bool:
    return str(path).lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)


def as_rgb(image: Image.Image) -> Image.Image:
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise FasError("a floating-point image has no defined range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGBA" if image.mode == "P" else "RGB").convert("RGB")


def read_image(path: str | Path) -> Image.Image:
    """Pillow refuses more than 178 million pixels, from the header alone."""
    try:
        with Image.open(path) as image:
            image.load()
            return as_rgb(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = "it is not an image in a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise FasError(f"cannot read {path}: {getattr(error, 'strerror', None) or reason}") from error


def model_input(crop: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """[H, W, 3] bytes. Training, evaluation and prediction all resize here."""
    return np.asarray(crop.resize(size[::-1], Image.Resampling.BILINEAR))

"""A toy data set: two free photographs, filmed by four simulated cameras, live and recaptured."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from fas.data.samples import Sample, as_columns
from fas.labels import ATTACK, BONAFIDE
from fas.tables import write_table

SIDE = 224
CLIPS = ("", "", "", "", "print", "replay", "print", "replay")  # attack types, for each photograph and camera
FRAMES = 4


@dataclass(frozen=True)
class Camera:
    tint: tuple[float, float, float]
    gamma: float
    blur: float
    noise: float


CAMERAS = {
    "office": Camera((1.0, 1.0, 0.95), 1.0, 0.3, 0.008),
    "lamp": Camera((1.05, 0.92, 0.75), 1.15, 0.5, 0.015),
    "window": Camera((0.88, 0.97, 1.08), 0.85, 0.2, 0.005),
    "webcam": Camera((0.95, 1.02, 0.92), 1.05, 0.6, 0.02),
}


def _faces() -> list[tuple[Image.Image, tuple[int, int], int]]:
    """Each photograph with its face's centre and size: `astronaut` is public domain, and `camera` CC0."""
    from skimage import data

    return [
        (Image.fromarray(data.astronaut()), (224, 118), 124),
        (Image.fromarray(data.camera()).convert("RGB"), (228, 148), 112),
    ]


def _blurred(pixels: np.ndarray, radius: float) -> np.ndarray:
    image = Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))
    return np.asarray(image.filter(ImageFilter.GaussianBlur(radius))) / 255


def _wave(period: float, angle: float) -> np.ndarray:
    y, x = np.mgrid[:SIDE, :SIDE]
    return np.cos(2 * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / period)[..., None]


def _printed(pixels: np.ndarray, clip: np.random.Generator) -> np.ndarray:
    """A narrow gamut, and a halftone screen at its own angle for each ink."""
    period, angle = clip.uniform(4, 7), clip.uniform(0, np.pi)
    muted = 0.12 + 0.76 * (0.7 * _blurred(pixels, 1.0) + 0.3 * pixels.mean(2, keepdims=True))
    dots = np.concatenate([_wave(period, a) * _wave(period, a + np.pi / 2) for a in angle + np.radians([15, 75, 0])], 2)
    return 0.75 * muted + 0.25 * (muted > 0.5 + 0.5 * dots)


def _replayed(pixels: np.ndarray, clip: np.random.Generator) -> np.ndarray:
    """Moire between the screen's grid and the sensor's, lifted blacks, and glare on the glass."""
    period, angle = clip.uniform(3, 6), clip.uniform(0, np.pi)
    moire = _wave(period, angle) * _wave(period * 1.08, angle + 0.06)
    distance = np.square(np.mgrid[:SIDE, :SIDE] - clip.uniform(0, SIDE, (2, 1, 1))).sum(0)[..., None]
    return (0.06 + 0.92 * _blurred(pixels, 0.8)) * (1 + 0.16 * moire) + 0.3 * np.exp(-distance / 4000)


def write_simulated_data(folder: Path) -> Path:
    """Writes face crops and their manifest, whose path it returns. The same files every time."""
    folder, samples = folder.resolve(), []
    for c, (domain, camera) in enumerate(CAMERAS.items()):
        for p, (photograph, (x, y), size) in enumerate(_faces()):
            for n, kind in enumerate(CLIPS):
                motion = np.random.default_rng([c, p, n])
                exposure, pose = motion.uniform(0.8, 1.15), motion.uniform(-1, 1, 4)
                for frame in range(FRAMES):
                    turn, dx, dy, zoom = pose + motion.uniform(-0.4, 0.4, 4)
                    reach, left, top = size / 2 * (1 + 0.1 * zoom), x + 5 * dx, y + 5 * dy
                    view = photograph.rotate(7 * turn, Image.Resampling.BICUBIC, center=(x, y))
                    view = view.resize((SIDE, SIDE), box=(left - reach, top - reach, left + reach, top + reach))
                    pixels = np.asarray(view) / 255
                    if kind:
                        pixels = (_printed if kind == "print" else _replayed)(
                            pixels, np.random.default_rng([c, p, n, 1])
                        )
                    pixels = _blurred((pixels * exposure * camera.tint).clip(0, 1) ** camera.gamma, camera.blur)
                    pixels = (pixels + motion.normal(0, camera.noise, pixels.shape)).clip(0, 1)
                    (path := folder / domain / f"{p}-{n}-{frame}.png").parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray((pixels * 255).round().astype(np.uint8)).save(path, compress_level=1)
                    samples.append(
                        Sample(str(path), ATTACK if kind else BONAFIDE, domain, f"{p}-{n}", attack_type=kind)
                    )
    write_table(manifest := folder / "simulated.csv", as_columns(samples, folder))
    return manifest

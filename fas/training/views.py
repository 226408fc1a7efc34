"""Random flips, crops and close-ups, as affine maps in which a crop spans -1 to 1, as `affine_grid` takes them."""

from collections.abc import Sequence

import numpy as np

from fas.data.samples import Sample
from fas.settings.training import TrainSettings

CLOSE_UP_ROOM = (1.3, 1.7)  # face boxes across, before the random crop


def random_views(samples: Sequence[Sample], settings: TrainSettings, generator: np.random.Generator) -> np.ndarray:
    """[len(samples), 2, 3]."""
    count = len(samples)
    scales = generator.uniform(settings.min_crop, 1, (count, 2))
    shifts = generator.uniform(-1, 1, (count, 2)) * (1 - scales)
    mirrors = generator.choice([-1, 1], count) if settings.flip else 1
    if settings.view == "context":
        rooms = generator.uniform(*CLOSE_UP_ROOM, count)
        for i in np.flatnonzero(generator.random(count) < settings.close_ups).tolist():
            centre, reach = close_up(samples[i], rooms[i])
            shifts[i] = centre + shifts[i] * reach
            scales[i] *= reach
    views = np.zeros((count, 2, 3), np.float32)
    views[:, 0, 0] = scales[:, 0] * mirrors
    views[:, 1, 1] = scales[:, 1]
    views[:, :, 2] = shifts
    return views


def close_up(sample: Sample, room: float) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half the size of a square of `room` face boxes, cut to the sample's context crop."""
    face = sample.faces[0]
    left, top, right, bottom = face.box_in_context
    # A context crop that met the frame's edge was stretched. Its area, known from its room, gives that away.
    down = bottom - top
    across = max(right - left, 1 / (face.room**2 * down))
    centre = np.array([left + right, top + bottom]) - 1
    reach = room * np.array([across, down])
    low, high = (centre - reach).clip(-1, 1), (centre + reach).clip(-1, 1)
    return (low + high) / 2, (high - low) / 2

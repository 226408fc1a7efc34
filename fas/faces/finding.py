"""From a picture to its faces and their crops. Preparation and prediction share this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fas.faces.boxes import NO_FACE, TOO_SMALL, Box, fine_enough, rescaled
from fas.faces.detectors import DETECTORS
from fas.faces.sessions import face_graphs
from fas.media.stills import Still
from fas.settings.crop import VIEWS, CropSettings, View


@dataclass(frozen=True)
class FoundFace:
    box: Box  # in the upright picture
    room: float  # how much of its surroundings is in view, in face boxes. Infinite where crops have no context
    box_in_context: tuple[float, float, float, float]  # left, top, right and bottom, as shares of the context crop
    crops: dict[View, Image.Image]


@dataclass(frozen=True)
class Sighting:
    """A picture's usable faces, the largest first, or the reason why it has none."""

    faces: tuple[FoundFace, ...] = ()
    reason: str | None = None


def load_detector(settings: CropSettings) -> None:
    """Once, before threads or forked workers would each do it."""
    face_graphs(settings)


def find_faces(picture: Image.Image, settings: CropSettings) -> list[Box]:
    """Every box that the detector gives, the largest first."""
    return [tuple(box) for box in face_graphs(settings).boxes(np.asarray(picture)).tolist()]


def look_at(
    picture: Image.Image, settings: CropSettings, views: Sequence[View] = VIEWS, box: Box | None = None
) -> Sighting:
    """`box` is a data set's own, and takes the detector's place."""
    return look_at_still(Still("the picture", picture), settings, views, box)


def look_at_still(
    still: Still, settings: CropSettings, views: Sequence[View] = VIEWS, box: Box | None = None
) -> Sighting:
    """As `look_at`. A large photograph is searched at a smaller scale, and decoded no finer than its crops need."""
    graphs, detector = face_graphs(settings), DETECTORS[settings.detector]
    searched = still.picture(None if box else detector.least_side)
    pixels = {searched.size: np.asarray(searched)}
    boxes = np.array([box]) if box else graphs.boxes(pixels[searched.size])
    if not len(boxes):
        return Sighting(reason=NO_FACE)
    full_boxes = rescaled(boxes, searched.size, still.size)
    if not box and full_boxes[0, 2] - full_boxes[0, 0] < detector.least_width:
        return Sighting(reason=TOO_SMALL)

    def crop(region: np.ndarray, view: View) -> Image.Image:
        picture = fine_enough(still, searched, region, settings.size)
        if picture.size not in pixels:
            pixels[picture.size] = np.asarray(picture)
        region = rescaled(region, searched.size, picture.size)
        return Image.fromarray(graphs.crop(pixels[picture.size], region, view))

    rooms, regions = graphs.measure(pixels[searched.size], boxes)
    faces = []
    for index, full_box in enumerate(full_boxes.tolist()):
        inside = _shares(boxes[index], regions["context"][index]) if settings.has_context else (0, 0, 1, 1)
        crops = {view: crop(regions[view][index], view) for view in views}
        faces.append(FoundFace(tuple(full_box), float(rooms[index]), inside, crops))
    return Sighting(tuple(faces))


def _shares(box: np.ndarray, region: np.ndarray) -> tuple[float, float, float, float]:
    return tuple(((box - np.tile(region[:2], 2)) / np.tile(region[2:] - region[:2], 2)).tolist())

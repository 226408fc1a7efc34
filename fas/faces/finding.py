"""From a picture, a still or a clip to its faces and their crops. Preparation and prediction share this."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from PIL import Image

from fas.faces.crops import Box, clamped, cut, find_faces, load_detector
from fas.media.clips import Clip
from fas.media.stills import Still
from fas.settings.crop import VIEWS, CropSettings, View

__all__ = ["FoundFace", "Sighting", "load_detector", "look_at", "look_at_still", "sample_clip"]

LEAST_WIDTH = 40  # pixels. A narrower face shows too little to tell skin from a screen
NO_FACE = "no face was found"
TOO_SMALL = f"the face is under {LEAST_WIDTH} pixels wide. Move closer"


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


def look_at(
    picture: Image.Image, settings: CropSettings, views: Sequence[View] = VIEWS, box: Box | None = None
) -> Sighting:
    """`box` is a data set's own, and takes the detector's place."""
    boxes = [box] if box else find_faces(picture, settings)
    if not boxes:
        return Sighting(reason=NO_FACE)
    if not box and settings.detector != "none" and boxes[0][2] - boxes[0][0] < LEAST_WIDTH:
        return Sighting(reason=TOO_SMALL)
    return Sighting(tuple(_face(picture, each, settings, views) for each in boxes))


def look_at_still(
    still: Still, settings: CropSettings, views: Sequence[View] = VIEWS, box: Box | None = None
) -> Sighting:
    """As `look_at`, but a large photograph is decoded no finer than its crops need."""
    return look_at(still.picture(), settings, views, box)


def _face(picture: Image.Image, box: Box, settings: CropSettings, views: Sequence[View]) -> FoundFace:
    if not settings.has_context:
        return FoundFace(box, math.inf, (0, 0, 1, 1), dict.fromkeys(views, cut(picture, box, settings)))
    left, top, right, bottom = box
    side = max(right - left, bottom - top)
    x, y, reach = (left + right) / 2, (top + bottom) / 2, settings.context * side / 2
    region = clamped(picture, x - reach, y - reach, x + reach, y + reach) or box
    width, height = region[2] - region[0], region[3] - region[1]
    inside = (left - region[0]) / width, (top - region[1]) / height
    inside += (right - region[0]) / width, (bottom - region[1]) / height
    crops: dict[View, Image.Image] = {}
    if "face" in views:
        crops["face"] = cut(picture, box, settings)
    if "context" in views:
        crops["context"] = picture.crop(region).resize((settings.size,) * 2, Image.Resampling.BILINEAR)
    return FoundFace(box, math.sqrt(width * height) / side, inside, crops)


class HasFaces(Protocol):
    @property
    def faces(self) -> Sequence[object]: ...


Seen = TypeVar("Seen", bound=HasFaces)


def sample_clip(clip: Clip, count: int, look: Callable[[Image.Image], Seen]) -> list[tuple[int, Seen]]:
    """A frame's number, and what `look` saw in it, for each of `count` equal parts of a clip.

    Where the middle of a part shows no face, other frames of that part are tried. A frame that stays on the
    screen for several parts comes once for each.
    """
    parts = {frame.part: (frame.number, look(frame.picture)) for frame in clip.spaced(count)}
    faceless = {part for part, (_, seen) in parts.items() if not seen.faces}
    for frame in clip.second_look(count, sorted(faceless)):
        if frame.part in faceless and (seen := look(frame.picture)).faces:
            parts[frame.part] = frame.number, seen
            faceless.remove(frame.part)
    return [parts[part] for part in sorted(parts)]

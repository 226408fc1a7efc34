"""The face detectors. Each is a graph, so that preparation, prediction and an exported file find the same boxes."""

from collections.abc import Callable
from dataclasses import dataclass

from fas.faces import cascade, mtcnn, mtcnn_v2
from fas.faces.graph import FLOAT, INT64, Value, any_of, descending, op, passing, vector
from fas.settings.crop import CropSettings


@dataclass(frozen=True)
class FaceDetector:
    detect: Callable[[Value, float], Value]
    """From [H, W, 3] bytes and `min_face` to [N, 4] floats: left, top, right, bottom. They may reach outside.
    N is never 0: a box with no area stands for no face."""
    least_side: int | None = 720
    """A large JPEG is decoded at a smaller scale whose shorter side is at least this. With None, whole."""
    least_width: int = 40
    """In pixels. A narrower face shows too little to tell skin from a screen."""


def _whole_picture(picture: Value, min_face: float) -> Value:
    return vector(0, 0, op.Shape(picture)[[1, 0]])[None].to(FLOAT)


DETECTORS = {
    "mtcnn-v2": FaceDetector(mtcnn_v2.detect),
    "mtcnn": FaceDetector(mtcnn.detect, least_side=None),
    "none": FaceDetector(_whole_picture, least_side=None, least_width=1),
}


def face_boxes(picture: Value, settings: CropSettings) -> Value:
    """[N, 4] whole numbers within the picture, the largest face first. With no face, one row of zeros."""
    found = DETECTORS[settings.detector].detect(picture, settings.min_face)
    boxes = clamped(op.Round(found).to(INT64), picture)
    is_face = op.ReduceMin(cascade.sides(boxes), [1], keepdims=0) > 0
    boxes = boxes[passing(is_face)] * any_of(is_face).to(INT64)
    return boxes[descending(cascade.areas(boxes))]


def clamped(boxes: Value, picture: Value) -> Value:
    return op.Min(op.Max(boxes, 0), op.Shape(picture)[[1, 0, 1, 0]])

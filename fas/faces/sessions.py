"""Runs the graphs of detection and cropping in onnxruntime."""

import functools
from collections.abc import Sequence

import numpy as np

from fas.faces import crops
from fas.faces.detectors import face_boxes
from fas.faces.graph import FLOAT, INT64, UINT8, Port, build, placeholder
from fas.faces.runtime import Session, open_session
from fas.settings.crop import VIEWS, CropSettings, View


def _session(inputs: Sequence[Port], outputs: Sequence[Port]) -> Session:
    return open_session(build(inputs, outputs).SerializeToString())


class FaceGraphs:
    """Pictures are [H, W, 3] bytes, and boxes and regions [N, 4] whole numbers."""

    def __init__(self, settings: CropSettings) -> None:
        picture = Port("picture", placeholder(), UINT8, ["height", "width", 3])
        boxes = Port("boxes", placeholder(), INT64, ["faces", 4])
        region = Port("region", placeholder(), INT64, [4])

        found = face_boxes(picture.value, settings)
        self._finder = _session([picture], [Port("boxes", found, INT64, ["faces", 4])])

        measures = [Port("room", crops.rooms(picture.value, boxes.value, settings), FLOAT, ["faces"])]
        for view in VIEWS:
            measures.append(Port(view, crops.regions(picture.value, boxes.value, settings, view), INT64, ["faces", 4]))
        self._measurer = _session([picture, boxes], measures)

        self._cutters = {}
        for view in VIEWS:
            crop = crops.crop(picture.value, region.value, settings, view).to(UINT8)
            self._cutters[view] = _session([picture, region], [Port("crop", crop, UINT8, ["side", "side", 3])])

    def boxes(self, picture: np.ndarray) -> np.ndarray:
        boxes = self._finder.run(None, {"picture": picture})[0]
        return boxes if boxes.any() else boxes[:0]

    def measure(self, picture: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Each face's room, and for each view the faces' regions."""
        rooms, *regions = self._measurer.run(None, {"picture": picture, "boxes": boxes})
        return rooms, dict(zip(VIEWS, regions, strict=True))

    def crop(self, picture: np.ndarray, region: np.ndarray, view: View) -> np.ndarray:
        return self._cutters[view].run(None, {"picture": picture, "region": region})[0]


@functools.lru_cache(maxsize=8)
def face_graphs(settings: CropSettings) -> FaceGraphs:
    return FaceGraphs(settings)

"""Scores with an exported file in onnxruntime. Nothing here imports torch."""

import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fas.errors import FasError
from fas.faces.boxes import TOO_SMALL, fine_enough, rescaled
from fas.faces.runtime import Session, open_session
from fas.media.stills import Still
from fas.runs.scorer import Scorer, Seen, SeenFace
from fas.settings.crop import CropSettings, DecisionSettings
from fas.settings.fields import from_dict

FORMAT = 2  # of an exported file's outputs and metadata
_OUTPUTS = ["face_boxes", "face_regions", "face_rooms", "face_margins", "reason"]


def _opened(path: Path, threads: int, brief: bool) -> Session:
    try:
        return open_session(path, threads, brief)
    except Exception as error:  # onnxruntime's errors have no common class
        reason = str(error).rpartition("failed:")[2].strip()[:200]
        raise FasError(f"{path} is neither a run nor a whole ONNX file ({reason}). Copy or export it again") from None


class FileScorer(Scorer):
    def __init__(self, path: Path, threads: int, brief: bool = False) -> None:
        # Much of the graph runs on one thread, so a second picture fills the gaps that the first one leaves.
        self.searchers = 2 if threads > 1 else 0
        self.batch = 8 if self.searchers else 1
        self._path, self._threads, self._brief = path.absolute(), threads, brief
        self._session, self._home = _opened(path, threads, brief), os.getpid()
        self._reopening = threading.Lock()
        self._facts = facts = self._session.get_modelmeta().custom_metadata_map
        if "reasons" not in facts:
            kind = "holds a model for crops alone" if "crop" in facts else "was not written by fas"
            raise FasError(f"{path} {kind}. `fas export RUN FILE` writes one that takes whole frames")
        if int(facts["format"]) > FORMAT:
            raise FasError(f"{path} has format {facts['format']}, and this fas reads up to {FORMAT}. Upgrade fas")
        self.crop = from_dict(CropSettings, json.loads(facts["crop"]))
        self.rules = from_dict(DecisionSettings, json.loads(facts["rules"]))
        self.threshold = float(facts["threshold"])
        self._reasons = json.loads(facts["reasons"])
        self._least_side = json.loads(facts["least_side"])

    def look(self, still: Still) -> Seen:
        picture = still.picture(self._least_side)
        boxes, regions, rooms, margins, reason = self._run(np.asarray(picture))
        # A large photograph came at a smaller scale, which may be too coarse for its faces.
        needed = [fine_enough(still, picture, region, self.crop.size) for region in regions]
        if self._reasons[reason] == TOO_SMALL:
            needed.append(still.picture())
        finest = max(needed, key=lambda each: each.width, default=picture)
        if finest is not picture:
            picture = finest
            boxes, regions, rooms, margins, reason = self._run(np.asarray(picture))
        if not np.isfinite(margins).all():
            raise FasError(f"the model in {self._path} gives an output that is not finite")
        boxes = rescaled(boxes, picture.size, still.size)
        faces = tuple(map(SeenFace, map(tuple, boxes.tolist()), rooms.tolist(), margins.tolist()))
        return Seen(faces, None if faces else self._reasons[reason])

    def margins(self, faces: Sequence[SeenFace]) -> list[float]:
        return [face.material for face in faces]

    def _run(self, pixels: np.ndarray) -> list[np.ndarray]:
        if self._threads > 1 and self._home != os.getpid():  # the session's threads stayed with the parent
            with self._reopening:
                self._reopen()
        return self._session.run(_OUTPUTS, {"image": pixels})

    def _reopen(self) -> None:
        if self._home == os.getpid():  # another thread just did
            return
        session = _opened(self._path, self._threads, self._brief)
        if session.get_modelmeta().custom_metadata_map != self._facts:
            raise FasError(f"{self._path} was replaced after it was loaded. Load it again")
        self._session, self._home = session, os.getpid()

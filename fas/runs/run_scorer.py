"""Scores with a run's model in torch."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from fas.faces.finding import load_detector, look_at_still
from fas.media.stills import Still, model_input
from fas.progress import log
from fas.runs.checkpoint import Checkpoint
from fas.runs.inference import Inference
from fas.runs.processes import choose_device
from fas.runs.scorer import Scorer, Seen, SeenFace
from fas.runs.scoring import batch_size, margins
from fas.threads import cpu_count


class RunScorer(Scorer):
    def __init__(self, checkpoint: Checkpoint, kernels: str, precision: str, device: str, weights: str | None) -> None:
        if torch.get_num_threads() > cpu_count():  # torch knows nothing of a container's quota
            torch.set_num_threads(cpu_count())
        if checkpoint.lost_calibration:
            log.warning(f"The threshold is no longer the one calibrated for {checkpoint.lost_calibration}")
        self.checkpoint = checkpoint
        self.crop = checkpoint.crop
        self.rules = checkpoint.settings.decision
        self.threshold = checkpoint.threshold
        self.model = checkpoint.build(kernels, precision, choose_device(device), weights)
        self.inference = Inference(self.model)
        self.batch = batch_size(self.model.device)
        self.searchers = min(torch.get_num_threads(), self.batch)
        load_detector(self.crop)

        self._home = os.getpid()
        self._turn = threading.Lock()  # one pass already uses every core
        self._workers: dict[int, ThreadPoolExecutor] = {}  # by process

    def look(self, still: Still) -> Seen:
        view, size = self.checkpoint.settings.view, self.model.encoder.image_size
        sighting = look_at_still(still, self.crop, [view])
        faces = (SeenFace(face.box, face.room, model_input(face.crops[view], size)) for face in sighting.faces)
        return Seen(tuple(faces), sighting.reason)

    def margins(self, faces: Sequence[SeenFace]) -> list[float]:
        if os.getpid() == self._home:
            with self._turn:
                return self._margins(faces)
        # After a fork, the thread that forked would wait forever for OpenMP's workers, which stayed with the parent.
        # A new thread gets new ones.
        worker = self._workers.setdefault(os.getpid(), ThreadPoolExecutor(1))
        return worker.submit(self._margins, faces).result()

    def _margins(self, faces: Sequence[SeenFace]) -> list[float]:
        found = []
        for start in range(0, len(faces), self.batch):
            images = np.stack([face.material for face in faces[start : start + self.batch]])
            found += margins(self.inference, torch.from_numpy(images)).tolist()
        return found

"""A task's source, divided into training and validation, and what follows from that."""

import dataclasses
import hashlib
from typing import Any

from fas.data.dataset import Dataset
from fas.data.splits import split_source
from fas.errors import FasError
from fas.labels import NAMES
from fas.settings.training import TrainSettings
from fas.training.task import Task, data_fingerprint


class Division:
    def __init__(self, task: Task, settings: TrainSettings, format_1: bool) -> None:
        self.task = task
        self.format_1 = format_1
        training, validation = split_source(task.source.samples, settings.validation_share, settings.seed, format_1)
        self.training = [*training, *task.shots]
        self.validation = Dataset(validation, task.source.crop)
        for label, name in enumerate(NAMES):
            if not any(sample.label == label for sample in self.training):
                raise FasError(f"there is no {name} sample to train on")
        self.target_is_unseen = task.check_overlap(self.training, validation, format_1)
        self.validation_chooses = bool(validation) and settings.selection == "validation"
        self.seen = task.remember(self.training, validation if self.validation_chooses else [])

    def identity(self) -> dict[str, Any]:
        """What a repeated command must not change of it."""
        task = self.task
        watched = start = None
        if task.watch and task.target:
            watched = data_fingerprint(task.target.samples, format_1=self.format_1)
        if task.start:
            content = b"".join(tensor.numpy().tobytes() for tensor in task.start.weights.values())
            start = hashlib.sha256(content).hexdigest()[:16]
        return {
            "crop": dataclasses.asdict(task.source.crop),
            "data set": data_fingerprint(self.training, self.validation.samples, format_1=self.format_1),
            "watched target": watched,
            "starting point": start,
        }

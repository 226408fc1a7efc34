"""The settings that depend on the data."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fas.data.samples import Sample
from fas.data.splits import cells
from fas.labels import ATTACK, BONAFIDE
from fas.progress import log
from fas.settings.crop import CropSettings, DecisionSettings
from fas.settings.training import TrainSettings

# Frames of a clip are much alike, so a small set is learned before each has been seen once.
IMAGES_PER_FRAME = 0.25
STEPS = (60, 4000)
BATCH_SIZES = (8, 32)
FRAMES_PER_BATCH_IMAGE = 400


def planned(settings: TrainSettings, training: Sequence[Sample], crop: CropSettings) -> TrainSettings:
    """With a view that the crops can give, and a length where none is set."""
    if settings.view == "context" and not crop.has_context:
        log.warning(
            "These crops show the face alone, so the model cannot learn from its surroundings. "
            "It does better on new cameras if you prepare whole frames, into a new folder"
        )
        rules = DecisionSettings(faces=settings.decision.faces, clip=settings.decision.clip)
        settings = replace(settings, view="face", close_ups=0.0, decision=rules)
    if settings.batch_size is None and settings.recipe != "paper":
        least = len(cells(training)) * settings.accumulate
        wanted = _clamped(len(training) // FRAMES_PER_BATCH_IMAGE, *BATCH_SIZES)
        settings = replace(settings, batch_size=math.ceil(wanted / least) * least)
    if settings.steps is None and settings.readout and (people := _people(training)) < settings.least_people:
        log.info(
            f"A class has only {people} people or recordings. That is too few for adapters to gain from, "
            "so only the readout is fitted. Give --steps to train adapters all the same"
        )
        settings = replace(settings, steps=0)
    if settings.steps is None:
        steps = len(training) * IMAGES_PER_FRAME / (settings.batch_size or BATCH_SIZES[1])
        settings = replace(settings, steps=_clamped(round(steps), *STEPS))
    return settings


def _people(samples: Sequence[Sample]) -> int:
    """Of the class that has fewer."""
    return min(len({sample.person for sample in samples if sample.label == label}) for label in (BONAFIDE, ATTACK))


def _clamped(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))

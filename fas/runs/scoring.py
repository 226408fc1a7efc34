"""Runs a model over face crops."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fas.data.dataset import Dataset
from fas.data.samples import Sample, as_columns
from fas.errors import FasError
from fas.evaluation.scores import Scores
from fas.models.base import Model
from fas.progress import progress_bar
from fas.runs.decision import decide_clip, decide_frame
from fas.runs.inference import Inference
from fas.runs.inputs import load_crops
from fas.runs.processes import Ranks
from fas.settings.crop import DecisionSettings, View
from fas.settings.source import Level
from fas.threads import cpu_count, prefetched

MOST_WORKERS = 16


def default_workers(device: torch.device) -> int:
    """Threads that decode images. A GPU leaves them this process's share of the processors, but for one."""
    if device.type == "cpu":
        return 1
    share = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(2, min(share - 1, MOST_WORKERS))


def batch_size(device: torch.device) -> int:
    """Larger batches gain little more on a CPU."""
    return 16 if device.type == "cpu" else 128


def margins(model: Model | Inference, images: Tensor) -> np.ndarray:
    """[B, H, W, 3] bytes to the attack logit less the bona fide one."""
    inference = model if isinstance(model, Inference) else Inference(model)
    logits = inference(images).double()
    found = (logits[:, 1] - logits[:, 0]).numpy()
    if not np.isfinite(found).all():  # a NaN score would compare as below any threshold
        raise FasError("the model's output is not finite. If it runs in fp16, try --precision bf16 or fp32")
    return found


def sample_margins(
    model: Model, samples: Sequence[Sample], view: View = "face", ranks: Ranks | None = None
) -> np.ndarray:
    """Of each sample's largest face."""
    return _crop_margins(model, [sample.crop_path(view) for sample in samples], ranks)


def score(
    model: Model,
    data: Dataset,
    view: View = "face",
    decision: DecisionSettings = DecisionSettings(),
    ranks: Ranks | None = None,
) -> Scores:
    """The score that `predict` gives each frame, or NaN where it gives none. Frames without a face come last."""
    deciding = [sample.faces[:1] if decision.faces == "largest" else sample.faces for sample in data.samples]
    paths = [
        sample.crop_path(view, face)
        for sample, faces in zip(data.samples, deciding, strict=True)
        for face in range(len(faces))
    ]
    found = _crop_margins(model, paths, ranks)
    values, start = [], 0
    for faces in deciding:
        end = start + len(faces)
        values.append(decide_frame(found[start:end], [face.room for face in faces], decision).score)
        start = end
    values += [None] * len(data.faceless)
    return as_scores(data.samples + data.faceless, np.array(values, np.float64))


def at_level(scores: Scores, level: Level, decision: DecisionSettings) -> Scores:
    """At video level, the score that `predict` gives each video, or NaN where the evidence is too thin for one."""
    if level == "frame" or not any(scores.column("video")):
        return scores
    videos = scores.at("video")  # has the rows, in order of first appearance
    numbers = scores.recordings()
    frames = np.split(scores.values[np.argsort(numbers, kind="stable")], np.cumsum(np.bincount(numbers))[:-1])
    damage = {number: why for number, why in zip(numbers.tolist(), scores.column("damage"), strict=True) if why}
    values = [decide_clip(clip, decision, damage.get(number, "")).score for number, clip in enumerate(frames)]
    return replace(videos, values=np.array(values, np.float64))


def as_scores(samples: Sequence[Sample], values: np.ndarray) -> Scores:
    columns = as_columns(samples)
    del columns["label"]
    for name in ("group", "damage"):
        column = [getattr(sample, name) for sample in samples]
        if any(column):
            columns[name] = column
    return Scores(np.array([sample.label for sample in samples]), values, columns)


def _crop_margins(model: Model, paths: Sequence[str], ranks: Ranks | None) -> np.ndarray:
    """Each crop is scored once, by one of the ranks, and every rank gets all the results."""
    if model.training:
        model.eval()
    own = paths[ranks.rank :: ranks.size] if ranks else paths
    size = batch_size(model.device)
    batches = (own[start : start + size] for start in range(0, len(own), size))
    load = functools.partial(load_crops, size=model.encoder.image_size, pin=model.device.type == "cuda")
    inference = Inference(model)
    found = [np.zeros(0)]
    with progress_bar("Scoring", len(own), "images") as advance:
        for images in prefetched(load, batches, default_workers(model.device)):
            found.append(margins(inference, images))
            advance(len(images))
    if not ranks:
        return np.concatenate(found)
    result = np.empty(len(paths))
    for rank, values in enumerate(ranks.gather(np.concatenate(found))):
        result[rank :: ranks.size] = values
    return result

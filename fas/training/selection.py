"""Which weights a run keeps: their running mean, validation, and the best so far with its scores."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fas.data.dataset import Dataset
from fas.evaluation import Scores, eer_threshold, measure
from fas.labels import ATTACK
from fas.models.base import Model
from fas.ops import private
from fas.runs.checkpoint import Checkpoint, set_weights
from fas.runs.folder import TARGET_SCORES, VALIDATION_SCORES
from fas.runs.processes import Ranks
from fas.runs.scoring import at_level, score
from fas.settings.training import TrainSettings
from fas.training.division import Division
from fas.training.fitting import fit_readout
from fas.training.record import Progress

Weights = dict[str, Tensor]


class Selection:
    """It notes its choice in `progress`."""

    def __init__(self, model: Model, settings: TrainSettings, data: Division, progress: Progress, ranks: Ranks) -> None:
        self.model = model
        self.settings = settings
        self.data = data
        self.progress = progress
        self.ranks = ranks
        self.average = self._copy_of_weights(model.device) if settings.average else {}
        self.best: Weights = {}
        self.best_scores: dict[str, Scores] = {}  # by file, if this process took them

    def _copy_of_weights(self, device: torch.device | str) -> Weights:
        return {name: weight.detach().to(device, copy=True) for name, weight in self.model.trainable().items()}

    def restore(self, best: Weights, average: Weights) -> None:
        self.best = best
        for name, tensor in self.average.items():
            tensor.copy_(average[name])

    @torch.no_grad()
    def update_average(self, weights: dict[str, torch.nn.Parameter]) -> None:
        """Its memory grows with the run, so it needs no end to be known, and a run can be extended."""
        share = 1 / (1 + self.settings.average * self.progress.step)
        if self.average:
            private.lerp_all(list(self.average.values()), [weights[name] for name in self.average], share)

    @contextmanager
    def _as_checkpoint(self) -> Iterator[None]:
        """Meanwhile the model has the weights that a checkpoint would."""
        if not (self.average or self.model.readout):
            yield
            return
        latest = self._copy_of_weights(self.model.device)
        try:
            set_weights(self.model, self.average or latest)
            if self.model.readout:
                fit_readout(self.model, self.data.training, self.settings, self.ranks)
            yield
        finally:
            set_weights(self.model, latest)

    def score(self, data: Dataset) -> Scores:
        return score(self.model, data, self.settings.view, self.settings.decision, self.ranks)

    def validate(self) -> dict[str, float | None]:
        """Keeps the weights if they are the best so far. Returns figures for the log."""
        progress, task, chooses = self.progress, self.data.task, self.data.validation_chooses
        figures: dict[str, float | None] = {}
        scores: dict[str, Scores] = {}
        with self._as_checkpoint():
            if self.data.validation.samples:
                held = scores[VALIDATION_SCORES] = self.score(self.data.validation)
                figures = {"validation_loss": _balanced_loss(held), "validation_eer": measure(held).eer}
            if task.watch and task.target:
                scores[TARGET_SCORES] = self.score(task.target)
                watched = measure(at_level(scores[TARGET_SCORES], task.watch, self.settings.decision))
                figures |= {"target_eer": watched.eer, "target_auc": watched.auc}
                if watched.eer is not None and watched.auc is not None:
                    progress.watched.append([watched.eer, watched.auc])
            loss = figures["validation_loss"] if chooses else None
            if loss is None or progress.best_loss is None or loss < progress.best_loss:
                self.best = self._copy_of_weights("cpu")
                self.best_scores = scores
                progress.best_step = progress.step
                progress.best_loss = loss
                threshold = eer_threshold(held) if chooses else None
                progress.threshold = 0.5 if threshold is None else threshold
        return figures

    def checkpoint(self, domains: list[str]) -> Checkpoint:
        """Of the best weights, which were trained on these domains."""
        start, chooses = self.data.task.start, self.data.validation_chooses
        checkpoint = Checkpoint(
            weights=self.best,
            settings=self.settings,
            crop=self.data.task.source.crop,
            threshold=self.progress.threshold,
            threshold_source="validation EER" if chooses else "default",
            step=self.progress.best_step or 0,
            fingerprint=self.model.fingerprint,
            domains=sorted({*domains, *(start.domains if start else ())}),
            chosen_by="validation loss" if chooses else "last step",
            adapted=start is not None,
            seen=self.data.seen,
        )
        if start and start.calibrated:
            return checkpoint.without_calibration_of("the run that was adapted")
        return checkpoint


def _balanced_loss(scores: Scores) -> float:
    """Cross-entropy, in which each class counts for half."""
    attack = scores.labels == ATTACK
    of_attacks = np.log(scores.values[attack].clip(min=1e-300))
    of_bonafide = np.log1p(-scores.values[~attack].clip(max=1 - 2**-53))
    return -float(np.nanmean(of_attacks) + np.nanmean(of_bonafide)) / 2

"""Trains a model into a run folder, or resumes it there."""

import dataclasses
import hashlib
import math
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fas.data.dataset import Dataset
from fas.data.samples import by_class
from fas.data.splits import split_source
from fas.errors import FasError
from fas.evaluation.metrics import eer_threshold, measure
from fas.evaluation.scores import Scores, read_scores, write_scores
from fas.files import locked
from fas.labels import ATTACK, NAMES
from fas.models import build_model
from fas.models.base import StyleLayout
from fas.models.weights import pinned
from fas.ops.backends import select
from fas.progress import log, progress_bar
from fas.runs.checkpoint import MODEL, TARGET_SCORES, VALIDATION_SCORES, Checkpoint, set_weights
from fas.runs.processes import Interrupted, Team, choose_device, deferring_signals, joining_team
from fas.runs.scoring import as_scores, default_workers, probabilities, sample_margins, score
from fas.runs.seen import write_seen
from fas.settings.training import TrainSettings
from fas.training.batches import Sampler
from fas.training.record import Progress, Recorder, read_state, recipe, require_same
from fas.training.step import Step
from fas.training.task import Task, check_overlap, data_fingerprint

SAVE_SECONDS = 60
GPU_STEPS_UNREAD = 10  # the host reads a GPU's losses only so often


def train(settings: TrainSettings, task: Task, folder: Path) -> tuple[Checkpoint, Scores | None]:
    """Returns the chosen checkpoint, and its scores on the target."""
    device = choose_device(settings.device)
    # A link is not followed: timm goes by the suffix, which the files behind the hub's cache lack.
    weights = settings.weights and str(Path(settings.weights).absolute())
    settings = replace(settings, backbone=pinned(settings), weights=weights)
    if settings.precision == "int8":
        raise FasError("precision 'int8' is for inference. Train with another, and pass it to evaluate or predict")
    with joining_team(device) as team, ExitStack() as stack:
        if team.leads:
            stack.enter_context(locked(folder))
        return Trainer(settings, task, folder, device, team).run()


class Trainer:
    def __init__(self, settings: TrainSettings, task: Task, folder: Path, device: torch.device, team: Team) -> None:
        self.settings, self.task, self.folder, self.team = settings, task, folder, team
        training, self.validation = split_source(task.source.samples, settings.validation_share, settings.seed)
        self.training = [*training, *task.shots]
        for label, name in enumerate(NAMES):
            if not any(sample.label == label for sample in self.training):
                raise FasError(f"there is no {name} sample to train on")
        check_overlap(self.training, self.validation, task.target.samples if task.target else [])
        self.sampler = Sampler(self.training, settings, team.rank, team.size)
        self.layout = StyleLayout(self.sampler.bonafide_domains, self.sampler.each)

        identity = recipe(settings) | {
            "crop": dataclasses.asdict(task.source.crop),
            "data set": data_fingerprint(self.training, self.validation),
            "watched target": task.watch and task.target and data_fingerprint(task.target.samples),
            "number of processes": team.size,
            "starting point": task.start
            and hashlib.sha256(b"".join(t.numpy().tobytes() for t in task.start.weights.values())).hexdigest()[:16],
        }
        # The leader's disk is the one that counts: other machines need not see the folder.
        stored = team.gather(read_state(folder, identity) if team.leads else None)[0]
        self.recorder = Recorder(folder, settings) if team.leads else None
        torch.manual_seed(settings.seed)
        self.model = build_model(settings, settings.kernels, settings.precision, device)
        self.model.encoder.checkpointing = settings.checkpointing
        self.backend = select(settings.kernels, device, self.model.encoder.dtype)
        identity["backbone's fingerprint"] = self.model.fingerprint
        if task.start:
            task.start.load_into(self.model)
        trainable = bool(self.model.trainable())
        self.step = (
            Step(self.model, self.sampler.labels, self.layout, settings.lr, team.size > 1) if trainable else None
        )
        self.progress, self.best = Progress(identity), dict[str, Tensor]()
        self.best_scores: dict[str, Scores] = {}  # by file, if this process took them
        if stored:
            self.progress, groups = stored
            require_same(folder, self.progress.identity, identity)
            if settings.steps < self.progress.step:
                raise FasError(f"{folder} is at step {self.progress.step}, past --steps. Choose another --out")
            set_weights(self.model, groups["weights"])
            self.best = groups["best"]
            if self.step:
                self.step.restore(groups["adam"], self.progress.scaler)

    def run(self) -> tuple[Checkpoint, Scores | None]:
        self._announce()
        with deferring_signals() as signals:
            finished = self.step is None or self.progress.step == self.settings.steps
            if finished and self.progress.best_step is None:  # such as a zero-shot model, which only needs a threshold
                self._validate()
            self._save()
            if self.recorder:
                self.recorder.begin(self.progress.step)
                write_seen(self.folder, self.training, self.task.seen_at_start)
            if self.step and not finished:
                self._take_steps(self.step, signals)
        if stop := max(self.team.gather(max(signals, default=0))):  # during the last validation
            raise self._stopped(stop)
        return self._finish()

    def _stopped(self, number: int) -> Interrupted:
        return Interrupted(number, f"Stopped at step {self.progress.step} and saved. Repeat the command to go on")

    def _announce(self) -> None:
        settings, model, progress = self.settings, self.model, self.progress
        count = sum(parameter.numel() for parameter in model.trainable().values())
        precision = str(model.encoder.dtype).removeprefix("torch.")
        log.info(
            f"{settings.method} on {settings.backbone}: {count:,} trainable weights, "
            f"{self.backend} kernels, {precision}, {model.device}"
        )
        log.info(f"Training on {by_class(self.training)} frames of {', '.join(self._domains())}")
        if self.validation:
            log.info(f"Validating on {by_class(self.validation)} frames")
            if any(not (s.subject or s.video or s.split == "dev") for s in self.validation):
                log.warning("Images were held out one by one. If they are frames of videos, add a video column")
        else:
            log.info("No validation set covers both classes, so the last checkpoint is kept, with a threshold of 0.5")
        if self.sampler.size != self.sampler.asked:
            log.info(f"The batch is {self.sampler.size}, not {self.sampler.asked}, to balance domains and classes")
        for name in settings.ignored():
            log.warning(f"{name} has no effect with these other settings")
        for note in model.notes(self.layout):
            log.info(note)
        if progress.step:
            log.info(
                f"Resuming at step {progress.step}"
                if progress.step < settings.steps
                else f"The run is already at step {progress.step}"
            )

    def _domains(self) -> list[str]:
        return sorted({sample.domain for sample in self.training})

    def _take_steps(self, step: Step, signals: list[int]) -> None:
        settings, progress, device = self.settings, self.progress, self.model.device
        tenth, on_gpu = max(1, settings.steps // 10), device.type == "cuda"
        workers = default_workers(device) if settings.workers is None else settings.workers
        batches = self.sampler.batches(
            range(progress.step, settings.steps), self.model.encoder.image_size, workers, on_gpu
        )
        unread, saved = [], time.monotonic()
        with progress_bar("Training", settings.steps, "steps", progress.step) as advance:
            for batch in batches:
                torch.manual_seed(
                    int(np.random.SeedSequence([settings.seed, 3, progress.step, self.team.rank]).generate_state(1)[0])
                )
                unread.append(step(batch))
                progress.step += 1
                validates = progress.step % (settings.validate_every or tenth) == 0 or progress.step == settings.steps
                if on_gpu and not validates and progress.step % GPU_STEPS_UNREAD and progress.step % tenth:
                    continue
                lines, stop, overdue = self._exchange(
                    unread, max(signals, default=0), time.monotonic() - saved > SAVE_SECONDS
                )
                if validates:
                    lines[-1] |= self._validate()
                    log.info("  ".join(f"{name} {value:.4g}" for name, value in lines[-1].items() if value is not None))
                if self.recorder:
                    self.recorder.log(lines)
                if validates or stop or overdue or progress.step % tenth == 0:
                    self._save()
                    saved = time.monotonic()
                if stop:
                    raise self._stopped(stop)
                advance(len(lines), f"loss {lines[-1]['loss']:.3f}")
                unread = []

    def _exchange(self, unread: list[Tensor], stop: int, overdue: bool) -> tuple[list[dict[str, Any]], int, bool]:
        """The log's lines for the latest steps, and what any of the team wants: to stop, and to save."""
        losses, stops, dues = zip(*self.team.gather((torch.stack(unread).tolist(), stop, overdue)), strict=True)
        lines = []
        for step, (entropy, auxiliary) in enumerate(np.mean(losses, 0).tolist(), self.progress.step - len(unread) + 1):
            if not math.isfinite(entropy + auxiliary):
                raise FasError(
                    f"the loss is not finite at step {step}. "
                    "The last good checkpoint is kept. Try a lower --lr, with a new --out"
                )
            lines.append({"step": step, "loss": entropy + auxiliary, "cross_entropy": entropy, "auxiliary": auxiliary})
        return lines, max(stops), any(dues)

    def _validate(self) -> dict[str, float | None]:
        """Keeps the weights if they are the best so far. Each class counts for half of the loss."""
        progress, loss, threshold, found, scores = self.progress, None, None, {}, {}
        if self.validation:
            margins = sample_margins(self.model, self.validation, self.team)
            held = scores[VALIDATION_SCORES] = as_scores(self.validation, probabilities(margins))
            attack = held.labels == ATTACK
            loss = float(np.logaddexp(0, -margins[attack]).mean() + np.logaddexp(0, margins[~attack]).mean()) / 2
            threshold, found = eer_threshold(held), {"validation_loss": loss, "validation_eer": measure(held).eer}
        if self.task.watch and self.task.target:
            scores[TARGET_SCORES] = score(self.model, self.task.target, self.team)
            watched = measure(scores[TARGET_SCORES].at(self.task.watch))
            found |= {"target_eer": watched.eer, "target_auc": watched.auc}
        if loss is None or progress.best_loss is None or loss < progress.best_loss:
            self.best = {name: p.detach().to("cpu", copy=True) for name, p in self.model.trainable().items()}
            self.best_scores, progress.best_step, progress.best_loss = scores, progress.step, loss
            progress.threshold = 0.5 if threshold is None else threshold
        return found

    def _checkpoint(self) -> Checkpoint:
        progress = self.progress
        source = "validation EER" if self.validation else "default"
        facts = self.settings, self.task.source.crop, progress.threshold, source, progress.best_step or 0
        return Checkpoint(
            self.best,
            *facts,
            self.model.fingerprint,
            sorted({*self._domains(), *(self.task.start.domains if self.task.start else ())}),
        )

    def _save(self) -> None:
        """The state first: the model file can always be written again from it."""
        if not self.recorder:
            return
        adam, self.progress.scaler = self.step.state() if self.step else ({}, {})
        self.recorder.save(self.progress, {"weights": dict(self.model.trainable()), "best": self.best, "adam": adam})
        # An unchanged model is left alone, since its threshold may have been calibrated since.
        current = (self.folder / MODEL).exists() and Checkpoint.read(self.folder).step == self.progress.best_step
        if self.progress.best_step is not None and not current:
            for name in (VALIDATION_SCORES, TARGET_SCORES):  # an earlier model's
                (self.folder / name).unlink(missing_ok=True)
            self._checkpoint().write(self.folder)

    def _finish(self) -> tuple[Checkpoint, Scores | None]:
        set_weights(self.model, self.best)
        scores, validation = self.best_scores, Dataset(self.validation, self.task.source.crop)
        for name, data in ((VALIDATION_SCORES, validation), (TARGET_SCORES, self.task.target)):
            if data and data.samples:
                scores[name] = scores.get(name) or self._stored_scores(name, data) or score(self.model, data, self.team)
                if self.recorder:
                    write_scores(self.folder / name, scores[name])
        checkpoint = Checkpoint.read(self.folder) if self.recorder else self._checkpoint()
        log.info(
            f"Kept step {checkpoint.step}, with threshold {checkpoint.threshold:.4g} "
            f"({checkpoint.threshold_source}), in {self.folder}"
        )
        return checkpoint, scores.get(TARGET_SCORES)

    def _stored_scores(self, name: str, data: Dataset) -> Scores | None:
        """A resumed protocol comes through all its finished runs, whose identity vouches for their targets too."""
        rows, values = data.samples + data.faceless, None
        if self.task.watch and self.recorder:
            with suppress(FasError):  # a missing or edited file is written anew
                stored = read_scores(self.folder / name)
                values = stored.values if stored.column("path") == [row.path for row in rows] else None
        values = self.team.gather(values)[0]
        return None if values is None else as_scores(rows, values)

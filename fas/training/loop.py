"""Trains a model into a run folder, or resumes it there."""

import dataclasses
import hashlib
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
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
from fas.evaluation import Scores, eer_threshold, measure, read_scores
from fas.files import locked, require_replaceable
from fas.labels import ATTACK, NAMES
from fas.models import build_model, pin
from fas.ops.backends import select
from fas.progress import log, progress_bar
from fas.runs.checkpoint import Checkpoint, set_weights
from fas.runs.folder import TARGET_SCORES, VALIDATION_SCORES
from fas.runs.processes import Ranks, choose_device, joining_ranks
from fas.runs.run import Run
from fas.runs.scoring import as_scores, at_level, default_workers, score
from fas.settings.training import TrainSettings
from fas.training.batches import Sampler
from fas.training.fitting import fit_readout
from fas.training.parts import Parts
from fas.training.plan import planned
from fas.training.record import Progress, Recorder, State, fixed_settings, read_state, require_same
from fas.training.signals import Interrupted, deferring_signals
from fas.training.step import Step
from fas.training.task import Task, data_fingerprint

SAVE_SECONDS = 60
GPU_STEPS_UNREAD = 10  # the host reads a GPU's losses only so often

Weights = dict[str, Tensor]


def train(settings: TrainSettings, task: Task, folder: Path, functions: Mapping[str, Any] | None = None) -> Run:
    """`functions` replace the optimiser, the schedule or the augmentation, by the name of that setting."""
    device = choose_device(settings.device)
    if settings.precision == "int8":
        raise FasError("precision 'int8' is for inference. Train with another, and pass it to evaluate or predict")
    parts = Parts.of(settings, functions or {})
    if settings.weights:  # A link is not followed: timm goes by the suffix, which the hub's cached files lack.
        settings = replace(settings, weights=str(Path(settings.weights).absolute()))
    with joining_ranks(device) as ranks, ExitStack() as stack:
        if ranks.is_first:
            stack.enter_context(locked(folder))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        return Trainer(settings, parts, task, folder, device, ranks).run()


class Trainer:
    def __init__(
        self, settings: TrainSettings, parts: Parts, task: Task, folder: Path, device: torch.device, ranks: Ranks
    ) -> None:
        self.task = task
        self.folder = folder
        self.ranks = ranks
        # The first rank's disk is the one that counts: other machines need not see the folder.
        stored = ranks.gather(read_state(folder) if ranks.is_first else None)[0]
        self.progress = stored.progress if stored else Progress({})
        self.format_1 = self.progress.began_in_format == 1
        self._split(settings)
        self.settings = self._completed(settings)
        self.steps = self.settings.steps or 0
        self.sampler = Sampler(self.training, self.settings, ranks.rank, ranks.size)

        identity = self._identity()
        require_same(folder, self.progress.identity, identity)  # before the backbone is loaded, which takes a while
        if self.steps < self.progress.step:
            raise FasError(f"{folder} is at step {self.progress.step}, past --steps. Choose another --out")
        self.recorder = Recorder(folder, self.settings) if ranks.is_first else None

        torch.manual_seed(settings.seed)
        self.model = build_model(self.settings, settings.kernels, settings.precision, device)
        self.model.encoder.checkpointing = settings.checkpointing
        self.backend = select(settings.kernels, device, self.model.encoder.dtype)
        identity["backbone's fingerprint"] = self.model.fingerprint
        require_same(folder, self.progress.identity, identity)
        self.progress.identity = identity
        if task.start:
            task.start.load_into(self.model)

        self.step = None
        if any(not name.startswith("readout.") for name in self.model.trainable()):
            self.step = Step(self.model, self.sampler.layout, settings.lr, parts, distributed=ranks.size > 1)
        self.average = self._copy_of_weights(device) if settings.average else {}
        self.best: Weights = {}
        self.best_scores: dict[str, Scores] = {}  # by file, if this process took them
        if stored:
            self._restore(stored)

    def _split(self, settings: TrainSettings) -> None:
        source = self.task.source.samples
        training, self.validation = split_source(source, settings.validation_share, settings.seed, self.format_1)
        self.training = [*training, *self.task.shots]
        for label, name in enumerate(NAMES):
            if not any(sample.label == label for sample in self.training):
                raise FasError(f"there is no {name} sample to train on")
        self.target_is_unseen = self.task.check_overlap(self.training, self.validation, self.format_1)
        self.validation_chooses = bool(self.validation) and settings.selection == "validation"
        self.seen = self.task.remember(self.training, self.validation if self.validation_chooses else [])

    def _completed(self, given: TrainSettings) -> TrainSettings:
        settings = planned(given, self.training, self.task.source.crop)
        if given.steps is None:  # so that the first command can be repeated after a longer one
            settings = replace(settings, steps=max(settings.steps or 0, self.progress.step))
        pinned = pin(settings, self.task.source.crop.size)
        if self.format_1 or self.task.start:  # which ran at the backbone's own size
            return replace(pinned, image_size=settings.image_size)
        return pinned

    def _identity(self) -> dict[str, Any]:
        task = self.task
        identity = fixed_settings(self.settings)
        identity["crop"] = dataclasses.asdict(task.source.crop)
        identity["data set"] = data_fingerprint(self.training, self.validation, format_1=self.format_1)
        identity["watched target"] = None
        if task.watch and task.target:
            identity["watched target"] = data_fingerprint(task.target.samples, format_1=self.format_1)
        identity["number of processes"] = self.ranks.size
        identity["starting point"] = None
        if task.start:
            content = b"".join(tensor.numpy().tobytes() for tensor in task.start.weights.values())
            identity["starting point"] = hashlib.sha256(content).hexdigest()[:16]
        return identity

    def _restore(self, stored: State) -> None:
        set_weights(self.model, stored.tensors["weights"])
        self.best = stored.tensors["best"]
        for name, tensor in self.average.items():
            tensor.copy_(stored.tensors["average"][name])
        if self.step:
            self.step.restore(stored.tensors["adam"], self.progress.optimizer, self.progress.scaler)

    def _copy_of_weights(self, device: torch.device | str) -> Weights:
        return {name: weight.detach().to(device, copy=True) for name, weight in self.model.trainable().items()}

    def run(self) -> Run:
        self._announce()
        with deferring_signals() as signals:
            finished = self.step is None or self.progress.step == self.steps
            if finished and self.progress.best_step is None:  # such as a zero-shot model, which only needs a threshold
                self._validate()
            self._save()
            if self.recorder:
                self.recorder.begin(self.progress.step)
            if self.step and not finished:
                self._take_steps(self.step, signals)
        late_signal = max(self.ranks.gather(max(signals, default=0)))  # during the last validation
        if late_signal:
            raise self._stopped(late_signal)
        return self._finish()

    def _stopped(self, number: int) -> Interrupted:
        return Interrupted(number, f"Stopped at step {self.progress.step} and saved. Repeat the command to go on")

    def _announce(self) -> None:
        settings, model, sampler = self.settings, self.model, self.sampler
        count = sum(parameter.numel() for parameter in model.trainable().values())
        precision = str(model.encoder.dtype).removeprefix("torch.")
        log.info(
            f"Recipe {settings.recipe}, {settings.method} on {settings.backbone}: {count:,} trainable weights, "
            f"{self.backend} kernels, {precision}, {model.device}"
        )
        log.info(
            f"Training on {by_class(self.training)} frames of {', '.join(sampler.domains)}"
            + (f", for {self.steps:,} steps of {sampler.size}" if self.steps else "")
        )
        if self.validation:
            choosing = "" if self.validation_chooses else ", which choose nothing without --selection validation"
            log.info(f"Validating on {by_class(self.validation)} frames{choosing}")
        elif settings.selection == "validation":
            log.info("No validation set covers both classes, so the last checkpoint is kept, with a threshold of 0.5")
        if sampler.size != sampler.asked:
            log.info(f"The batch is {sampler.size}, not {sampler.asked}, to balance domains and classes")
        for name in settings.ignored():
            log.warning(f"{name} has no effect with these other settings")
        for note in model.notes(sampler.layout.style) if self.steps else ():
            log.info(note)
        if self.progress.step == self.steps and self.progress.best_step is not None:
            log.info(f"The run is already at step {self.steps}")
        elif self.progress.step:
            log.info(f"Resuming at step {self.progress.step}")

    def _take_steps(self, step: Step, signals: list[int]) -> None:
        settings, progress, device = self.settings, self.progress, self.model.device
        tenth = max(1, self.steps // 10)
        # Fitting a readout costs about as much as training does, so it is not done just to fill the log.
        only_at_the_end = settings.readout and not self.validation_chooses
        interval = settings.validate_every or (self.steps if only_at_the_end else tenth)
        on_gpu = device.type == "cuda"
        workers = default_workers(device) if settings.workers is None else settings.workers
        remaining = range(progress.step, self.steps)
        unread: list[Tensor] = []
        saved_at = time.monotonic()
        with progress_bar("Training", self.steps, "steps", progress.step) as advance:
            for batch in self.sampler.batches(remaining, self.model.encoder.image_size, workers, on_gpu):
                seed = np.random.SeedSequence([settings.seed, 3, progress.step, self.ranks.rank])
                torch.manual_seed(int(seed.generate_state(1)[0]))
                step.follow_schedule(progress.step, self.steps)
                unread.append(step(batch))
                self._update_average()
                progress.step += 1
                validates = progress.step % interval == 0 or progress.step == self.steps
                milestone = validates or progress.step % tenth == 0
                if on_gpu and not milestone and progress.step % GPU_STEPS_UNREAD:
                    continue
                overdue = time.monotonic() - saved_at > SAVE_SECONDS
                reports = self.ranks.gather((torch.stack(unread).tolist(), max(signals, default=0), overdue))
                losses, stop_signals, overdues = zip(*reports, strict=True)
                lines = self._log_lines(step.terms, np.mean(losses, 0))
                if validates:
                    lines[-1] |= self._validate()
                if milestone:
                    log.info("  ".join(f"{name} {value:.4g}" for name, value in lines[-1].items() if value is not None))
                if self.recorder:
                    self.recorder.log(lines)
                if milestone or any(stop_signals) or any(overdues):
                    self._save()
                    saved_at = time.monotonic()
                if any(stop_signals):
                    raise self._stopped(max(stop_signals))
                advance(len(lines), f"loss {lines[-1]['loss']:.3f}")
                unread = []

    @torch.no_grad()
    def _update_average(self) -> None:
        """Its memory grows with the run, so it needs no end to be known, and a run can be extended."""
        share = 1 / (1 + self.settings.average * self.progress.step)
        weights = self.model.trainable() if self.average else {}
        for name, weight in weights.items():
            self.average[name].lerp_(weight, share)

    def _log_lines(self, terms: list[str], losses: np.ndarray) -> list[dict[str, Any]]:
        """For the latest steps, each of which is a row of `losses`."""
        lines = []
        for step, values in enumerate(losses.tolist(), self.progress.step - len(losses) + 1):
            if not math.isfinite(sum(values)):
                raise FasError(
                    f"the loss is not finite at step {step}. "
                    "What was last saved is kept. Try a lower --lr, with a new --out"
                )
            lines.append({"step": step, "loss": sum(values), **dict(zip(terms, values, strict=True))})
        return lines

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
                fit_readout(self.model, self.training, self.settings, self.ranks)
            yield
        finally:
            set_weights(self.model, latest)

    def _score(self, data: Dataset) -> Scores:
        return score(self.model, data, self.settings.view, self.settings.decision, self.ranks)

    def _validate(self) -> dict[str, float | None]:
        """Keeps the weights if they are the best so far. Returns figures for the log."""
        progress = self.progress
        figures: dict[str, float | None] = {}
        scores: dict[str, Scores] = {}
        with self._as_checkpoint():
            if self.validation:
                held = scores[VALIDATION_SCORES] = self._score(Dataset(self.validation, self.task.source.crop))
                figures = {"validation_loss": _balanced_loss(held), "validation_eer": measure(held).eer}
            if self.task.watch and self.task.target:
                scores[TARGET_SCORES] = self._score(self.task.target)
                watched = measure(at_level(scores[TARGET_SCORES], self.task.watch, self.settings.decision))
                figures |= {"target_eer": watched.eer, "target_auc": watched.auc}
                if watched.eer is not None and watched.auc is not None:
                    progress.watched.append([watched.eer, watched.auc])
            loss = figures["validation_loss"] if self.validation_chooses else None
            if loss is None or progress.best_loss is None or loss < progress.best_loss:
                self.best = self._copy_of_weights("cpu")
                self.best_scores = scores
                progress.best_step = progress.step
                progress.best_loss = loss
                threshold = eer_threshold(held) if self.validation_chooses else None
                progress.threshold = 0.5 if threshold is None else threshold
        return figures

    def _checkpoint(self) -> Checkpoint:
        start = self.task.start
        checkpoint = Checkpoint(
            weights=self.best,
            settings=self.settings,
            crop=self.task.source.crop,
            threshold=self.progress.threshold,
            threshold_source="validation EER" if self.validation_chooses else "default",
            step=self.progress.best_step or 0,
            fingerprint=self.model.fingerprint,
            domains=sorted({*self.sampler.domains, *(start.domains if start else ())}),
            chosen_by="validation loss" if self.validation_chooses else "last step",
            adapted=start is not None,
            seen=self.seen,
        )
        if start and start.calibrated:
            return checkpoint.without_calibration_of("the run that was adapted")
        return checkpoint

    def _save(self) -> None:
        """The state first: the model file can always be written again from it."""
        if not self.recorder:
            return
        optimizer: Weights = {}
        if self.step:
            optimizer, self.progress.optimizer = self.step.optimizer_state()
            self.progress.scaler = self.step.scaler.state_dict()
        latest: Weights = dict(self.model.trainable())
        tensors = {"weights": latest, "best": self.best, "average": self.average, "adam": optimizer}
        self.recorder.save_state(State(self.progress, tensors))
        if self.progress.best_step is not None:
            self.recorder.save_model(self._checkpoint())

    def _finish(self) -> Run:
        set_weights(self.model, self.best)
        scores = self.best_scores
        validation = Dataset(self.validation, self.task.source.crop)
        for name, data in ((VALIDATION_SCORES, validation), (TARGET_SCORES, self.task.target)):
            if data and data.samples:
                scores[name] = scores.get(name) or self._stored_scores(name, data) or self._score(data)
                if self.recorder:
                    self.recorder.save_scores(name, scores[name])
        checkpoint = self.ranks.gather(self.recorder.written if self.recorder else None)[0]
        assert checkpoint
        log.info(
            f"Kept step {checkpoint.step}, with threshold {checkpoint.threshold:.4g} "
            f"({checkpoint.threshold_source}), in {self.folder}"
        )
        return Run(self.folder, checkpoint, scores.get(TARGET_SCORES), self.target_is_unseen, self.progress.watched)

    def _stored_scores(self, name: str, data: Dataset) -> Scores | None:
        """A resumed protocol comes through all its finished runs, whose identity vouches for their targets too."""
        rows = data.samples + data.faceless
        values = None
        if self.task.watch and self.recorder:
            with suppress(FasError):  # a missing file is written anew
                require_replaceable(self.folder / name)  # an edited one is not believed
                stored = read_scores(self.folder / name)
                if stored.column("path") == [row.path for row in rows]:
                    values = stored.values
        values = self.ranks.gather(values)[0]
        return None if values is None else as_scores(rows, values)


def _balanced_loss(scores: Scores) -> float:
    """Cross-entropy, in which each class counts for half."""
    attack = scores.labels == ATTACK
    of_attacks = np.log(scores.values[attack].clip(min=1e-300))
    of_bonafide = np.log1p(-scores.values[~attack].clip(max=1 - 2**-53))
    return -float(np.nanmean(of_attacks) + np.nanmean(of_bonafide)) / 2

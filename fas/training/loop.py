"""Trains a model into a run folder, or resumes it there."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fas.data.dataset import Dataset
from fas.errors import FasError
from fas.evaluation import Scores, read_scores
from fas.files import locked, require_replaceable
from fas.models import build_model, pin
from fas.progress import log, progress_bar
from fas.runs import cards
from fas.runs.checkpoint import set_weights
from fas.runs.folder import TARGET_SCORES, VALIDATION_SCORES
from fas.runs.processes import Ranks, choose_device, joining_ranks
from fas.runs.run import Run
from fas.runs.scoring import as_scores, default_workers
from fas.settings.training import TrainSettings
from fas.training.announcing import announce, type_name
from fas.training.batches import Sampler, StoredBatch
from fas.training.division import Division
from fas.training.parts import Parts
from fas.training.plan import planned
from fas.training.record import Progress, Recorder, State, fixed_settings, read_state, require_same
from fas.training.resident import resident_batches
from fas.training.selection import Selection, Weights
from fas.training.signals import Interrupted, deferring_signals
from fas.training.step import Step
from fas.training.task import Task

SAVE_SECONDS = 60
GPU_STEPS_UNREAD = 10  # the host reads a GPU's losses only so often
SAVING_MEMORY = (
    "A step needs less with --checkpointing, or with --accumulate N, which splits each batch into N passes "
    "(and takes a new --out once a step is saved)"
)


def train(settings: TrainSettings, task: Task, folder: Path, functions: Mapping[str, Any] | None = None) -> Run:
    """`functions` replace the optimiser, the schedule or the augmentation, by the name of that setting."""
    device = choose_device(settings.device)
    parts = Parts.of(settings, functions or {})
    if settings.weights:  # A link is not followed: timm goes by the suffix, which the hub's cached files lack.
        settings = replace(settings, weights=str(Path(settings.weights).absolute()))
    with joining_ranks(device) as ranks, ExitStack() as stack:
        if ranks.is_first:
            stack.enter_context(locked(folder))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(cards.explaining_memory(device))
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
        self.data = Division(task, settings, format_1=self.progress.began_in_format == 1)
        self.settings = self._completed(settings)
        self.steps = self.settings.steps or 0
        self.sampler = Sampler(self.data.training, self.settings, ranks.rank, ranks.size)

        identity = fixed_settings(self.settings) | self.data.identity() | {"number of processes": ranks.size}
        require_same(folder, self.progress.identity, identity)  # before the backbone is loaded, which takes a while
        if self.steps < self.progress.step:
            raise FasError(f"{folder} is at step {self.progress.step}, past --steps. Choose another --out")
        self.recorder = Recorder(folder, self.settings) if ranks.is_first else None

        torch.manual_seed(settings.seed)
        self.model = build_model(self.settings, settings.kernels, settings.precision, device)
        self.model.encoder.checkpointing = settings.checkpointing
        identity["backbone's fingerprint"] = self.model.fingerprint
        require_same(folder, self.progress.identity, identity)
        self.progress.identity = identity
        if task.start:
            task.start.load_into(self.model)

        self.step = None
        if any(not name.startswith("readout.") for name in self.model.trainable()):
            self.step = Step(self.model, self.sampler.layout, settings.lr, parts, ranks)
        self.selection = Selection(self.model, self.settings, self.data, self.progress, ranks)
        if stored:
            self._restore(stored)

    def _completed(self, given: TrainSettings) -> TrainSettings:
        settings = planned(given, self.data.training, self.task.source.crop)
        if given.steps is None:  # so that the first command can be repeated after a longer one
            settings = replace(settings, steps=max(settings.steps or 0, self.progress.step))
        pinned = pin(settings, self.task.source.crop.size)
        if self.data.format_1 or self.task.start:  # which ran at the backbone's own size
            return replace(pinned, image_size=settings.image_size)
        return pinned

    def _restore(self, stored: State) -> None:
        set_weights(self.model, stored.tensors["weights"])
        self.selection.restore(stored.tensors["best"], stored.tensors["average"])
        if self.step:
            self.step.restore(stored.tensors["adam"], self.progress.optimizer, self.progress.scaler)

    def run(self) -> Run:
        announce(self.settings, self.model, self.data, self.sampler, self.progress)
        with deferring_signals() as signals:
            finished = self.step is None or self.progress.step == self.steps
            if finished and self.progress.best_step is None:  # such as a zero-shot model, which only needs a threshold
                self.selection.validate()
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

    def _remaining_batches(self) -> Iterator[StoredBatch]:
        device, size = self.model.device, self.model.encoder.image_size
        remaining = range(self.progress.step, self.steps)
        workers = default_workers(device) if self.settings.workers is None else self.settings.workers
        if cards.is_gpu(device):
            return resident_batches(self.sampler, remaining, size, workers, device)
        return self.sampler.batches(remaining, size, workers, pin=False)

    def _take_steps(self, step: Step, signals: list[int]) -> None:
        settings, progress, device = self.settings, self.progress, self.model.device
        tenth = max(1, self.steps // 10)
        # Fitting a readout costs about as much as training does, so it is not done just to fill the log.
        only_at_the_end = settings.readout and not self.data.validation_chooses
        interval = settings.validate_every or (self.steps if only_at_the_end else tenth)
        on_gpu = cards.is_gpu(device)
        unread: list[Tensor] = []
        saved_at = time.monotonic()
        with progress_bar("Training", self.steps, "steps", progress.step) as advance:
            for batch in self._remaining_batches():
                seed = np.random.SeedSequence([settings.seed, 3, progress.step, self.ranks.rank])
                torch.manual_seed(int(seed.generate_state(1)[0]))
                step.follow_schedule(progress.step, self.steps)
                with cards.explaining_memory(device, SAVING_MEMORY):
                    unread.append(step(batch))
                self.selection.update_average(step.parameters)
                progress.dtype = type_name(self.model)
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
                    lines[-1] |= self.selection.validate()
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

    def _save(self) -> None:
        """The state first: the model file can always be written again from it."""
        if not self.recorder:
            return
        optimizer: Weights = {}
        if self.step:
            optimizer, self.progress.optimizer = self.step.optimizer_state()
            self.progress.scaler = self.step.scaler.state_dict()
        latest: Weights = dict(self.model.trainable())
        tensors = {"weights": latest, "best": self.selection.best, "average": self.selection.average, "adam": optimizer}
        self.recorder.save_state(State(self.progress, tensors))
        if self.progress.best_step is not None:
            self.recorder.save_model(self.selection.checkpoint(self.sampler.domains))

    def _finish(self) -> Run:
        set_weights(self.model, self.selection.best)
        scores = self.selection.best_scores
        for name, data in ((VALIDATION_SCORES, self.data.validation), (TARGET_SCORES, self.task.target)):
            if data and data.samples:
                scores[name] = scores.get(name) or self._stored_scores(name, data) or self.selection.score(data)
                if self.recorder:
                    self.recorder.save_scores(name, scores[name])
        checkpoint = self.ranks.gather(self.recorder.written if self.recorder else None)[0]
        assert checkpoint
        log.info(
            f"Kept step {checkpoint.step}, with threshold {checkpoint.threshold:.4g} "
            f"({checkpoint.threshold_source}), in {self.folder}"
        )
        return Run(
            self.folder, checkpoint, scores.get(TARGET_SCORES), self.data.target_is_unseen, self.progress.watched
        )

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

"""fas train, fas protocol and fas adapt."""

import dataclasses
import os
from pathlib import Path

from fas.cli.parsing import Running, Runtime, Source, Training
from fas.cli.printing import print_metrics
from fas.errors import FasError
from fas.settings.source import SourceSettings
from fas.settings.training import TrainSettings


def train(
    manifests: list[Path],
    /,
    out: Path,
    config: Path | None = None,
    settings: Training = TrainSettings(),
    reading: Source = SourceSettings(),
) -> None:
    """Trains a model. Repeat the command to resume it.

    Args:
        manifests: Prepared or raw. Rows without a domain take their manifest's name as one.
        out: The run folder.
        config: A YAML file of settings, such as a run's config.yaml. Flags override it.
    """
    from fas.data.dataset import open_dataset
    from fas.training import loop
    from fas.training.task import Task

    task = Task.from_manifest(open_dataset(manifests, reading), settings.target)
    checkpoint, scores = loop.train(settings, task, out)
    if scores and os.environ.get("RANK", "0") == "0":
        print(f"On {settings.target or 'the test split'}, which training never saw:")
        print_metrics(scores, checkpoint.threshold)


def protocol(
    name: str,
    manifests: list[Path],
    /,
    out: Path,
    seeds: int = 1,
    extra: tuple[str, ...] = (),
    config: Path | None = None,
    settings: Training = TrainSettings(),
    reading: Source = SourceSettings(),
) -> None:
    """Trains and tests each fold and seed of a benchmark, and writes its tables. Repeat the command to resume it.

    Args:
        name: mico, limited-source, few-shot, siw-m, wcs, leave-one-domain-out or leave-one-attack-out.
        manifests: Of the data sets that it needs.
        out: Folder for the runs and the tables.
        seeds: Runs of each fold.
        extra: Domains to add to every fold's source, such as celeba-spoof.
        config: A YAML file of settings. Flags override it.
    """
    from fas.data.dataset import open_dataset
    from fas.errors import require_choice
    from fas.protocols.experiment import run_protocol
    from fas.protocols.folds import PROTOCOLS

    require_choice("protocol", name, PROTOCOLS)
    if results := run_protocol(name, open_dataset(manifests, reading), settings, out, seeds, extra):
        print(results.markdown())


def adapt(
    run: Path,
    manifest: Path,
    /,
    out: Path,
    steps: int = 100,
    lr: float = 1e-4,
    batch_size: int = 16,
    runtime: Running = Runtime(),
    reading: Source = SourceSettings(),
) -> None:
    """Tunes a trained model on a few labelled samples of a new camera. The first run is left untouched.

    Args:
        run: The run to start from.
        manifest: The samples, of both classes. All are trained on, except those of a dev or test split.
        out: The new run folder.
        steps: Optimiser steps.
        lr: Adam's learning rate.
        batch_size: Images a step.
    """
    from fas.data.dataset import open_dataset
    from fas.progress import log
    from fas.runs.checkpoint import Checkpoint
    from fas.runs.seen import read_seen
    from fas.training import loop
    from fas.training.task import Task

    start = Checkpoint.read(run)
    if out.resolve().is_relative_to(run.resolve()):
        raise FasError("--out must lie outside the run that is adapted")
    if not start.weights:
        raise FasError(f"{run} is a zero-shot model, with no weights to tune")
    settings = dataclasses.replace(
        start.settings,
        steps=steps,
        lr=lr,
        batch_size=batch_size,
        target=None,
        validation_share=0,
        validate_every=None,
        accumulate=1,
        kernels=runtime.kernels,
        precision=runtime.precision,
        device=runtime.device,
        weights=runtime.weights or start.local_weights(),
    )
    task = dataclasses.replace(
        Task.from_manifest(open_dataset([manifest], reading, start.crop), None),
        start=start,
        seen_at_start=read_seen(run),
    )
    checkpoint, scores = loop.train(settings, task, out)
    if scores:
        print_metrics(scores, checkpoint.threshold)
    log.info("Set the new threshold with `fas calibrate`, on recordings that were not trained on")

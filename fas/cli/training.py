"""fas train, fas protocol and fas adapt."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import tyro

import fas
from fas.cli.parsing import Runtime, Source
from fas.cli.printing import print_evaluation
from fas.settings.recipes import ADAPTING, resolve
from fas.settings.source import SourceSettings
from fas.settings.training import TrainSettings

if TYPE_CHECKING:
    from fas.runs.run import Run


@dataclass(frozen=True)
class AdaptSettings(Runtime):
    """How to tune."""

    steps: int | None = None
    """Optimiser steps. With None, 30. A run with a readout takes none: that is corrected instead."""
    lr: float = ADAPTING["lr"]
    """Adam's learning rate."""
    batch_size: int | None = None
    """Images a step. With None, their number follows the data."""


@dataclass(frozen=True)
class TrainFlags(TrainSettings):
    """How to train."""

    def __post_init__(self) -> None:
        """Nothing is checked yet: the recipe, and so the method, is settled later."""


# Help shows the default recipe. A command's `settings` arrive as a mapping of only those that flags gave.
Training = Annotated[TrainFlags, tyro.conf.arg(name="")]
Adapting = Annotated[AdaptSettings, tyro.conf.arg(name="")]
_SHOWN = TrainFlags(**vars(resolve({})))
_SHOWN_FOR_ADAPTING = AdaptSettings()


def _keywords(settings: object, reading: SourceSettings) -> dict[str, Any]:
    return cast(dict[str, Any], settings) | dataclasses.asdict(reading)


def print_target(run: "Run") -> None:
    found = run.on_target()
    if found and os.environ.get("RANK", "0") == "0":
        unseen = ", which training never saw" if run.target_is_unseen else ""
        print(f"On {run.checkpoint.settings.target or 'the test split'}{unseen}:")
        print_evaluation(found)


def train(
    manifests: list[Path],
    /,
    out: Path,
    config: Path | None = None,
    settings: Training = _SHOWN,
    reading: Source = SourceSettings(),
) -> None:
    """Trains a model. Repeat the command to resume it. The defaults shown are those of the default recipe.

    Args:
        manifests: Prepared or raw. Rows without a domain take their manifest's name as one.
        out: The run folder.
        config: A YAML file of settings, such as a run's config.yaml. Flags override it.
    """
    print_target(fas.train(manifests, out, config=config, **_keywords(settings, reading)))


def protocol(
    name: str,
    manifests: list[Path],
    /,
    out: Path,
    seeds: int = 1,
    extra: tuple[str, ...] = (),
    config: Path | None = None,
    settings: Training = _SHOWN,
    reading: Source = SourceSettings(),
) -> None:
    """Trains and tests each fold and seed of a benchmark, and writes its tables. Repeat the command to resume it.

    The papers' protocols take the paper recipe unless another is named.

    Args:
        name: mico, limited-source, few-shot, siw-m, wcs, leave-one-domain-out or leave-one-attack-out.
        manifests: Of the data sets that it needs.
        out: Folder for the runs and the tables.
        seeds: Runs of each fold.
        extra: Domains to add to every fold's source, such as celeba-spoof.
        config: A YAML file of settings. Flags override it.
    """
    results = fas.protocol(
        name, manifests, out, seeds=seeds, extra=extra, config=config, **_keywords(settings, reading)
    )
    if os.environ.get("RANK", "0") == "0":
        print(results.markdown())


def adapt(
    run: Path,
    manifest: Path,
    /,
    out: Path,
    settings: Adapting = _SHOWN_FOR_ADAPTING,
    reading: Source = SourceSettings(),
) -> None:
    """Tunes a trained model on a few labelled samples of a new camera. The first run is left untouched.

    Args:
        run: The run to start from.
        manifest: The samples, of both classes. All are trained on, except those of a dev or test split.
        out: The new run folder.
    """
    print_target(fas.adapt(run, manifest, out, **_keywords(settings, reading)))

"""`fas.train`, `fas.adapt` and `fas.save_run`: from what a user names to a run."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fas.data.dataset import Dataset, open_dataset
from fas.data.identity import remember
from fas.errors import FasError
from fas.files import locked
from fas.models.base import Model
from fas.progress import log
from fas.runs.checkpoint import Checkpoint
from fas.runs.folder import MODEL, STATE
from fas.runs.run import Run
from fas.settings.crop import CropSettings, View
from fas.settings.fields import from_dict
from fas.settings.recipes import ADAPTING, RECIPES, Values, asks_for_tuning, merged, read_config, resolve
from fas.settings.source import SourceSettings
from fas.settings.training import TrainSettings
from fas.training import loop
from fas.training.parts import take_functions
from fas.training.record import read_state
from fas.training.task import Task

Place = str | os.PathLike[str]
Data = Place | Sequence[Place]


@dataclasses.dataclass(frozen=True)
class Request:
    """A caller's keywords, sorted by what reads them."""

    given: Values  # training settings, over those of a configuration file
    functions: dict[str, Any]
    reading: SourceSettings

    @classmethod
    def of(cls, keywords: Mapping[str, Any], config: Place | None = None) -> "Request":
        about_reading = {field.name for field in dataclasses.fields(SourceSettings)}
        reading = {name: value for name, value in keywords.items() if name in about_reading}
        given, functions = take_functions({name: value for name, value in keywords.items() if name not in reading})
        configured = read_config(Path(config)) if config else {}
        if configured.get("steps") == 0 and asks_for_tuning(given):  # an untuned run's own file
            configured |= {"steps": None, "least_people": 0}
        return cls(merged(configured, given), functions, from_dict(SourceSettings, reading))

    def settings(self, earlier: Mapping[str, Any] | None, usual: Mapping[str, Any] | None = None) -> TrainSettings:
        """Work that is resumed keeps the recipe that it began with, whichever is usual now."""
        under = dict(usual or {})
        if earlier and self.given.get("recipe", earlier["recipe"]) == earlier["recipe"]:
            under = {"recipe": earlier["recipe"], "decision": {"clip": earlier["decision"]["clip"]}}
        return resolve(merged(under, self.given))

    def open(self, data: Data, settings: TrainSettings, earlier: Mapping[str, Any] | None = None) -> Dataset:
        """Raw rows are cropped as the earlier work's were, or else as the prepared ones are."""
        places = _places(data)
        if earlier and "crop" in earlier:
            return open_dataset(places, self.reading, from_dict(CropSettings, earlier["crop"]), view="face")
        usual = CropSettings(detector="mtcnn") if settings.recipe == "paper" else CropSettings()  # the papers' own
        if earlier:  # a protocol of format 1, which recorded no crop
            usual = CropSettings(detector="mtcnn", context=0.0)
        return open_dataset(places, self.reading, usual=usual)


def _places(data: Data) -> Sequence[Place]:
    return [data] if isinstance(data, str | os.PathLike) else data


def _earlier_identity(folder: Path) -> dict[str, Any] | None:
    state = read_state(folder)
    return state.progress.identity if state else None


def train(data: Data, out: Place, *, config: Place | None = None, **settings: Any) -> Run:
    """Trains a model into the folder `out`, or resumes it there.

    Args:
        data: a manifest or a folder, prepared or raw; or several.
        config: a YAML file of settings, which the keywords override.
        settings: the flags of `fas train`, such as `recipe="fast"` or `adapter={"bins": 2}`.
            `optimizer`, `schedule` and `augment` also take functions.
    """
    request = Request.of(settings, config)
    earlier = _earlier_identity(Path(out))
    chosen = request.settings(earlier)
    task = Task.from_manifest(request.open(data, chosen, earlier), chosen.target)
    return loop.train(chosen, task, Path(out), request.functions)


def adapt(run: Place, data: Place, out: Place, **settings: Any) -> Run:
    """Tunes a copy of a run on a few labelled samples of a new camera.

    Args:
        settings: the flags of `fas adapt`, such as `steps` and `lr`.
    """
    start = Checkpoint.read(run)
    assert start.path
    if Path(out).resolve().is_relative_to(Path(run).resolve()) or Path(out).resolve() == start.path.resolve().parent:
        raise FasError("--out must lie outside the run that is adapted")
    if not start.weights:
        raise FasError(f"{os.fspath(run)} is a zero-shot model, with no weights to tune")
    request = Request.of(settings)
    earlier = _earlier_identity(Path(out))
    chosen = from_dict(TrainSettings, merged(_adapting(start, earlier), request.given))
    if start.settings.readout:  # tuned adapters would move the features that it was fitted on
        chosen = dataclasses.replace(chosen, steps=0)
        for name in sorted({"steps", "lr", "batch_size"} & set(request.given)):
            log.warning(f"{name} has no effect: this run is adapted by correcting its readout")
    dataset = open_dataset(
        [data], request.reading, start.crop, chosen.view, recrop=not earlier or earlier["recipe"] != "paper"
    )
    task = dataclasses.replace(Task.from_manifest(dataset, None), start=start)
    return loop.train(chosen, task, Path(out), request.functions)


def _adapting(start: Checkpoint, earlier: Mapping[str, Any] | None) -> Values:
    """The model and its view are the first run's. How that was trained, and on which machine, does not carry over."""
    fresh = dataclasses.asdict(TrainSettings())
    values = dataclasses.asdict(start.settings) | ADAPTING
    for name in ("target", "validate_every", "accumulate", "kernels", "precision", "device", "tensorboard"):
        values[name] = fresh[name]
    for name in ("optimizer", "weight_decay", "schedule", "augment"):
        values[name] = fresh[name]
    values["weights"] = start.local_weights()
    if earlier:  # it goes on as it began
        values |= {name: earlier[name] for name in ("recipe", "lr", "batch_size", "selection", "average")}
        if earlier["recipe"] == "paper":  # as only format 1 adapted, and for this long
            values["steps"] = 100
    return values


def save_run(
    model: Model, data: Data, out: Place, *, view: View = "face", threshold: float = 0.5, **reading: Any
) -> Run:
    """Saves a model of `fas.create_model`, trained in your own loop, as a run that every command takes.

    Args:
        data: what it was trained on. The run then crops new frames alike, and knows these ones again.
        view: which crops it was trained on. A prepared manifest's paths are the "face" ones.
        reading: how to read `data`, such as `cropped=True`.
    """
    folder = Path(out)
    if not isinstance(model, Model):
        raise FasError(f"save_run takes a model of fas.create_model, not a {type(model).__name__}")
    if not 0 <= threshold <= 1:
        raise FasError(f"the threshold must be between 0 and 1, not {threshold}")
    if model.readout and not model.readout.is_fitted:
        raise FasError("this model's readout is not fitted, so it would score every face alike")
    if (folder / STATE).exists():
        raise FasError(f"{folder} holds a run of `fas train`. Choose another folder")
    values = dataclasses.asdict(model.settings) | {"recipe": "paper", "view": view}
    if view == "context":
        values["decision"] = RECIPES["default"]["decision"]
    settings = from_dict(TrainSettings, values)
    dataset = open_dataset(_places(data), from_dict(SourceSettings, reading))
    if view == "context" and not dataset.crop.has_context:
        raise FasError("these crops show the face alone, so the model cannot have seen the view 'context'")
    checkpoint = Checkpoint(
        weights={
            name: weight.detach().to("cpu", torch.float32, copy=True) for name, weight in model.trainable().items()
        },
        settings=settings,
        crop=dataset.crop,
        threshold=threshold,
        threshold_source="default" if threshold == 0.5 else "given to save_run",
        step=0,
        fingerprint=model.fingerprint,
        domains=sorted({sample.domain for sample in dataset.samples}),
        chosen_by="the user's own loop",
        seen=remember(dataset.samples),
        path=folder / MODEL,
    )
    _require_rebuildable(model, checkpoint)
    with locked(folder):
        checkpoint.write(folder / MODEL, kind="saved model")
    return Run(folder, checkpoint)


@torch.no_grad()
def _require_rebuildable(model: Model, checkpoint: Checkpoint) -> None:
    """A run holds settings and trainable weights, so any other change to the model would be lost."""
    advice = "A run can hold a changed model only as a method: see fas.register_method"
    encoder = model.encoder
    try:
        rebuilt = checkpoint.build(encoder.kernels, encoder.precision, model.device)
    except FasError as error:
        raise FasError(f"this model cannot be built again from its settings: {error}. {advice}") from error
    images = torch.rand(2, 3, *encoder.image_size, generator=torch.Generator().manual_seed(0)).to(model.device)
    was_training = model.training
    logits = model.eval()(images)
    model.train(was_training)
    if not torch.allclose(logits.float(), rebuilt(images).float(), rtol=0, atol=1e-3):
        raise FasError(f"this model gives other logits than one built again from its settings and weights. {advice}")

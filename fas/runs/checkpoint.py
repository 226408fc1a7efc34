"""A run's model file: the trained weights, and all that is needed to use them as they were trained."""

import base64
import dataclasses
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from fas.errors import FasError
from fas.files import locked, replacing, require_replaceable
from fas.models import build_model
from fas.models.base import Model
from fas.runs.cards import explaining_memory
from fas.runs.folder import BACKBONE, MODEL, STATE, read_tensors, write_tensors
from fas.settings.crop import CropSettings
from fas.settings.fields import from_dict
from fas.settings.recipes import from_format_1
from fas.settings.training import TrainSettings

MAX_SEEN = 90_000_000  # bytes: the digests of over two million frames. safetensors allows a header 100 MB
CALIBRATED = "calibrated"  # begins the source of a threshold that a user set
_NO_LONGER = ", and no longer the one calibrated for "


def set_weights(model: Model, weights: dict[str, Tensor]) -> None:
    expected = {name: parameter.shape for name, parameter in model.trainable().items()}
    if expected != {name: tensor.shape for name, tensor in weights.items()}:
        raise FasError("the stored weights do not fit the model that their settings describe")
    model.load_state_dict(weights, strict=False)


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, Tensor]
    settings: TrainSettings
    crop: CropSettings
    threshold: float
    threshold_source: str
    step: int
    fingerprint: str  # of the backbone
    domains: list[str]  # that it was trained on
    chosen_by: str = "last step"  # or "validation loss", or "the user's own loop"
    adapted: bool = False  # it began as another run's weights
    seen: dict[str, np.ndarray] = field(default_factory=dict)  # what it learned from, as hashes
    path: Path | None = None  # where it was read from

    @property
    def calibrated(self) -> bool:
        return self.threshold_source.startswith(CALIBRATED)

    @property
    def lost_calibration(self) -> str:
        """Names the earlier weights that had a calibration, if these have had none since."""
        return self.threshold_source.partition(_NO_LONGER)[2]

    def without_calibration_of(self, earlier: str) -> "Checkpoint":
        return dataclasses.replace(self, threshold_source=f"{self.threshold_source}{_NO_LONGER}{earlier}")

    def write(self, path: Path, kind: str | None = None) -> None:
        facts = {name: getattr(self, name) for name in _FACTS}
        facts["settings"] = dataclasses.asdict(self.settings)
        facts["crop"] = dataclasses.asdict(self.crop)
        facts["backbone"] = self.settings.backbone_name
        seen = base64.b64encode(safetensors.numpy.save(self.seen)).decode()
        if len(seen) <= MAX_SEEN:  # otherwise the run does not know what it saw, and says so
            facts["seen"] = seen
        write_tensors(path, self.weights, facts, kind)

    @classmethod
    def read(cls, run: str | os.PathLike[str]) -> "Checkpoint":
        """From a run's folder, or from its model file."""
        path = _model_file(Path(run))
        weights, facts = read_tensors(path)
        try:
            if facts["format"] == 1:
                facts = _from_format_1(facts)
            return cls(
                weights=weights,
                settings=from_dict(TrainSettings, facts["settings"]),
                crop=from_dict(CropSettings, facts["crop"]),
                seen=safetensors.numpy.load(base64.b64decode(facts["seen"])) if "seen" in facts else {},
                path=path,
                **{name: facts[name] for name in _FACTS},
            )
        except KeyError as error:
            raise FasError(f"{path} is not a run's {MODEL}: it lacks {error}") from None

    def build(self, kernels: str, precision: str, device: torch.device, weights: str | None = None) -> Model:
        """The model, ready to score. `weights` is a local file of the backbone's."""
        settings = dataclasses.replace(self.settings, weights=weights or self.local_weights())
        # Weights that are made in inference mode cannot be written to outside it, as the first batch's check does.
        with torch.random.fork_rng([]), torch.inference_mode(False), explaining_memory(device):
            model = build_model(settings, kernels, precision, device)
        self.load_into(model)
        return model.eval()

    def local_weights(self) -> str | None:
        """The backbone that was packed with it, or else the file that it was trained with, if this machine has it."""
        if self.path and self.path.with_name(BACKBONE).is_file():
            return str(self.path.with_name(BACKBONE).absolute())
        if self.settings.weights and Path(self.settings.weights).is_file():
            return self.settings.weights
        return None

    def load_into(self, model: Model) -> None:
        if model.fingerprint != self.fingerprint:
            raise FasError(
                f"this run was trained on other weights of {self.settings.backbone_name} "
                f"(fingerprint {self.fingerprint}, not {model.fingerprint}). "
                "Pass the right ones with --weights FILE"
            )
        set_weights(model, self.weights)


_FACTS = ("threshold", "threshold_source", "step", "fingerprint", "domains", "chosen_by", "adapted")


def _model_file(run: Path) -> Path:
    path = run / MODEL if run.is_dir() else run
    if path.is_file():
        return path
    if (run / STATE).exists():
        raise FasError(f"{run} has no model yet. Repeat `fas train` to go on")
    raise FasError(f"{run} is not a run: {MODEL} is missing")


def _from_format_1(facts: dict[str, Any]) -> dict[str, Any]:
    """Format 1 did not record how a calibrated run's checkpoint was chosen, nor whether a run was adapted."""
    chosen_by = {"validation EER": "validation loss", "default": "last step"}.get(facts["threshold_source"], "")
    return facts | {
        "settings": from_format_1(facts["settings"]),
        "crop": facts["crop"] | {"context": 0.0},
        "chosen_by": chosen_by,
        "adapted": False,
    }


def save_threshold(
    checkpoint: Checkpoint, threshold: float, source: str, seen: dict[str, np.ndarray] | None = None
) -> None:
    """Makes it the threshold of the file that `checkpoint` was read from.

    Args:
        source: what it was set for.
        seen: with the samples that chose it.
    """
    assert checkpoint.path
    with locked(checkpoint.path.parent):
        current = Checkpoint.read(checkpoint.path)
        if _contents(current) != _contents(checkpoint):
            raise FasError(
                f"{checkpoint.path} was trained on or calibrated meanwhile, so nothing was saved. Calibrate it again"
            )
        source = source if source.startswith(CALIBRATED) else f"{CALIBRATED}: {source}"
        seen = current.seen if seen is None else seen
        dataclasses.replace(current, threshold=threshold, threshold_source=source, seen=seen).write(checkpoint.path)


def _contents(checkpoint: Checkpoint) -> tuple[object, ...]:
    weights = {name: tensor.numpy().tobytes() for name, tensor in checkpoint.weights.items()}
    return weights, checkpoint.step, checkpoint.threshold


def pack(checkpoint: Checkpoint, folder: Path, backbone: Path | None) -> None:
    """Writes a run that needs no network: the model file, with the backbone's weights beside it."""
    assert checkpoint.path
    sources = {MODEL: checkpoint.path, BACKBONE: backbone}
    with locked(folder):
        for name in sources:
            require_replaceable(folder / name, "packed run")
        for name, source in sources.items():
            if source:
                with replacing(folder / name, "packed run") as partial:
                    shutil.copyfile(source, partial)

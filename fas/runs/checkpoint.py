"""The run folder. Nothing in it is executed on loading, and every file is replaced whole or not at all.

config.yaml         the settings; `--config` reads it       log.jsonl               a line for each step
model.safetensors   the chosen trainable weights            scores-validation.csv   at those weights
state.safetensors   what resuming needs                     scores-target.csv       if there is a target
seen.safetensors    which files it learned from
"""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fas.errors import FasError
from fas.files import read_text, write_file
from fas.models import build_model
from fas.models.base import Model
from fas.settings.crop import CropSettings
from fas.settings.fields import from_dict
from fas.settings.training import TrainSettings

FORMAT = 1
CONFIG, LOG, MODEL, STATE = "config.yaml", "log.jsonl", "model.safetensors", "state.safetensors"
VALIDATION_SCORES, TARGET_SCORES = "scores-validation.csv", "scores-target.csv"


def write_tensors(path: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
    """Each fact is a JSON value in the file's metadata."""
    metadata = {name: json.dumps(value) for name, value in {"format": FORMAT, **facts}.items()}
    write_file(
        path, safetensors.torch.save({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, metadata)
    )


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise FasError(f"{path} is truncated or damaged ({error}). Copy it again") from error
    if not metadata.get("format", "").isdigit():
        raise FasError(f"{path} was not written by fas")
    if int(metadata["format"]) > FORMAT:
        raise FasError(f"{path} has format {metadata['format']}, and this fas reads up to {FORMAT}. Upgrade fas")
    return tensors, {name: json.loads(value) for name, value in metadata.items() if name != "format"}


def set_weights(model: Model, weights: dict[str, Tensor]) -> None:
    if {name: p.shape for name, p in model.trainable().items()} != {name: t.shape for name, t in weights.items()}:
        raise FasError("the stored weights do not fit the model that their settings describe")
    model.load_state_dict(weights, strict=False)


@dataclass(frozen=True)
class Checkpoint:
    """model.safetensors: a trained model, and everything needed to use it as it was trained."""

    weights: dict[str, Tensor]
    settings: TrainSettings
    crop: CropSettings
    threshold: float
    threshold_source: str
    step: int
    fingerprint: str  # of the backbone
    domains: list[str]  # that it was trained on

    def write(self, folder: Path) -> None:
        facts = dataclasses.asdict(dataclasses.replace(self, weights={}))
        del facts["weights"]
        write_tensors(folder / MODEL, self.weights, facts | {"backbone": self.settings.backbone_name})

    @classmethod
    def read(cls, run: Path) -> "Checkpoint":
        path = run / MODEL if run.is_dir() else run
        if not path.is_file():
            started = (run / STATE).exists()
            raise FasError(
                f"{run} has no model yet. Repeat `fas train` to go on"
                if started
                else f"{run} is not a run: {MODEL} is missing"
            )
        weights, facts = read_tensors(path)
        try:
            values = {field.name: facts[field.name] for field in dataclasses.fields(cls) if field.name != "weights"}
        except KeyError as error:
            raise FasError(f"{path} is not a run's {MODEL}: it lacks {error}") from None
        values |= {
            "settings": from_dict(TrainSettings, facts["settings"]),
            "crop": from_dict(CropSettings, facts["crop"]),
        }
        return cls(weights, **values)

    def build(self, kernels: str, precision: str, device: torch.device, weights: str | None = None) -> Model:
        """The model, ready to score. `weights` is a local file of the backbone's."""
        with torch.random.fork_rng([]):
            model = build_model(
                dataclasses.replace(self.settings, weights=weights or self.local_weights()), kernels, precision, device
            )
        self.load_into(model)
        return model.eval()

    def local_weights(self) -> str | None:
        """The file that it was trained with, if this machine has it."""
        return self.settings.weights if self.settings.weights and Path(self.settings.weights).is_file() else None

    def load_into(self, model: Model) -> None:
        if model.fingerprint != self.fingerprint:
            raise FasError(
                f"this run was trained on other weights of {self.settings.backbone_name} "
                f"(fingerprint {self.fingerprint}, not {model.fingerprint}). "
                "Pass the right ones with --weights FILE"
            )
        set_weights(model, self.weights)


def read_log(folder: Path) -> list[dict[str, Any]]:
    """A last line that a crash cut short is left out."""
    return [json.loads(line) for line in read_text(folder / LOG).split("\n")[:-1]] if (folder / LOG).exists() else []

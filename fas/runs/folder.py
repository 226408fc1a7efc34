"""The files of a run. Nothing in them is executed on loading, and each is replaced whole or not at all."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from fas.errors import FasError
from fas.files import PART, read_text, write_file

FORMAT = 2
MODEL = "model.safetensors"  # the chosen trainable weights
STATE = "state.safetensors"  # what resuming needs
BACKBONE = "backbone.safetensors"  # only in a packed run
CONFIG = "config.yaml"
LOG = "log.jsonl"
VALIDATION_SCORES = "scores-validation.csv"
TARGET_SCORES = "scores-target.csv"


def write_tensors(path: Path, tensors: dict[str, Tensor], facts: dict[str, Any], kind: str | None = None) -> None:
    """Each fact is a JSON value in the file's metadata.

    Args:
        kind: as for `write_file`. With None, the caller has read what it replaces, or has found nothing there.
    """
    metadata = {name: json.dumps(value) for name, value in {"format": FORMAT, **facts}.items()}
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_file(path, safetensors.torch.save(dense, metadata), kind or PART, force=kind is None)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the facts with the file's `format` among them."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise FasError(f"{path} is truncated or damaged ({error}). Copy it again") from error
    if not metadata.get("format", "").isdigit():
        raise FasError(f"{path} was not written by fas")
    if int(metadata["format"]) > FORMAT:
        raise FasError(f"{path} has format {metadata['format']}, and this fas reads up to {FORMAT}. Upgrade fas")
    return tensors, {name: json.loads(value) for name, value in metadata.items()}


def read_log(folder: Path) -> list[dict[str, Any]]:
    """A last line that a crash cut short is left out."""
    if not (folder / LOG).exists():
        return []
    whole_lines = read_text(folder / LOG).split("\n")[:-1]
    return [json.loads(line) for line in whole_lines]

"""What a run learned from, for `fas.data.identity` to check new data against."""

import contextlib

import numpy as np

from fas.data.identity import Record, remember_paths
from fas.errors import FasError
from fas.runs.checkpoint import Checkpoint
from fas.runs.folder import VALIDATION_SCORES, read_tensors
from fas.tables import read_table

SEEN = "seen.safetensors"  # of format 1: hashes of the training files' paths


def read_seen(checkpoint: Checkpoint) -> Record:
    """Empty if nothing is known. Format 1 kept the little that it knew beside the model file."""
    if checkpoint.seen or not checkpoint.path:
        return checkpoint.seen
    folder = checkpoint.path.resolve().parent
    if not (folder / SEEN).is_file():
        return {}
    hashes: np.ndarray = read_tensors(folder / SEEN)[0]["hashes"].numpy()
    validated: list[str] = []
    with contextlib.suppress(FasError):  # a run without validation has no such file
        validated = read_table(folder / VALIDATION_SCORES, ["source"]).column("source")
    return remember_paths(hashes, validated)

"""Which files a run was trained on, as hashes of their paths, so that later commands can tell them apart."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from fas.data.samples import Sample
from fas.runs.checkpoint import read_tensors, write_tensors

SEEN = "seen.safetensors"


def _hash(sample: Sample) -> int:
    return int.from_bytes(hashlib.blake2b(sample.origin.encode(), digest_size=7).digest())


def read_seen(run: Path) -> frozenset[int]:
    return frozenset(read_tensors(run / SEEN)[0]["hashes"].tolist() if (run / SEEN).is_file() else ())


def write_seen(run: Path, samples: Iterable[Sample], earlier: frozenset[int]) -> None:
    write_tensors(run / SEEN, {"hashes": torch.tensor(sorted(earlier.union(map(_hash, samples))))}, {})


def trained_on(run: Path) -> Callable[[Sample], bool]:
    hashes = read_seen(run)
    return lambda sample: _hash(sample) in hashes

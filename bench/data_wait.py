"""How long training from files waits for its batches."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from models import ours
from report import Row, options, publish
from timing import wait

from fas.data.manifest import read_manifest
from fas.data.simulate import write_simulated_data
from fas.memory import keep_freed_memory
from fas.runs.scoring import default_workers
from fas.settings.training import TrainSettings
from fas.training.batches import Sampler
from fas.training.resident import resident_batches
from fas.training.step import Step

WARM_UP = 4  # steps


def waiting(folder: Path, device: torch.device) -> Iterator[Row]:
    sampler = Sampler(read_manifest(write_simulated_data(folder / "frames")), TrainSettings(batch_size=16))
    for name, steps in (("tiny", 20), ("base", 4)):
        step = Step(ours(name, device), sampler.layout, lr=1e-4)
        job = range(WARM_UP + steps), (224, 224), default_workers(device)
        batches = resident_batches(sampler, *job, device) if device.type == "cuda" else sampler.batches(*job, pin=False)
        for _ in range(WARM_UP):
            step(next(batches))
        waited, start = 0.0, time.perf_counter()
        for _ in range(steps):
            waited -= time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter()
            step(batch)
            wait(device)
        total = time.perf_counter() - start
        yield {"model": name, "steps": steps, "s": total, "% waiting": 100 * waited / total}


if __name__ == "__main__":
    given = options(__doc__).parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        publish("data_wait", list(waiting(Path(scratch), given.device)), given)

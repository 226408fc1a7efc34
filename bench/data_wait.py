"""How long training from files waits for its batches."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from models import MODELS, ours
from report import Row, options, publish
from timing import alone, wait

from fas.data.manifest import read_manifest
from fas.data.simulate import write_simulated_data
from fas.memory import keep_freed_memory
from fas.runs.scoring import default_workers
from fas.settings.training import TrainSettings
from fas.training.batches import Sampler
from fas.training.resident import resident_batches
from fas.training.step import Step

WARM_UP = 4  # steps


def waiting(folder: Path, given: argparse.Namespace) -> Iterator[Row]:
    device = given.device
    sampler = Sampler(read_manifest(write_simulated_data(folder / "frames")), TrainSettings(batch_size=16))
    for name in given.models:
        steps = 4 if device.type == "cpu" and name != "tiny" else 20
        step = Step(ours(name, given), sampler.layout, lr=1e-4)
        job = range(WARM_UP + steps), (MODELS[name].side,) * 2, default_workers(device)
        batches = resident_batches(sampler, *job, device) if device.type == "cuda" else sampler.batches(*job, pin=False)
        for _ in range(WARM_UP):
            step(next(batches))
        with alone():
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
    parser = options(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["tiny", "base"])
    parser.set_defaults(random=True)
    arguments = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        publish("data_wait", list(waiting(Path(scratch), arguments)), arguments)

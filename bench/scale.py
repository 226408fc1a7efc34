"""Time and memory of the data side at a usual size and at ten times that, and how long training waits for it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from models import ours
from report import Row, options, publish
from timing import wait

from fas.data.batches import Sampler
from fas.data.manifest import read_manifest
from fas.data.simulate import write_simulated_data
from fas.data.video import write_video
from fas.memory import keep_freed_memory
from fas.models.base import StyleLayout
from fas.settings import TrainSettings
from fas.training.scoring import default_workers
from fas.training.step import EAGER_STEPS, Step

# The child reports its own peak, since one read from outside would start at this process's.
PEAK = "import re, sys; print(re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1])"
COMMAND = "import sys, fas.cli; assert fas.cli.main(sys.argv[1:]) == 0"
SPLIT = """import sys, pathlib
from fas.data import manifest, splits
splits.split_source(manifest.read_manifest(pathlib.Path(sys.argv[1])), 0.2, 0)"""


def process(job: str, size: int, code: str, *arguments: object) -> Row:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\n{PEAK}", *map(str, arguments)], capture_output=True, check=True
    )
    return {"job": job, "size": size, "s": time.perf_counter() - start, "peak MiB": int(done.stdout.split()[-1]) / 1024}


def tables(folder: Path, rows: int) -> Iterator[Row]:
    def write(count: int) -> Path:
        with (path := folder / "table.csv").open("w") as file:
            file.write("path,label,domain,video,subject,attack_type,score\n")
            for i, value in enumerate(np.random.default_rng(0).random(count).tolist()):
                label, kind = ("attack", f"type{i // 10 % 7}") if i // 10 % 3 else ("bonafide", "")
                file.write(f"frames/{i}.png,{label},d{i // 60 % 4},v{i // 10},s{i // 60},{kind},{value}\n")
        return path

    for count in (100_000, 1_000_000):
        path = write(count)
        for level in ("frame", "video"):
            yield process(
                f"fas metrics by {level}, scores", count, COMMAND, "metrics", path, "--level", level, "--resamples", 0
            )
    for count in (rows, 10 * rows):
        yield process("read and split a manifest, rows", count, SPLIT, write(count))


def videos(folder: Path) -> Iterator[Row]:
    from media import frames

    write_video(first := folder / "clip.mp4", frames(320, 240, 30), 30)
    for count in (20, 200):
        (clips := folder / f"{count}/live").mkdir(parents=True)
        for i in range(count):
            os.link(first, clips / f"{i}.mp4")
        yield process("fas prepare, videos", count, COMMAND, "prepare", clips.parent, "--out", folder / f"out-{count}")


def waiting(folder: Path, device: torch.device) -> Iterator[Row]:
    sampler = Sampler(read_manifest(write_simulated_data(folder / "frames")), TrainSettings(batch_size=16))
    for name, steps in (("tiny", 20), ("base", 4)):
        step = Step(ours(name, device), sampler.labels, StyleLayout(4, sampler.each), lr=1e-4)
        batches = sampler.batches(
            range(EAGER_STEPS + 1 + steps), (224, 224), default_workers(device), device.type == "cuda"
        )
        for _ in range(EAGER_STEPS + 1):
            step(next(batches))
        waited, start = 0.0, time.perf_counter()
        for _ in range(steps):
            waited -= time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter()
            step(batch)
            wait(device)
        total = time.perf_counter() - start
        yield {
            "job": f"training ViT-{name} from files, steps",
            "size": steps,
            "s": total,
            "% waiting": 100 * waited / total,
        }


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--rows", type=int, default=600_000, help="of the smaller manifest; CelebA-Spoof has this many")
    given = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        publish("scale", [*tables(root, given.rows), *videos(root), *waiting(root, given.device)], given)

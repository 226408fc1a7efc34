"""What each recipe costs on real frames: its commands as whole processes, and its verdicts from Python."""

import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from commands import COMMAND, process
from report import Row, options, publish
from timing import Job, race

import fas
from fas.data.manifest import read_manifest
from fas.media.clips import evenly_spaced
from fas.memory import keep_freed_memory
from fas.models.precision import has_int8
from fas.runs.checkpoint import Checkpoint
from fas.runs.detector import Detector

RECIPES = ("default", "fast")
FRAMES = 32
CROPS = 16
CPU = torch.device("cpu")


def predictions(runs: dict[str, Path], frames: list[str]) -> Iterator[Row]:
    jobs: dict[tuple[str, int], Job] = {}
    for (recipe, run), precision in itertools.product(runs.items(), ["auto", "int8"] if has_int8() else ["auto"]):
        detector = fas.load(run, precision=precision, device="cpu")
        model = Checkpoint.read(run).build("auto", precision, CPU).eval()
        crops = torch.rand(CROPS, 3, *model.encoder.image_size)
        name = f"{recipe}, {precision}"
        jobs[f"predict, {name}", len(frames)] = functools.partial(_one_by_one, detector, frames)
        jobs[f"predict_many, {name}", len(frames)] = functools.partial(_together, detector, frames)
        jobs[f"the model alone, {name}", CROPS] = torch.no_grad()(functools.partial(model, crops))
    for (job, size), seconds in race(jobs, CPU, rounds=3).items():
        yield {"job": job, "size": size, "ms each": 1e3 * seconds / size}


def _one_by_one(detector: Detector, frames: list[str]) -> None:
    for frame in frames:
        detector.predict(frame)


def _together(detector: Detector, frames: list[str]) -> None:
    list(detector.predict_many(frames))


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("manifest", type=Path, help="of whole frames")
    given = parser.parse_args()
    keep_freed_memory()
    paths = [sample.path for sample in read_manifest(given.manifest)]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        trained = {recipe: Path(scratch, recipe) for recipe in RECIPES}
        rows = [process("prepare", len(paths), COMMAND, "prepare", given.manifest, "--out", data)]
        for recipe, out in trained.items():
            rows.append(
                process(f"train, {recipe}", len(paths), COMMAND, "train", data, "--out", out, "--recipe", recipe)
            )
        rows += predictions(trained, [paths[i] for i in evenly_spaced(len(paths), FRAMES)])
    publish("recipes", rows, given)

"""Error rates on cameras that a model never saw, through `fas.train` and `predict` on raw frames.

A frame in which the detector finds no face is counted apart. Of the rest, any verdict but bonafide is a rejection.
Runs and verdicts are kept in the work folder, so repeating the command resumes it, and several can share the rows.
"""

import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from report import Row, options, publish

import fas
from fas.data.manifest import read_manifest
from fas.data.samples import Sample, as_columns
from fas.faces.boxes import NO_FACE
from fas.faces.finding import look_at
from fas.files import locked, write_file
from fas.labels import ATTACK
from fas.media.clips import evenly_spaced
from fas.media.stills import read_image
from fas.memory import keep_freed_memory
from fas.settings.crop import CropSettings
from fas.tables import write_table

CLOSE_UP = 1.3  # face boxes


@dataclass(frozen=True)
class Experiment:
    settings: dict[str, Any] = field(default_factory=dict)
    on_one_camera: bool = False  # trained on one and tested on the others, and not the other way round
    precision: str = "auto"  # of training; every run is tested in the default one


_TUNED = {"recipe": "fast", "steps": 60}
_OWN_HEAD = _TUNED | {"readout": False}
EXPERIMENTS = {
    "default": Experiment(),
    "default-one-camera": Experiment(on_one_camera=True),
    "default-tuned": Experiment({"steps": 60}),
    "fast": Experiment({"recipe": "fast"}),
    "paper": Experiment({"recipe": "paper"}),
    "paper-shortened": Experiment({"recipe": "paper", "steps": 60, "batch_size": 8, "lr": 3e-4, "validate_every": 20}),
    "fast-tuned": Experiment(_TUNED),
    "fast-tuned-int8": Experiment(_TUNED, precision="int8"),
    "s-adapter": Experiment(_OWN_HEAD),
    "s-adapter-int8": Experiment(_OWN_HEAD, precision="int8"),
    "s-adapter-without-histogram": Experiment(_OWN_HEAD | {"adapter": {"kind": "no-histogram"}}),
    "s-adapter-without-tsr": Experiment(_OWN_HEAD | {"style_weight": 0}),
    "s-cptl": Experiment(_OWN_HEAD | {"method": "s-cptl"}),
    "combined": Experiment(_OWN_HEAD | {"method": "combined"}),
}


def close_ups(frames: list[Sample], folder: Path) -> list[Sample]:
    """Each frame, cut to a square around its largest face."""
    listed = folder / "close-ups.csv"
    with locked(folder, wait=True):
        if not listed.exists():
            write_table(listed, as_columns(list(_cut_close(frames, folder))))
    return read_manifest(listed)


def _cut_close(frames: list[Sample], folder: Path) -> Iterator[Sample]:
    for number, frame in enumerate(frames):
        picture = read_image(frame.path)
        for face in look_at(picture, CropSettings(), views=()).faces[:1]:
            left, top, right, bottom = face.box
            x, y = (left + right) / 2, (top + bottom) / 2
            reach = CLOSE_UP * max(right - left, bottom - top) / 2
            square = max(0, x - reach), max(0, y - reach), min(picture.width, x + reach), min(picture.height, y + reach)
            path = folder.resolve() / f"{number}.png"
            picture.crop(square).save(path, compress_level=1)
            yield Sample(str(path), frame.label, frame.domain)


def thinned(frames: list[Sample], most: int | None) -> list[Sample]:
    """At most so many evenly spaced frames of each camera and class."""
    cells: dict[tuple[str, int], list[Sample]] = {}
    for frame in frames:
        cells.setdefault((frame.domain, frame.label), []).append(frame)
    return [cell[i] for cell in cells.values() for i in evenly_spaced(len(cell), most or len(cell))]


def judge(run: Path, tests: dict[str, list[Sample]]) -> dict[str, list[dict[str, Any]]]:
    detector = fas.load(run)
    return {
        name: [
            {"camera": frame.domain, "label": frame.label, "verdict": found.verdict, "score": found.score}
            | {"faceless": found.reason == NO_FACE}
            for frame, found in zip(frames, detector.predict_many(frame.path for frame in frames), strict=True)
        ]
        for name, frames in tests.items()
    }


def rates(verdicts: list[dict[str, Any]]) -> Row:
    """In percent, as the mean over cameras."""
    wrong: dict[tuple[int, str], list[bool]] = {}
    for each in verdicts:
        if not each["faceless"]:
            accepted = each["verdict"] == "bonafide"
            wrong.setdefault((each["label"], each["camera"]), []).append(accepted == (each["label"] == ATTACK))
    bpcer, apcer = (
        100 * statistics.mean(statistics.mean(flags) for key, flags in wrong.items() if key[0] == label)
        for label in (0, 1)
    )
    faceless = sum(each["faceless"] for each in verdicts)
    return {"HTER": (apcer + bpcer) / 2, "APCER": apcer, "BPCER": bpcer, "frames": len(verdicts), "faceless": faceless}


def measure(name: str, camera: str, seed: int, work: Path, tests: dict[str, list[Sample]]) -> Row:
    experiment = EXPERIMENTS[name]
    folder = work / name / f"{camera}-seed-{seed}"
    judged = folder / f"verdicts-{'-'.join(str(len(frames)) for frames in tests.values())}.json"
    with locked(folder, wait=True):
        if not judged.exists():
            crops = read_manifest(work / "data/manifest.csv")
            source = [crop for crop in crops if (crop.domain == camera) == experiment.on_one_camera]
            write_table(folder / "source.csv", as_columns(source))
            settings: dict[str, Any] = experiment.settings | {"seed": seed, "precision": experiment.precision}
            run = fas.train(folder / "source.csv", folder / "run", **settings)
            unseen = {
                test: [frame for frame in frames if (frame.domain == camera) != experiment.on_one_camera]
                for test, frames in tests.items()
            }
            write_file(judged, json.dumps(judge(run.folder, unseen)))
    verdicts = json.loads(judged.read_text())
    close = {f"close-up {key}": value for key, value in rates(verdicts["close-up"]).items() if key != "HTER"}
    return {"experiment": name, "camera": camera, "seed": seed, **rates(verdicts["whole"]), **close}


def summary(name: str, rows: list[Row]) -> Row:
    def means(column: str, by: str) -> list[float]:
        keys = dict.fromkeys(row[by] for row in rows)
        return [statistics.mean(row[column] for row in rows if row[by] == key) for key in keys]

    by_seed = means("HTER", "seed")
    found = {"experiment": name, "seeds": len(by_seed), "mean HTER": statistics.mean(by_seed)}
    found |= {"best seed": min(by_seed), "worst seed": max(by_seed), "worst camera": max(means("HTER", "camera"))}
    for column in ("APCER", "BPCER", "close-up APCER", "close-up BPCER"):
        found[column] = statistics.mean(row[column] for row in rows)
    return found


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("manifest", type=Path, help="of whole frames, with a domain for each camera")
    parser.add_argument("--root", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="for crops and runs, which show people")
    parser.add_argument(
        "--rows", nargs="+", default=["default", "fast"], help=f"NAME or NAME:SEEDS, of {[*EXPERIMENTS]}"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--most", type=int, help="test so many frames of each camera and class, not all")
    parser.add_argument("--most-close-ups", type=int, help="the same for close-ups")
    parser.add_argument("--name", default="accuracy", help="of the result files")
    given = parser.parse_args()
    keep_freed_memory()

    frames = read_manifest(given.manifest, given.root)
    fas.prepare(given.manifest, given.work / "data", root=given.root)
    close = close_ups(frames, given.work / "close-ups")
    tests = {"whole": thinned(frames, given.most), "close-up": thinned(close, given.most_close_ups)}
    cameras = sorted({frame.domain for frame in frames})
    rows: dict[str, list[Row]] = {}
    for asked in given.rows:
        name, _, seeds = asked.partition(":")
        rows[name] = [
            measure(name, camera, seed, given.work, tests)
            for seed in range(int(seeds or given.seeds))
            for camera in cameras
        ]
    publish(f"{given.name}_by_camera", [row for each in rows.values() for row in each], given)
    publish(given.name, [summary(name, each) for name, each in rows.items()], given)


if __name__ == "__main__":
    main()

"""Does an exported file give the run's verdicts? On a manifest of whole frames, in each precision and runtime.

    python bench/agreement.py RUN frames.csv [--every 10]

The reference is `predict` with its defaults. Each file gets the frame as Pillow reads it, and no code of fas.
HTER leaves out the frames with no face, and counts any other verdict but bona fide as a rejection.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from report import Row, options, publish

import fas
from fas.data.manifest import read_manifest
from fas.faces.boxes import NO_FACE
from fas.faces.runtime import open_session
from fas.labels import ATTACK
from fas.runs.pipeline import REASONS
from fas.threads import cpu_count

VERDICTS = {0: "bonafide", 1: "attack", -1: "no_face"}
RUNTIMES = ("onnxruntime", "openvino", "openvino-defaults")

Outcome = tuple[str, str]  # a verdict and its reason


def runtime(name: str, file: Path) -> Callable[[np.ndarray], list[np.ndarray]]:
    """From a frame to the outputs `verdict` and `reason`."""
    if name == "onnxruntime":
        session = open_session(file, cpu_count())
        return lambda image: session.run(["verdict", "reason"], {"image": image})
    os.environ["CI"] = "true"  # turns OpenVINO's telemetry off
    import openvino

    model = openvino.Core().compile_model(
        file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"} if name == "openvino" else {}
    )

    def run(image: np.ndarray) -> list[np.ndarray]:
        outputs = model(image)
        return [outputs["verdict"], outputs["reason"]]

    return run


def outcomes(name: str, file: Path, paths: list[str]) -> Iterator[Outcome]:
    run = runtime(name, file)
    for path in paths:
        verdict, reason = run(np.array(ImageOps.exif_transpose(Image.open(path)).convert("RGB")))
        yield VERDICTS[int(verdict)], REASONS[int(reason)]


def row(name: str, found: list[Outcome], expected: list[Outcome], is_attack: np.ndarray) -> Row:
    same = sum(ours[0] == theirs[0] for ours, theirs in zip(expected, found, strict=True))
    accepted = np.array([verdict == "bonafide" for verdict, _ in found])
    has_face = np.array([reason != NO_FACE for _, reason in found])
    hter = (accepted[has_face & is_attack].mean() + (~accepted)[has_face & ~is_attack].mean()) / 2
    return {
        "run": name,
        "frames": len(found),
        "other verdicts": len(found) - same,
        "agreement %": f"{100 * same / len(found):.2f}",
        "HTER %": 100 * float(hter),
    }


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take one frame in this many")
    parser.add_argument("--precisions", nargs="+", choices=("fp32", "int8"), default=("fp32", "int8"))
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=RUNTIMES[:2])
    given = parser.parse_args()

    samples = read_manifest(given.manifest)[:: given.every]
    paths = [sample.path for sample in samples]
    is_attack = np.array([sample.label == ATTACK for sample in samples])
    predictions = fas.load(given.run, device=str(given.device)).predict_many(paths)
    expected: list[Outcome] = [(each.verdict, each.reason or "") for each in predictions]
    rows = [row("fas predict", expected, expected, is_attack)]
    with tempfile.TemporaryDirectory() as scratch:
        for precision in given.precisions:
            file = fas.export(given.run, Path(scratch, "model.onnx"), precision=precision).path
            for name in given.runtimes:
                rows.append(row(f"{name}, {precision}", list(outcomes(name, file, paths)), expected, is_attack))
    publish("agreement", rows, given)

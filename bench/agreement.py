"""Does an exported file give the run's verdicts? On a manifest of whole frames, in each precision and runtime.

    python bench/agreement.py RUN frames.csv [--every 10] [--name default]

The reference is `predict` with its defaults. Each file gets the frame as Pillow reads it, and no code of fas.
HTER leaves out the frames with no face, and counts any other verdict but bona fide as a rejection.
`score gap` is the difference from the reference's score, in the frames that both judge.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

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

OUTPUTS = ["verdict", "reason", "score"]


class Outcome(NamedTuple):
    verdict: str
    reason: str
    score: float | None


def runtime(name: str, file: Path) -> Callable[[np.ndarray], list[np.ndarray]]:
    """From a frame to the OUTPUTS."""
    if name == "onnxruntime":
        session = open_session(file, cpu_count())
        return lambda image: session.run(OUTPUTS, {"image": image})
    os.environ["CI"] = "true"  # turns OpenVINO's telemetry off
    import openvino

    model = openvino.Core().compile_model(
        file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"} if name == "openvino" else {}
    )

    def run(image: np.ndarray) -> list[np.ndarray]:
        outputs = model(image)
        return [outputs[name] for name in OUTPUTS]

    return run


def outcomes(name: str, file: Path, paths: list[str]) -> Iterator[Outcome]:
    run = runtime(name, file)
    for path in paths:
        verdict, reason, score = run(np.array(ImageOps.exif_transpose(Image.open(path)).convert("RGB")))
        yield Outcome(VERDICTS[int(verdict)], REASONS[int(reason)], float(score) if verdict >= 0 else None)


def row(name: str, found: list[Outcome], expected: list[Outcome], is_attack: np.ndarray) -> Row:
    pairs = list(zip(expected, found, strict=True))
    same = sum(ours.verdict == theirs.verdict for ours, theirs in pairs)
    gaps = [
        abs(ours.score - theirs.score) for ours, theirs in pairs if ours.score is not None and theirs.score is not None
    ]
    accepted = np.array([each.verdict == "bonafide" for each in found])
    has_face = np.array([each.reason != NO_FACE for each in found])
    hter = (accepted[has_face & is_attack].mean() + (~accepted)[has_face & ~is_attack].mean()) / 2
    return {
        "run": name,
        "frames": len(found),
        "other verdicts": len(found) - same,
        "agreement %": f"{100 * same / len(found):.2f}",
        "HTER %": 100 * float(hter),
        "mean score gap": float(np.mean(gaps)),
        "largest score gap": max(gaps),
    }


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take one frame in this many")
    parser.add_argument("--precisions", nargs="+", choices=("fp32", "int8"), default=("fp32", "int8"))
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=RUNTIMES[:2])
    parser.add_argument("--name", default="default", help="of the run, for the table's file")
    given = parser.parse_args()

    samples = read_manifest(given.manifest)[:: given.every]
    paths = [sample.path for sample in samples]
    is_attack = np.array([sample.label == ATTACK for sample in samples])
    predictions = fas.load(given.run, device=str(given.device)).predict_many(paths)
    expected = [Outcome(each.verdict, each.reason or "", each.score) for each in predictions]
    rows = [row("fas predict", expected, expected, is_attack)]
    with tempfile.TemporaryDirectory() as scratch:
        for precision in given.precisions:
            file = fas.export(given.run, Path(scratch, "model.onnx"), precision=precision).path
            for name in given.runtimes:
                rows.append(row(f"{name}, {precision}", list(outcomes(name, file, paths)), expected, is_attack))
    publish(f"agreement_{given.name}", rows, given)

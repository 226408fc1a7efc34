"""A run as one ONNX file of standard operators, which needs nothing of this package."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import torch
from PIL import Image

from fas.backbones.loading import weights_file
from fas.errors import FasError, require_choice
from fas.faces.detectors import DETECTORS
from fas.faces.graph import Value
from fas.faces.runtime import open_session
from fas.files import replacing, require_distinct, require_replaceable
from fas.media.stills import Still, model_input
from fas.runs import pipeline
from fas.runs.checkpoint import Checkpoint
from fas.runs.checkpoint import pack as write_packed
from fas.runs.file_scorer import FORMAT, FileScorer
from fas.runs.halving import halved
from fas.runs.quantising import quantised
from fas.runs.run_scorer import RunScorer
from fas.runs.scoring import margins
from fas.runs.tracing import traced
from fas.threads import cpu_count

KIND = "ONNX model"
TOLERANCES = {"fp32": 2e-3, "int8": 1.0}  # of the margin between the two logits
MAX_BYTES = 2**31 - 2**24  # of weights: a protocol buffer holds 2 GB


@dataclass(frozen=True)
class Exported(os.PathLike[str]):
    """What `export` wrote. It goes wherever a path does."""

    path: Path
    gap: float = 0.0  # the largest difference from PyTorch's margins that the check found

    def __fspath__(self) -> str:
        return str(self.path)


def export(
    run: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    precision: Literal["fp32", "int8"] = "fp32",
    crops_only: bool = False,
    pack: bool = False,
    weights: str | os.PathLike[str] | None = None,
) -> Exported:
    """Writes the file only if onnxruntime agrees with PyTorch on a test picture. The keywords are the command's flags.

    Args:
        crops_only: the model alone, for crops from your own detector.
        pack: instead of ONNX, write a folder with the run and its backbone, which needs no network.
        weights: a local file of the backbone's weights, instead of a download.
    """
    require_choice("precision", precision, TOLERANCES)
    checkpoint, path = Checkpoint.read(run), Path(file)
    backbone = os.fspath(weights) if weights else None
    require_distinct(path, Path(run), *(Path(each) for each in (checkpoint.path, backbone) if each))
    if pack:
        if crops_only or precision != "fp32":
            raise FasError("--pack writes a run as it is, so it takes neither --crops-only nor --precision")
        return _pack(checkpoint, path, backbone)

    require_replaceable(path, KIND)
    scorer = RunScorer(checkpoint, "reference", "fp32", "cpu", backbone)
    content = _serialised(scorer, precision, crops_only)
    with replacing(path, KIND) as partial:
        partial.write_bytes(content)
        del content
        gap = _crops_gap(scorer, partial) if crops_only else _pipeline_gap(scorer, partial)
        if not gap <= TOLERANCES[precision]:
            raise FasError(f"onnxruntime's logits differ from PyTorch's by {gap:.2g}, so nothing was written")
    return Exported(path, gap)


def _pack(checkpoint: Checkpoint, folder: Path, weights: str | None) -> Exported:
    checkpoint.build("reference", "fp32", torch.device("cpu"), weights)  # refuses another backbone's weights
    backbone = weights_file(dataclasses.replace(checkpoint.settings, weights=weights or checkpoint.local_weights()))
    if backbone and not backbone.endswith(".safetensors"):
        raise FasError(
            f"a run is packed with a .safetensors file, and its backbone is {backbone}. Pass one as --weights"
        )
    write_packed(checkpoint, folder, Path(backbone) if backbone else None)
    return Exported(folder)


def _serialised(scorer: RunScorer, precision: str, crops_only: bool) -> bytes:
    model, view = scorer.model.requires_grad_(False), scorer.checkpoint.settings.view
    size = model.encoder.image_size
    if sum(parameter.numel() for parameter in model.parameters()) * (1 if precision == "int8" else 4) > MAX_BYTES:
        raise FasError("this model is past the 2 GB that an ONNX file holds. With --precision int8 it is a quarter")

    def network(image: Value) -> Value:
        logits = traced(model, torch.zeros(1, 3, *size, dtype=torch.float32), image)
        return quantised(logits, image) if precision == "int8" else halved(logits, image)

    if crops_only:
        graph = pipeline.crops_alone(network, size, _crops_input(scorer))
        facts = _crops_facts(scorer)
    else:
        graph = pipeline.whole_pipeline(network, size, scorer.crop, view, scorer.rules, scorer.threshold)
        facts = _pipeline_facts(scorer)
    onnx.helper.set_model_props(graph, facts | _run_facts(scorer.checkpoint) | {"precision": precision})
    return graph.SerializeToString()


def _run_facts(checkpoint: Checkpoint) -> dict[str, str]:
    settings = checkpoint.settings
    return {
        "format": str(FORMAT),
        "threshold": repr(checkpoint.threshold),
        "crop": json.dumps(dataclasses.asdict(checkpoint.crop)),
        "view": settings.view,
        "rules": json.dumps(dataclasses.asdict(settings.decision)),
        "method": settings.method,
        "backbone": settings.backbone_name,
    }


def _pipeline_facts(scorer: RunScorer) -> dict[str, str]:
    return {
        "input": "image: uint8 [height, width, 3], a whole upright frame in RGB order",
        "output": "verdict: 0 bona fide, 1 attack, -1 no face. score: the probability of attack. "
        "box: left, top, right, bottom. reason: an index into reasons. face_*: for each face, the largest first",
        "reasons": json.dumps(pipeline.REASONS),
        "least_side": json.dumps(DETECTORS[scorer.crop.detector].least_side),
    }


def _shows_context(scorer: RunScorer) -> bool:
    return scorer.checkpoint.settings.view == "context" and scorer.crop.has_context


def _crops_input(scorer: RunScorer) -> str:
    """Another name for another crop, so that code which cuts tight ones fails instead of scoring them."""
    return "context_images" if _shows_context(scorer) else "images"


def _crops_facts(scorer: RunScorer) -> dict[str, str]:
    height, width = scorer.model.encoder.image_size
    region = "the detector's box, grown by margin times its size on each side"
    if _shows_context(scorer):
        region = "a square of context times the box's longer side, around the box's centre"
    return {
        "input": f"{_crops_input(scorer)}: float32 [batch, 3, {height}, {width}], in RGB order with values in [0, 1]",
        "output": "score: the probability of attack. logits: bona fide, then attack",
        "decision": "attack if score >= threshold. The rules for close-ups and for several faces are left to you",
        "cropping": f"{region}, cut to the frame, resized bilinearly with antialiasing",
    }


def _test_pictures() -> list[Image.Image]:
    """A face with room around it, and a close-up."""
    from skimage.data import astronaut

    whole = Image.fromarray(astronaut())
    return [whole, whole.crop((140, 30, 310, 200))]


def _pipeline_gap(scorer: RunScorer, path: Path) -> float:
    exported, gaps = FileScorer(path, cpu_count()), [0.0]
    for picture in _test_pictures():
        ours, theirs = (each.look(Still("the test picture", picture)).faces for each in (scorer, exported))
        if [face.box for face in ours] != [face.box for face in theirs]:
            raise FasError("the exported file finds other faces than the run does, so nothing was written")
        gaps += np.abs(np.subtract(scorer.margins(ours), exported.margins(theirs))).tolist()
    return float(np.max(gaps))


def _crops_gap(scorer: RunScorer, path: Path) -> float:
    crops = np.stack([model_input(picture, scorer.model.encoder.image_size) for picture in _test_pictures()])
    images = crops.transpose(0, 3, 1, 2).astype(np.float32) / 255
    (logits,) = open_session(path, cpu_count()).run(["logits"], {_crops_input(scorer): images})
    return float(np.abs(logits[:, 1] - logits[:, 0] - margins(scorer.model, torch.from_numpy(crops))).max())

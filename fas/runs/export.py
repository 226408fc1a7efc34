"""A run as one ONNX file of standard operators, which needs nothing of this package."""

import dataclasses
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fas.errors import FasError, requiring_extra
from fas.files import write_file
from fas.models.base import Model
from fas.runs.checkpoint import Checkpoint

OPSET = 18
TOLERANCE = 2e-3  # of a logit


class _Scorer(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(images)
        return logits.softmax(1)[:, 1], logits


def export(checkpoint: Checkpoint, path: Path, weights: str | None = None) -> float:
    """Writes the file only if onnxruntime agrees with PyTorch at two batch sizes. Returns the largest gap."""
    with requiring_extra("onnx", "Export"):
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    scorer = _Scorer(checkpoint.build("reference", "fp32", torch.device("cpu"), weights)).eval().requires_grad_(False)
    height, width = scorer.model.encoder.image_size
    coarse = torch.rand(4, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    images = F.interpolate(coarse, (height, width), mode="bilinear")

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            scorer,
            (images[:2],),
            input_names=["images"],
            output_names=["score", "logits"],
            opset_version=OPSET,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which name the exporter's own folders
    program.model.metadata_props.update(
        {
            "input": f"images: float32 [batch, 3, {height}, {width}], a face crop in RGB order with values in [0, 1]",
            "output": "score: the probability of attack. logits: bona fide, then attack",
            "threshold": repr(checkpoint.threshold),
            "decision": "attack if score >= threshold",
            "crop": json.dumps(dataclasses.asdict(checkpoint.crop)),
            "cropping": "the detector's box, grown by margin times its size on each side, "
            "cut to the frame, resized bilinearly with antialiasing",
            "method": checkpoint.settings.method,
            "backbone": checkpoint.settings.backbone_name,
        }
    )
    content = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        gaps = [
            np.abs(session.run(["logits"], {"images": part.numpy()})[0] - scorer(part)[1].numpy()).max()
            for part in images.split([1, 3])
        ]
    if not (gap := float(np.max(gaps))) <= TOLERANCE:
        raise FasError(f"onnxruntime's logits differ from PyTorch's by {gap:.2g}, so nothing was written")
    write_file(path, content)
    return gap

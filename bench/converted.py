"""A plain model as files for OpenVINO and onnxruntime, in floats and in 8 bits. Files that exist are kept."""

import warnings
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
from models import MODELS, Case, photographs
from plain import PlainVit
from runtimes import quantise_for_onnxruntime, quantise_for_openvino
from torch import Tensor

from fas.faces.graph import FLOAT, Port, build, placeholder
from fas.runs.tracing import traced

CALIBRATION_IMAGES = 16


class Files(NamedTuple):
    openvino: Path
    openvino_int8: Path
    onnx: Path
    onnx_int8: Path


def convert(plain: PlainVit, case: Case, work: Path, random: bool) -> Files:
    folder = work / ("random" if random else "pretrained")
    name, side = case.model, MODELS[case.model].side
    names = f"{name}.xml", f"{name}-int8.xml", f"{name}-{case.batch}.onnx", f"{name}-{case.batch}-int8.onnx"
    files = Files(*(folder / each for each in names))
    folder.mkdir(parents=True, exist_ok=True)
    if not files.openvino_int8.exists():
        _write_for_openvino(plain, side, files.openvino)
        images = photographs(CALIBRATION_IMAGES, side, seed=1)
        quantise_for_openvino(files.openvino, files.openvino_int8, images.numpy())
    if not files.onnx_int8.exists():
        _write_onnx(plain, torch.zeros(case.batch, 3, side, side), files.onnx)
        quantise_for_onnxruntime(files.onnx, files.onnx_int8)
    return files


def _write_for_openvino(plain: PlainVit, side: int, file: Path) -> None:
    """Straight from torch, which keeps attention as one operator."""
    import openvino

    with warnings.catch_warnings(action="ignore"):
        any_batch = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.export.export(plain, (torch.zeros(2, 3, side, side),), dynamic_shapes=any_batch)
        model = openvino.convert_model(program, input=[-1, 3, side, side])
    openvino.save_model(model, file, compress_to_fp16=False)


def _write_onnx(plain: PlainVit, example: Tensor, file: Path) -> None:
    images = Port("images", placeholder(), FLOAT, list(example.shape))
    logits = Port("logits", traced(plain, example, images.value), FLOAT, [len(example), 2])
    onnx.save(build([images], [logits]), file)

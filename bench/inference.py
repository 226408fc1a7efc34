"""A model's forward pass beside OpenVINO, onnxruntime, and PyTorch eager and compiled with frozen weights.

All run the same weights, with the same shortcuts. The error is the norm of the logits' difference from fp32, over the
norm of the logits. On a GPU the peers are PyTorch's alone.

For a quick run: --cases tiny:1 --no-compile --rounds 1
"""

import argparse
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import timm
import torch
from models import (
    MODELS,
    Case,
    Contestant,
    as_bytes,
    count_operations,
    exact_peer,
    ours,
    parse,
    photographs,
    require_agreement,
    rounded_peer,
    timing_rows,
)
from plain import PlainVit
from report import Row, options, publish
from timing import peaks, race
from torch import Tensor

import fas
from fas.memory import keep_freed_memory
from fas.models.base import Model
from fas.models.precision import DTYPES
from fas.runs.inference import Inference

CPU_CASES = "tiny:1 small:1 small:2 base-160:1 base:6 base:16 s-cptl:1"
CHECKED_IMAGES = 8
Forward = Callable[[Tensor], Tensor]


def _our_forwards(name: str, given: argparse.Namespace) -> dict[Contestant, Forward]:
    model = ours(name, given).eval()
    forwards: dict[Contestant, Forward] = {Contestant("ours", given.precision): model}
    if given.device.type == "cuda":
        replayed = Inference(model)
        forwards[Contestant("ours, replayed", given.precision)] = lambda images: replayed(as_bytes(images))
    if given.int8:
        forwards[Contestant("ours", "int8")] = ours(name, given, "int8").eval()
    if MODELS[name].method == "s-adapter":
        forwards[Contestant("ours, add_adapters", given.precision)] = _in_timm_model(model, name, given)
    return forwards


def _in_timm_model(model: Model, name: str, given: argparse.Namespace) -> Forward:
    """The same weights in a user's own ViT, under the user's autocast."""
    vit = fas.add_adapters(timm.create_model(MODELS[name].backbone, img_size=MODELS[name].side, num_classes=2))
    head = {key: value for key, value in model.state_dict().items() if key.startswith("head.")}
    vit.to(given.device).eval().load_state_dict(model.encoder.vit.state_dict() | head)
    autocast = torch.autocast(given.device.type, DTYPES[given.precision], enabled=given.precision != "fp32")
    return autocast(lambda images: vit((images - model.encoder.mean) / model.encoder.deviation))


def compiled(plain: PlainVit, images: Tensor) -> Forward:
    """Freezing folds the weights into the graph, packed for oneDNN. A C++ wrapper or a CUDA graph launches it."""
    launch = "triton.cudagraphs" if images.is_cuda else "cpp_wrapper"
    torch.compiler.reset()
    forward = torch.compile(plain, dynamic=False)
    with torch._inductor.config.patch({"freezing": True, launch: True}):
        forward(images)
    return forward


def _runtime_forwards(exact: PlainVit, case: Case, given: argparse.Namespace) -> dict[Contestant, Forward]:
    from converted import convert
    from runtimes import Network, under_onnxruntime, under_openvino

    def on_tensors(network: Network) -> Forward:
        return lambda images: torch.from_numpy(network(images.numpy()))

    files = convert(exact, case, given.work, given.random)
    shape = case.batch, 3, MODELS[case.model].side, MODELS[case.model].side
    networks = {
        Contestant("OpenVINO", given.precision): under_openvino(files.openvino, shape),
        Contestant("OpenVINO", "int8"): under_openvino(files.openvino_int8, shape),
        Contestant("onnxruntime", "fp32"): under_onnxruntime(files.onnx),  # it has no bf16 on x86
        Contestant("onnxruntime", "int8"): under_onnxruntime(files.onnx_int8),
    }
    return {contestant: on_tensors(network) for contestant, network in networks.items()}


def _logits(forward: Forward, batches: Tensor) -> Tensor:
    return torch.cat([forward(images).to("cpu", torch.float32, copy=True) for images in batches])


@torch.no_grad()
def _measure(case: Case, given: argparse.Namespace) -> Iterator[Row]:
    count = max(1, CHECKED_IMAGES // case.batch) * case.batch
    batches = photographs(count, MODELS[case.model].side).unflatten(0, (-1, case.batch)).to(given.device)
    images = batches[0]
    exact = exact_peer(case.model, given).eval()
    plain = rounded_peer(exact, given.precision)
    forwards = _our_forwards(case.model, given) | {Contestant("eager", given.precision): plain}
    if given.compile:
        forwards[Contestant("compile, frozen", given.precision)] = compiled(plain, images)
    if given.device.type == "cpu":
        forwards |= _runtime_forwards(exact, case, given)

    expected = _logits(exact, batches)
    errors = {
        contestant: float((_logits(forward, batches) - expected).norm() / expected.norm())
        for contestant, forward in forwards.items()
    }
    require_agreement(case, errors)
    operations = case.batch * count_operations(lambda: exact(images[:1]))
    jobs = {contestant: functools.partial(forward, images) for contestant, forward in forwards.items()}
    times = race(jobs, given.device, given.rounds, burst=0.15, rest=0.03)
    for contestant, row in timing_rows(case, times, operations, peaks(given.device)).items():
        yield row | {"error %": 100 * errors[contestant]}


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--work", type=Path, help="a folder that keeps the peers' converted models between runs")
    arguments = parse(parser, CPU_CASES, "base:1 base:128")
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.work = arguments.work or Path(scratch)
        publish("inference", [row for case in arguments.cases for row in _measure(case, arguments)], arguments)

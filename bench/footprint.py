"""The peak resident memory of a fresh process that loads a model, and trains it or scores with it.

Everything counts: the imports, the weights, their packed copies and the activations. Each contestant runs under glibc's
own settings and with freed memory kept, as the fas command has it. On a GPU it is the most that torch allocates.

For a quick run: --cases tiny:6 --no-compile
"""

import argparse
import itertools
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from models import MODELS, Case, Contestant, exact_peer, ours, parse, photographs
from plain import PlainVit
from report import Row, options, publish
from timing import Job, resident_bytes
from train_step import as_floats, compiled, our_step, peer_step, sample_batch

from fas.memory import keep_freed_memory
from fas.models.precision import DTYPES

# A process without torch, which reports its own peak in KiB.
UNDER_OPENVINO = """import re, sys, numpy, runtimes
shape = [int(size) for size in sys.argv[2:]]
network = runtimes.under_openvino(sys.argv[1], shape)
for _ in range(3):
    network(numpy.ones(shape, "float32"))
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])"""


def _job(work: str, case: Case, contestant: Contestant, given: argparse.Namespace) -> Job:
    layout, batch = sample_batch(case, given.device)
    if contestant.run == "ours":
        model = ours(case.model, given, contestant.precision)
        if work == "training":
            return our_step(model, layout, batch)
        forward: torch.nn.Module = model
    else:
        backbone, side, _ = MODELS[case.model]
        forward = plain = PlainVit(backbone, side, pretrained=not given.random)
        plain.store_frozen_in(DTYPES[contestant.precision])
        plain.to(given.device)
        if work == "training":
            step = compiled(plain, given.device) if contestant.run == "compile" else plain
            return peer_step(plain, step, as_floats(batch, given.device), layout.to(given.device))
    images = as_floats(batch, given.device)
    return torch.no_grad()(lambda: forward.eval()(images))


def _peak(work: str, case: Case, contestant: Contestant, given: argparse.Namespace, keeps: bool) -> tuple[int, int]:
    """Bytes after the imports, and at the peak."""
    if keeps:
        keep_freed_memory()
    photographs(1, 8)
    imports = resident_bytes()
    job = _job(work, case, contestant, given)
    for _ in range(3):
        job()
    if given.device.type == "cuda":
        return 0, torch.cuda.max_memory_allocated()
    return imports, resident_bytes("VmHWM")


def _in_torch(work: str, case: Case, given: argparse.Namespace) -> Iterator[Row]:
    contestants = [Contestant("ours", given.precision), Contestant("eager", given.precision)]
    if given.int8:
        contestants.insert(1, Contestant("ours", "int8"))
    if given.compile and work == "training":
        contestants.append(Contestant("compile", given.precision))
    for contestant, keeps in itertools.product(contestants, [False, True] if given.device.type == "cpu" else [False]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            imports, peak = process.submit(_peak, work, case, contestant, given, keeps).result()
        row = {"work": work, **case._asdict(), **contestant._asdict(), "freed memory": "kept" if keeps else "returned"}
        yield row | {"peak MiB": peak >> 20, "of it imports": imports >> 20}


def _under_openvino(case: Case, given: argparse.Namespace) -> Iterator[Row]:
    from converted import convert

    files = convert(exact_peer(case.model, given).eval(), case, given.work, given.random)
    side = MODELS[case.model].side
    for precision, file in ((given.precision, files.openvino), ("int8", files.openvino_int8)):
        command = [sys.executable, "-c", UNDER_OPENVINO, *map(str, (file.resolve(), case.batch, 3, side, side))]
        peak = int(subprocess.check_output(command, cwd=Path(__file__).parent).split()[-1])
        yield {"work": "inference", **case._asdict(), "run": "OpenVINO", "precision": precision, "peak MiB": peak >> 10}


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--work", type=Path, help="a folder that keeps the peers' converted models between runs")
    arguments = parse(parser, "base:12", "base:48")
    if any(MODELS[case.model].method != "s-adapter" for case in arguments.cases):
        parser.error("the peer of S-CPTL is built from our model, so its memory would not be its own")
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        arguments.work = arguments.work or Path(scratch)
        for each in arguments.cases:
            alone = each._replace(batch=1)
            rows += [*_in_torch("training", each, arguments), *_in_torch("inference", alone, arguments)]
            if arguments.device.type == "cpu":
                rows += _under_openvino(alone, arguments)
    publish("footprint", rows, arguments)

"""A model's forward pass beside plain PyTorch: in fp32, under autocast, and compiled.

--frozen adds "compile, frozen": Inductor with its opt-in weight freezing, which also packs the weights.

For a run of under two minutes: --models tiny --compile --rounds 1
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import timm
import torch
from models import MODELS, autocast, ours, parse, peer, require_agreement, timing_row
from report import Row, publish
from timing import Job, peak_bytes, race

import fas
from fas.models.precision import has_int8


@torch.no_grad()
def _measure(name: str, size: int, arguments: argparse.Namespace) -> Iterator[Row]:
    device, dtype = arguments.device, arguments.dtype
    images, model = torch.rand(size, 3, 224, 224, device=device), ours(name, device).eval()

    def job(forward: Any, dtype: torch.dtype = torch.float32) -> Job:
        return autocast(device, dtype)(lambda: forward(images))

    plain = peer(name, model)
    jobs = {"fp32": job(plain)}
    if dtype is not torch.float32:
        jobs["autocast"] = job(plain, dtype)
    if name in arguments.compile:
        torch.compiler.reset()
        mode = "reduce-overhead" if device.type == "cuda" else None
        jobs["compile"] = job(torch.compile(plain, mode=mode, dynamic=False), dtype)
        if arguments.frozen:
            jobs["compile, frozen"] = job(torch.compile(plain, options={"freezing": True}, dynamic=False), dtype)
            with torch._inductor.config.patch(freezing=True):
                jobs["compile, frozen"]()
    if name != "s-cptl":
        jobs["bare ViT"] = job(peer(name, model, adapters=False).eval(), dtype)
    jobs["ours"] = job(model)
    if name != "s-cptl":
        vit = fas.add_adapters(timm.create_model(str(MODELS[name]), num_classes=2))
        jobs["add_adapters"] = job(vit.to(device).eval(), dtype)
    if device.type == "cpu" and has_int8():
        require_agreement(name, quantized := ours(name, device, precision="int8"), plain)
        jobs["ours, int8"] = job(quantized)

    times = race(jobs, device, arguments.rounds * (3 if size == 1 else 1), burst=0.1)
    for label in times:
        yield timing_row(name, size, label, times) | {"peak MiB": peak_bytes(jobs[label], device) / 2**20}


if __name__ == "__main__":
    given = parse(__doc__, cpu_batches=[1, 16], gpu_batches=[1, 128])
    publish(
        "inference",
        [row for case in itertools.product(given.models, given.batches) for row in _measure(*case, given)],
        given,
    )

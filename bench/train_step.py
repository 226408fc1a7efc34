"""A whole training step beside plain PyTorch: in fp32 as in the paper, under autocast, and compiled.

Ours starts from bytes and includes augmentation; the peers get ready floats. A batch of 1 has no TSR.
"bare ViT" has the gradient forced through every block.

For a run of under two minutes: --models tiny --compile --rounds 1
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from models import autocast, ours, parse, peer, timing_row
from report import Row, publish
from timing import Job, peak_bytes, race
from torch import Tensor, nn

from fas.models.base import Model, StyleLayout
from fas.training.batches import BatchLayout, StoredBatch
from fas.training.step import EAGER_STEPS, Step


def saved_bytes(job: Job, model: nn.Module) -> int:
    """What autograd keeps for the backward pass, the model's own weights aside."""
    weights, saved = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        job()
    return sum(size for address, size in saved.items() if address not in weights)


def force_gradient(model: Any) -> None:
    """A learnable number before the first block."""
    nudge = model.nudge = nn.Parameter(torch.zeros(1, device=next(model.parameters()).device))
    vit = model.encoder.vit if isinstance(model, Model) else model.vit
    vit.norm_pre.register_forward_hook(lambda _, __, x: x + nudge)


def random_batch(size: int, device: torch.device) -> tuple[BatchLayout, StoredBatch]:
    labels = (torch.arange(size) >= size // 2).long()
    style = StyleLayout(3, size // 6) if size >= 6 else StyleLayout()
    domains = torch.arange(size) // max(1, size // 6) % 3
    images = torch.randint(256, (1, size, 224, 224, 3), dtype=torch.uint8)
    views = 0.9 * torch.eye(2, 3).repeat(1, size, 1, 1)
    if device.type == "cuda":
        images, views = images.pin_memory(), views.pin_memory()
    return BatchLayout(labels, domains, style), StoredBatch(images, views)


def _measure(name: str, size: int, arguments: argparse.Namespace) -> Iterator[Row]:
    device = arguments.device
    batch_layout, batch = random_batch(size, device)
    layout = batch_layout.style if batch_layout.style.domains else None
    images = torch.rand(size, 3, 224, 224, device=device)
    targets = batch_layout.labels.to(device)
    jobs: dict[str, Job] = {}
    sizes: dict[str, tuple[int, int]] = {}

    def add_ours(label: str, model: Model) -> None:
        step = Step(model.train(), batch_layout, lr=1e-4)
        for _ in range(EAGER_STEPS if step.graphed else 1):
            step(batch)

        def eager() -> Tensor:
            return step.run(StoredBatch(*(value.to(device) for value in batch)))

        sizes[label], jobs[label] = (saved_bytes(eager, model), peak_bytes(eager, device)), lambda: step(batch)

    def add_peer(label: str, model: nn.Module, forward: Any, dtype: torch.dtype) -> None:
        optimizer = torch.optim.Adam([p for p in model.train().parameters() if p.requires_grad], 1e-4, fused=True)

        def job() -> None:
            optimizer.zero_grad()
            with autocast(device, dtype):
                logits, auxiliary = forward(images, layout) if layout else (forward(images), 0)
                loss = F.cross_entropy(logits, targets) + auxiliary
            loss.backward()
            optimizer.step()

        for _ in range(3 if device.type == "cuda" else 1):
            job()
        sizes[label], jobs[label] = (saved_bytes(job, model), peak_bytes(job, device)), job

    model = ours(name, device)
    plain = peer(name, model)
    add_peer("fp32", plain, plain, torch.float32)
    if arguments.dtype is not torch.float32:
        add_peer("autocast", plain, plain, arguments.dtype)
    if name in arguments.compile:
        torch.compiler.reset()
        mode = "reduce-overhead" if device.type == "cuda" else None  # which replays CUDA graphs
        add_peer("compile", plain, torch.compile(plain, mode=mode, dynamic=False), arguments.dtype)
    add_ours("ours", model)
    if name != "s-cptl":
        force_gradient(bare := peer(name, model, adapters=False))
        add_peer("bare ViT", bare, bare, arguments.dtype)

    times = race(jobs, device, arguments.rounds, burst=0.2)
    for label in times:
        yield timing_row(name, size, label, times) | {
            "saved MiB": sizes[label][0] / 2**20,
            "peak MiB": sizes[label][1] / 2**20,
        }


if __name__ == "__main__":
    given = parse(__doc__, cpu_batches=[1, 12], gpu_batches=[1, 48])
    publish(
        "train_step",
        [row for case in itertools.product(given.models, given.batches) for row in _measure(*case, given)],
        given,
    )

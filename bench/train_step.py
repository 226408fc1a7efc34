"""A whole training step beside plain PyTorch with its frozen weights stored in 16 bits, eager and compiled.

Ours starts from bytes and includes augmentation; the peers get ready floats. A batch under 6 has no TSR.
An error is the norm of the difference from fp32, over the norm of fp32's logits or gradient, with dropout off. Rounding
alone moves a few parameters' gradients by tens of percent, so the median over the parameters is given too.

For a quick run: --cases tiny:6 --no-compile --rounds 1
"""

import argparse
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from models import (
    MODELS,
    Case,
    Contestant,
    as_bytes,
    count_operations,
    exact_peer,
    ours,
    photographs,
    require_agreement,
    rounded_peer,
    start,
    timing_rows,
)
from plain import PlainVit
from report import Row, publish
from timing import Job, peaks, race
from torch import Tensor, nn

from fas.models.base import Model, StyleLayout
from fas.training.batches import BatchLayout, StoredBatch
from fas.training.step import Step

LEARNING_RATE = 1e-4


class Outcome(NamedTuple):
    logits: Tensor
    gradients: list[Tensor]  # of every trainable parameter, in the order of their names


def sample_batch(case: Case, device: torch.device) -> tuple[BatchLayout, StoredBatch]:
    size = case.batch
    labels = (torch.arange(size) >= size // 2).long()
    style = StyleLayout(3, size // 6) if size >= 6 else StyleLayout()
    domains = torch.arange(size) // max(1, size // 6) % 3
    images = as_bytes(photographs(size, MODELS[case.model].side)).contiguous()[None]
    views = 0.9 * torch.eye(2, 3).repeat(1, size, 1, 1)
    if device.type == "cuda":
        images, views = images.pin_memory(), views.pin_memory()
    return BatchLayout(labels, domains, style), StoredBatch(images, views)


def as_floats(batch: StoredBatch, device: torch.device) -> Tensor:
    return (batch.images[0].to(device).permute(0, 3, 1, 2) / 255).contiguous()


def our_step(model: Model, layout: BatchLayout, batch: StoredBatch) -> Job:
    step = Step(model.train(), layout, lr=LEARNING_RATE)
    for _ in range(4 if model.device.type == "cuda" else 0):  # until it is captured
        step(batch)
    return lambda: step(batch)


def peer_step(plain: PlainVit, forward: Any, images: Tensor, layout: BatchLayout) -> Job:
    optimizer = torch.optim.Adam([p for p in plain.parameters() if p.requires_grad], LEARNING_RATE, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        _backward(forward, images, layout)
        optimizer.step()

    for _ in range(3 if images.is_cuda else 0):
        step()
    return step


def compiled(plain: PlainVit, device: torch.device) -> Any:
    torch.compiler.reset()
    return torch.compile(plain, mode="reduce-overhead" if device.type == "cuda" else None, dynamic=False)


def _backward(forward: Any, images: Tensor, layout: BatchLayout) -> Tensor:
    logits, auxiliary = forward(images, layout.style)
    (F.cross_entropy(logits, layout.labels) + auxiliary).backward()
    return logits


def _outcome(model: nn.Module, forward: Any, images: Tensor, layout: BatchLayout) -> Outcome:
    model.zero_grad()
    logits = _backward(forward, images, layout).detach().clone()
    trainable = [parameter for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in trainable]
    outcome = Outcome(logits, [each.flatten().clone() for each in gradients])
    model.zero_grad()
    return outcome


def _errors(found: Outcome, exact: Outcome) -> dict[str, float]:
    def error(ours: Tensor, theirs: Tensor) -> float:
        return float((ours - theirs).norm() / theirs.norm())

    pairs = zip(found.gradients, exact.gradients, strict=True)
    return {
        "logit": error(found.logits, exact.logits),
        "gradient": error(torch.cat(found.gradients), torch.cat(exact.gradients)),
        "median gradient": statistics.median(error(ours, theirs) for ours, theirs in pairs if theirs.any()),
    }


def _measure(case: Case, given: argparse.Namespace) -> Iterator[Row]:
    device = given.device
    stored_layout, batch = sample_batch(case, device)
    images, layout = as_floats(batch, device), stored_layout.to(device)
    exact = exact_peer(case.model, given).eval()
    found: list[Outcome] = []
    operations = count_operations(lambda: found.append(_outcome(exact, exact, images, layout)))

    outcomes, jobs = {}, {}
    for precision in [given.precision, "int8"] if given.int8 else [given.precision]:
        model = ours(case.model, given, precision).eval()
        outcomes[Contestant("ours", precision)] = _outcome(model, model, images, layout)
        jobs[Contestant("ours", precision)] = our_step(model, stored_layout, batch)
    for run in ["eager", "compile"] if given.compile else ["eager"]:
        plain = rounded_peer(exact, given.precision).train()
        forward = compiled(plain, device) if run == "compile" else plain
        plain.set_noise(False)
        outcomes[Contestant(run, given.precision)] = _outcome(plain, forward, images, layout)
        plain.set_noise(True)
        jobs[Contestant(run, given.precision)] = peer_step(plain, forward, images, layout)
    errors = {contestant: _errors(outcome, found[0]) for contestant, outcome in outcomes.items()}
    for part in ("logit", "gradient", "median gradient"):
        require_agreement(case, {contestant: each[part] for contestant, each in errors.items()})

    times = race(jobs, device, given.rounds, burst=0.2)
    for contestant, row in timing_rows(case, times, operations, peaks(device)).items():
        yield row | {f"{part} error %": 100 * error for part, error in errors[contestant].items()}


if __name__ == "__main__":
    arguments = start(__doc__, "base:12 clip:12 s-cptl:12", "base:48")
    publish("train_step", [row for case in arguments.cases for row in _measure(case, arguments)], arguments)

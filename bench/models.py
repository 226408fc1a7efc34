"""What the whole-model benchmarks share: their options, equal models for us and the peers, and the table's rows."""

import argparse
import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from plain import PlainCptl, PlainVit
from report import Row, options
from timing import Job
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import fas
from fas.memory import keep_freed_memory
from fas.models.base import Model
from fas.models.precision import DTYPES, compute_dtype, has_int8

CLIP = "vit_base_patch16_clip_quickgelu_224.openai"
PHOTOGRAPHS = ("astronaut", "coffee", "chelsea", "rocket")  # scikit-image's
BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "int8": 8}


class Architecture(NamedTuple):
    backbone: str
    side: int = 224
    method: str = "s-adapter"


MODELS = {
    "tiny": Architecture("vit_tiny_patch16_224"),
    "small": Architecture("vit_small_patch16_224"),
    "base": Architecture("vit_base_patch16_224"),
    "base-160": Architecture("vit_base_patch16_224", 160),
    "large": Architecture("vit_large_patch16_224"),
    "clip": Architecture(CLIP),
    "clip-32": Architecture("vit_base_patch32_clip_quickgelu_224.openai", 192),
    "s-cptl": Architecture(CLIP, method="s-cptl"),
}


class Case(NamedTuple):
    model: str
    batch: int


class Contestant(NamedTuple):
    run: str  # ours begin with "ours"
    precision: str


def _case(text: str) -> Case:
    model, _, batch = text.partition(":")
    if model not in MODELS:
        raise ValueError(model)
    return Case(model, int(batch))


def parse(parser: argparse.ArgumentParser, on_cpu: str, on_gpu: str) -> argparse.Namespace:
    """`on_cpu` and `on_gpu` are the default cases."""
    parser.add_argument("--cases", type=_case, nargs="+", help=f"MODEL:BATCH, with a model of {', '.join(MODELS)}")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="compiling takes minutes a case")
    parser.add_argument("--random", action="store_true", help="random weights: no download, but kinder to 8 bits")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    given.cases = given.cases or [_case(text) for text in (on_gpu if given.device.type == "cuda" else on_cpu).split()]
    dtype = compute_dtype("auto", given.device)
    given.precision = next(name for name in DTYPES if DTYPES[name] is dtype)
    given.int8 = given.device.type == "cpu" and has_int8()
    return given


def start(description: str | None, on_cpu: str, on_gpu: str) -> argparse.Namespace:
    keep_freed_memory()  # as the fas command does; the peers gain from it too
    return parse(options(description), on_cpu, on_gpu)


def ours(name: str, given: argparse.Namespace, precision: str = "auto", **settings: Any) -> Model:
    """The adapters are not zero, and are the same at each call."""
    backbone, side, method = MODELS[name]
    settings |= {"backbone": backbone, "image_size": side, "pretrained": not given.random, "seed": 0}
    model = fas.create_model(method, precision=precision, device=given.device, **settings)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.trainable().values():
            parameter.add_(torch.randn(parameter.shape, generator=generator).to(given.device), alpha=0.01)
    return model


def exact_peer(name: str, given: argparse.Namespace) -> PlainVit:
    """In fp32, with our weights before any rounding. Every contestant's error is measured from it."""
    model = ours(name, given, "fp32")
    backbone, side, method = MODELS[name]
    plain = PlainCptl(model) if method == "s-cptl" else PlainVit(backbone, side)
    plain.load_state_dict(model.state_dict())
    return plain.to(given.device)


def rounded_peer(exact: PlainVit, precision: str) -> PlainVit:
    plain = copy.deepcopy(exact)
    plain.store_frozen_in(DTYPES[precision])
    return plain


def photographs(count: int, side: int, seed: int = 0) -> Tensor:
    """Random squares of real photographs, since noise would not bring out the outliers that trouble 8 bits."""
    import skimage.data
    from torchvision.transforms import v2

    originals = [torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) for name in PHOTOGRAPHS]
    cut = v2.RandomResizedCrop(side, scale=(0.2, 1))
    torch.manual_seed(seed)
    return torch.stack([cut(originals[number % len(originals)]) for number in range(count)]) / 255


def as_bytes(images: Tensor) -> Tensor:
    """[B, H, W, 3], as crops are stored."""
    return (255 * images).round().byte().permute(0, 2, 3, 1)


def count_operations(job: Job) -> int:
    """Of the matrix products and convolutions."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        job()
    return counter.get_total_flops()


def require_agreement(case: Case, errors: Mapping[Contestant, float]) -> None:
    """A time counts only if the result is right: within a few times plain PyTorch's own rounding."""
    rounding = max(error for (run, _), error in errors.items() if run == "eager")
    for (run, precision), error in errors.items():
        limit = max(3 * rounding, 0.25 if precision == "int8" else 0.01)
        if run.startswith("ours") and not error <= limit:
            raise SystemExit(f"{case.model}: {run} in {precision} errs by {error:.2g}, and eager by {rounding:.2g}")


def timing_rows(
    case: Case, times: Mapping[Contestant, float], operations: int, peaks: Mapping[str, float]
) -> dict[Contestant, Row]:
    """A contestant's best peer is the fastest of all that have at least as many bits."""
    peers = [contestant for contestant in times if not contestant.run.startswith("ours")]
    rows = {}
    for contestant, time in times.items():
        run, precision = contestant
        row: Row = {"model": case.model, "batch": case.batch, "run": run, "precision": precision, "ms": time * 1e3}
        row["% of peak"] = 100 * operations / time / peaks[precision] if precision in peaks else None
        if contestant not in peers:
            best = min((peer for peer in peers if BITS[peer.precision] >= BITS[precision]), key=times.__getitem__)
            row |= {"best peer": ", ".join(best), "vs best peer": times[best] / time}
        rows[contestant] = row
    return rows

"""What the two whole-model benchmarks share: their options, and equal models for us and the peers."""

import argparse
from typing import Any

import torch
from plain import PlainCptl, PlainVit
from report import Row, options

import fas
from fas.memory import keep_freed_memory
from fas.models.base import Model
from fas.models.precision import compute_dtype

MODELS = {size: f"vit_{size}_patch16_224" for size in ("tiny", "small", "base", "large")} | {"s-cptl": None}


def parse(description: str | None, cpu_batches: list[int], gpu_batches: list[int]) -> argparse.Namespace:
    parser = options(description)
    parser.add_argument(
        "--models", choices=MODELS, nargs="+", default=list(MODELS), help="ViTs under S-Adapter, or S-CPTL"
    )
    parser.add_argument("--batches", type=int, nargs="+")
    parser.add_argument("--compile", nargs="*", default=["base", "s-cptl"], help="models to compile: minutes each")
    parser.add_argument("--frozen", action="store_true", help="in inference, also compile with frozen weights")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.batches = arguments.batches or (gpu_batches if arguments.device.type == "cuda" else cpu_batches)
    arguments.dtype = compute_dtype("auto", arguments.device)
    if arguments.dtype is torch.float32:
        print("This hardware has no native 16-bit products, so everything runs in fp32.")
    keep_freed_memory()  # as the fas command does; the peers gain from it too
    return arguments


def ours(name: str, device: torch.device, **settings: Any) -> Model:
    """Random weights take as long as pretrained ones, and need no download. The adapters are not zero."""
    torch.manual_seed(0)
    method = "s-cptl" if name == "s-cptl" else "s-adapter"
    model = fas.create_model(method, backbone=MODELS[name], pretrained=False, device=device, **settings)
    with torch.no_grad():
        for parameter in model.trainable().values():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    return model


def peer(name: str, model: Model, adapters: bool = True) -> PlainVit:
    """With the weights of `model`, once it is seen to give the same logits."""
    plain = (PlainCptl() if name == "s-cptl" else PlainVit(str(MODELS[name]), adapters)).to(model.device)
    if adapters:
        plain.copy(model)
        require_agreement(name, model, plain)
    return plain


@torch.no_grad()
def require_agreement(name: str, model: Model, plain: PlainVit) -> None:
    images = torch.rand(2, 3, 224, 224, device=model.device)
    found, expected = model.eval()(images), plain.eval()(images)
    if not (found - expected).abs().max() <= 0.05 * expected.abs().max():
        raise SystemExit(f"{name}: our logits {found.tolist()} are not plain PyTorch's {expected.tolist()}")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, enabled=False) if dtype is torch.float32 else torch.autocast(device.type, dtype)


def timing_row(name: str, size: int, label: str, times: dict[str, float]) -> Row:
    time, best = times[label], min(times[peer] for peer in ("fp32", "autocast", "compile") if peer in times)
    ratios = {"vs fp32": times["fp32"] / time, "vs best peer": best / time}
    return {"model": name, "batch": size, "run": label, "ms": time * 1e3, "images/s": size / time, **ratios}

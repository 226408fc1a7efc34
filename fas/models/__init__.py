"""What every method is built from, and the building of one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fas.backbones.loading import pin
from fas.models.base import Model
from fas.models.encoder import Backbone
from fas.models.precision import compute_dtype
from fas.models.readout import Readout
from fas.models.weights import fingerprint, randomise
from fas.settings.fields import from_dict
from fas.settings.methods import method_class
from fas.settings.model import ModelSettings

__all__ = ["Model", "build_model", "create_model", "pin"]

_building = threading.RLock()  # the default type belongs to the whole process


def create_model(
    method: str = "s-adapter",
    *,
    kernels: str = "auto",
    precision: str = "auto",
    device: torch.device | str = "cpu",
    **settings: Any,
) -> Model:
    """A model whose adapters and head are ready to train.

    Args:
        method: "s-adapter", "s-cptl", "combined", or one that was registered.
        kernels: auto, cpp, triton, cuda or reference.
        precision: auto, fp32, bf16, fp16 or int8.
        settings: any field of `ModelSettings`, such as `backbone`, `pretrained`, `image_size` or
            `adapter={"kind": "convpass"}`. Without a `seed`, start values come from torch's own generator.
    """
    checked = pin(from_dict(ModelSettings, {"method": method, **settings}))
    with torch.random.fork_rng([], enabled="seed" in settings):
        if "seed" in settings:
            torch.default_generator.manual_seed(checked.seed)
        return build_model(checked, kernels, precision, torch.device(device))


def build_model(settings: ModelSettings, kernels: str, precision: str, device: torch.device) -> Model:
    """Start values come from torch's own generator."""
    compute_dtype(precision, device)  # refuses before anything is downloaded
    with _in_float32():
        model: Model = method_class(settings.method)(settings)
        if settings.readout:
            model.readout = Readout(model.encoder)
        if not settings.pretrained:
            randomise(model, settings.seed)
    model.fingerprint = fingerprint(model)
    model.to(device)
    for backbone in model.modules():
        if isinstance(backbone, Backbone):
            backbone.set_precision(precision)
    model.encoder.set_kernels(kernels)
    return model


@contextmanager
def _in_float32() -> Iterator[None]:
    """Whatever default type the host has set: timm and a user's method both build their layers in that."""
    with _building:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default)

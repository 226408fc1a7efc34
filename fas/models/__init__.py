"""The methods, each behind the interface of `Model`."""

import importlib
from typing import Any

import torch

from fas.models.base import Model
from fas.models.encoder import Backbone
from fas.models.precision import compute_dtype
from fas.models.weights import fingerprint, randomise
from fas.settings.fields import from_dict
from fas.settings.model import METHODS, ModelSettings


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
        method: "s-adapter" or "s-cptl".
        kernels: auto, cpp, triton, cuda or reference.
        precision: auto, fp32, bf16, fp16 or int8.
        settings: any field of `ModelSettings`, such as `backbone`, `pretrained`, `image_size` or
            `adapter={"kind": "convpass"}`.
    """
    return build_model(
        from_dict(ModelSettings, {"method": method, **settings}), kernels, precision, torch.device(device)
    )


def build_model(settings: ModelSettings, kernels: str, precision: str, device: torch.device) -> Model:
    compute_dtype(precision, device)  # refuses before anything is downloaded
    module, _, name = METHODS[settings.method].model.rpartition(".")
    model: Model = getattr(importlib.import_module(module), name)(settings, kernels, precision)
    if not settings.pretrained:
        randomise(model, settings.seed)
    model.fingerprint = fingerprint(model)
    model.to(device)
    for backbone in model.modules():
        if isinstance(backbone, Backbone):
            backbone.set_precision(precision)
    return model

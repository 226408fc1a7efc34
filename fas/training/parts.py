"""The parts of training that a setting names, and that a function from Python can replace."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fas.errors import FasError, suggestion
from fas.settings.training import TrainSettings

Augment = Callable[[Tensor], Tensor]  # a batch of float images, after their flips and crops
MakeOptimizer = Callable[..., torch.optim.Optimizer]  # called with the parameters and `lr`
Schedule = Callable[[int, int], float]  # from the steps done and the steps in all, to a factor on `lr`

WARM_UP = 0.1  # of the steps
EXPOSURE_RANGE = 0.4  # the largest change of the logarithm of brightness


def cosine(step: int, steps: int) -> float:
    rise = min(1.0, (step + 1) / (WARM_UP * steps))
    return rise * (1 + math.cos(math.pi * step / steps)) / 2


def vary_exposure(images: Tensor) -> Tensor:
    change = images.new_empty(len(images), 1, 1, 1).uniform_(-EXPOSURE_RANGE, EXPOSURE_RANGE)
    return (images * change.exp()).clamp(0, 1)


OPTIMIZERS: dict[str, MakeOptimizer] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}
SCHEDULES: dict[str, Schedule | None] = {"constant": None, "cosine": cosine}
AUGMENTATIONS: dict[str, Augment | None] = {"none": None, "exposure": vary_exposure}
TABLES: dict[str, Mapping[str, Any]] = {"optimizer": OPTIMIZERS, "schedule": SCHEDULES, "augment": AUGMENTATIONS}

FROM_PYTHON = "python:"  # begins the stored name of a user's function


def take_functions(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, with a name in the place of each function; and those functions, by setting."""
    functions = {setting: given[setting] for setting in TABLES if callable(given.get(setting))}
    names = {setting: FROM_PYTHON + _name(function) for setting, function in functions.items()}
    return {**given, **names}, functions


def _name(function: Any) -> str:
    if isinstance(function, partial):
        return _name(function.func)
    return getattr(function, "__name__", type(function).__name__)


@dataclass(frozen=True)
class Parts:
    optimizer: MakeOptimizer = torch.optim.Adam
    schedule: Schedule | None = None
    augment: Augment | None = None
    weight_decay: float = 0.0

    @classmethod
    def of(cls, settings: TrainSettings, functions: Mapping[str, Any]) -> "Parts":
        parts = dict(functions)
        for setting, table in TABLES.items():
            name = getattr(settings, setting)
            if setting in functions:
                continue
            if name.startswith(FROM_PYTHON):
                raise FasError(f"the {setting} {name!r} was a function. Pass it again, as fas.train({setting}=...)")
            if name not in table:
                raise FasError(f"unknown {setting} {name!r}. {suggestion(name, table)}")
            parts[setting] = table[name]
        return cls(**parts, weight_decay=settings.weight_decay)

    def make_optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        options: dict[str, Any] = {"lr": lr}
        if self.optimizer in OPTIMIZERS.values():
            # Fused SGD leaves its momentum unwritten if the first step is skipped, as one that overflows fp16 is.
            options |= {"fused": self.optimizer is not OPTIMIZERS["sgd"], "weight_decay": self.weight_decay}
        elif self.weight_decay:
            options["weight_decay"] = self.weight_decay
        return self.optimizer(parameters, **options)

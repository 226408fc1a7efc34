"""Recipes: named sets of defaults, under the settings that a user gives. docs/accuracy.md measures them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fas.errors import FasError, require_choice
from fas.files import read_text
from fas.settings.fields import from_dict
from fas.settings.methods import BUILT_IN
from fas.settings.training import TrainSettings

Values = dict[str, Any]  # nested, as in config.yaml

_DEFAULT: Values = {
    "backbone": "vit_base_patch16_clip_quickgelu_224.openai",
    "readout": True,
    "steps": None,
    "least_people": 50,
    "lr": 3e-4,
    "average": 0.25,
    "view": "context",
    "close_ups": 0.4,
    "decision": {"close_up": 1.6, "close_up_penalty": 1.0, "least_room": 1.05},
    "selection": "last",
    "validation_share": 0.0,
}
RECIPES: dict[str, Values] = {
    "default": _DEFAULT,
    "fast": _DEFAULT | {"backbone": "vit_base_patch32_clip_quickgelu_224.openai", "image_size": 192},
    "paper": {},
}

# Over the settings of the run that is adapted. It stays short and gentle, so that the earlier cameras are kept.
ADAPTING: Values = {
    "recipe": "default",
    "steps": 30,
    "lr": 2e-4,
    "batch_size": None,
    "average": 1.0,
    "selection": "last",
    "validation_share": 0.0,
}

# Whoever sets one of these wants adapters trained, however small the data.
_ABOUT_TUNING = {"method", "adapter", "style_weight", "label_smoothing", "lr", "optimizer", "weight_decay", "schedule"}
_ABOUT_TUNING |= {"average", "batch_size", "accumulate", "augment", "min_crop", "close_ups"}
_FORMAT_1: Values = {"recipe": "paper", "decision": {"clip": "mean"}}


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> Values:
    """`over`, with what it lacks from `under`, at every depth."""
    values = dict(under)
    for key, value in over.items():
        name = str(key).replace("-", "_")
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        if isinstance(value, Mapping):
            below = values.get(name)
            value = merged(below if isinstance(below, Mapping) else {}, value)
        values[name] = value
    return values


def resolve(given: Mapping[str, Any]) -> TrainSettings:
    """The settings of the recipe that `given` names, or of the default one, with `given` over them."""
    given = merged({"recipe": "default"}, given)
    require_choice("recipe", given["recipe"], RECIPES)
    defaults = dict(RECIPES[given["recipe"]])
    method = given.get("method", "s-adapter")
    if method != "s-adapter":  # a method that is asked for is judged by its own head
        defaults["readout"] = False
    if method not in BUILT_IN:
        defaults["backbone"] = None
    if "backbone" in given or method not in BUILT_IN:
        defaults["image_size"] = None
    if asks_for_tuning(given):
        defaults["least_people"] = 0
    if given.get("validation_share"):  # data is held out in order to choose
        defaults["selection"] = "validation"
    return from_dict(TrainSettings, merged(defaults, given))


def asks_for_tuning(given: Mapping[str, Any]) -> bool:
    return not _ABOUT_TUNING.isdisjoint(given)


def from_format_1(values: Mapping[str, Any]) -> Values:
    """Format 1 knew one recipe, and gave a clip the mean of its frames' scores."""
    return merged(_FORMAT_1, values)


def read_config(path: Path) -> Values:
    """The settings that a YAML file gives."""
    import yaml

    text = read_text(path)
    try:
        values = yaml.safe_load(text) or {}
        if not isinstance(values, Mapping):
            raise FasError(f"the settings must be a mapping of names to values, not {values!r:.100}")
        values = merged({}, values)
        # A run's own config.yaml lists every setting, and names its recipe unless it is of format 1.
        if "recipe" not in values and {"adapter", "prompts", "min_crop", "validation_share"} <= set(values):
            values = from_format_1(values)
        resolve(values)
    except (yaml.YAMLError, FasError) as error:
        raise FasError(f"{path}: {error}") from None
    return values

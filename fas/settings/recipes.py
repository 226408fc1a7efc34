"""Recipes: named sets of defaults, under the settings that a user gives."""

from collections.abc import Mapping
from typing import Any

Values = dict[str, Any]  # nested, as in config.yaml


def from_format_1(values: Mapping[str, Any]) -> Values:
    """Format 1 knew one recipe, and gave a clip the mean of its frames' scores."""
    return {"recipe": "paper", "decision": {"clip": "mean"}, **values}

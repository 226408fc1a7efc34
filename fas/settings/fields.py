"""Settings are frozen dataclasses. This checks them, reads them from mappings, and compares them."""

import contextlib
import dataclasses
import os
import types
import typing
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Any, Literal

from fas.errors import FasError, require_choice


def within(least: float, most: float, default: Any) -> Any:
    return field(default=default, metadata={"range": (least, most)})


class Checked:
    """Refuses values outside their fields' ranges."""

    def __post_init__(self) -> None:
        for item in dataclasses.fields(self):  # type: ignore[arg-type]
            value, (least, most) = getattr(self, item.name), item.metadata.get("range", (None, None))
            if least is not None and value is not None and not least <= value <= most:
                raise FasError(f"{item.name} must be between {least} and {most}, not {value}")


def from_dict[Settings](kind: type[Settings], values: Any, prefix: str = "") -> Settings:
    """Settings from nested mappings, as YAML and JSON give them. A wrong key or type is refused by name."""
    if not isinstance(values, Mapping):
        raise FasError(f"{prefix.rstrip('.') or 'the settings'} must be a mapping of names to values, not {values!r}")
    hints, checked = typing.get_type_hints(kind), {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        require_choice("setting", prefix + name, [prefix + known for known in hints])
        checked[name] = _as_type(hints[name], value, prefix + name)
    return kind(**checked)


def _as_type(hint: Any, value: Any, name: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return value if isinstance(value, hint) else from_dict(hint, value, f"{name}.")
    if typing.get_origin(hint) is Literal:
        require_choice(name, value, typing.get_args(hint))
        return value
    if isinstance(hint, types.UnionType):
        return None if value is None else _as_type(typing.get_args(hint)[0], value, name)
    if hint is float and type(value) in (int, str):  # YAML reads 1e-4 as text
        with contextlib.suppress(ValueError):
            return float(value)
    if hint is str and (type(value) is int or isinstance(value, os.PathLike)):
        return str(value)
    if hint is Path and isinstance(value, str | os.PathLike):
        return Path(value)
    if not isinstance(value, hint) or (hint is int and isinstance(value, bool)):
        raise FasError(f"{name} must be of type {hint.__name__}, not {value!r}")
    return value


def differences(first: Mapping[str, Any], second: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A phrase for each value that differs between two nested mappings."""
    found = []
    for name, value in first.items():
        if isinstance(value, Mapping) and isinstance(second.get(name), Mapping):
            found += differences(value, second[name], f"{prefix}{name}.")
        elif value != second.get(name):
            found.append(f"{prefix}{name} is {value}, not {second.get(name)}")
    return found

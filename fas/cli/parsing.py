"""A command is a function. Its flags come from its signature, and its help from its docstring."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from fas.memory import import_for_good, keep_freed_memory
from fas.progress import show_notes
from fas.settings.model import Kernels, Precision
from fas.settings.source import SourceSettings
from fas.threads import cpu_count

WITHOUT_MODEL = ("prepare", "check", "metrics")


@dataclass(frozen=True)
class Runtime:
    """How to run a trained model."""

    kernels: Kernels = "auto"
    """The backend of the fused operations."""
    precision: Precision = "auto"
    """Type of the frozen backbone's products."""
    device: str = "auto"
    """cpu, cuda, cuda:1 and so on. By default a GPU if there is one."""
    weights: str | None = None
    """A local file of the backbone's weights, instead of a download."""


# Groups of flags that take no prefix.
Source = Annotated[SourceSettings, tyro.conf.arg(name="")]
Running = Annotated[Runtime, tyro.conf.arg(name="")]


def run(name: str, command: Callable[..., int | None], arguments: list[str]) -> int | None:
    @functools.wraps(command)
    def start(*values: Any, **options: Any) -> int | None:
        show_notes(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
        needs_torch = _needs_torch(name, values)
        if needs_torch or name != "predict":  # with an exported file it would only raise the peak
            keep_freed_memory()
        if needs_torch:
            import_for_good("fas.models")
            _follow_cpu_quota()
        if "settings" in options:
            options["settings"] = _given(dataclasses.asdict(options["settings"]), arguments)
        return command(*values, **options)

    return tyro.cli(start, args=arguments, prog=f"fas {name}")


def _needs_torch(name: str, values: tuple[Any, ...]) -> bool:
    if name == "predict":
        return values[0].is_dir() or values[0].suffix == ".safetensors"
    return name not in WITHOUT_MODEL


def _follow_cpu_quota() -> None:
    import torch

    torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))


def _given(values: dict[str, Any], arguments: list[str], prefix: str = "") -> dict[str, Any]:
    """Only the settings that a flag names. The others are for a recipe or a configuration file to fill."""
    flags = {word.partition("=")[0].replace("_", "-") for word in arguments}
    given = {}
    for name, value in values.items():
        flag = name.replace("_", "-")
        if {f"--{prefix}{flag}", f"--{prefix}no-{flag}"} & flags:
            given[name] = value
        elif isinstance(value, dict) and any(word.startswith(f"--{prefix}{flag}.") for word in flags):
            given[name] = _given(value, arguments, f"{prefix}{flag}.")
    return given

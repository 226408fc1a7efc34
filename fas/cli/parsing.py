"""A command is a function. Its flags come from its signature, and its help from its docstring."""

import argparse
import dataclasses
import functools
import inspect
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from fas.errors import FasError
from fas.files import read_text
from fas.memory import import_for_good, keep_freed_memory
from fas.settings.fields import from_dict
from fas.settings.model import Kernels, Precision
from fas.settings.source import SourceSettings
from fas.settings.training import TrainSettings

if TYPE_CHECKING:
    from fas.runs.detector import Detector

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

    def load(self, run: Path) -> "Detector":
        from fas.runs.detector import load

        return load(run, **dataclasses.asdict(self))


# Groups of flags that take no prefix.
Training = Annotated[TrainSettings, tyro.conf.arg(name="")]
Source = Annotated[SourceSettings, tyro.conf.arg(name="")]
Running = Annotated[Runtime, tyro.conf.arg(name="")]


def run(name: str, command: Callable[..., int | None], arguments: list[str]) -> int | None:
    @functools.wraps(command)
    def start(*values: Any, **options: Any) -> int | None:
        _show_notes()
        keep_freed_memory()
        if name not in WITHOUT_MODEL:
            import_for_good("fas.models")
        return command(*values, **options)

    signature = inspect.signature(command)
    if "config" in signature.parameters and (settings := _configured(arguments)):  # as defaults, so flags override them
        parameters = [p.replace(default=settings) if p.name == "settings" else p for p in signature.parameters.values()]
        start.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return tyro.cli(start, args=arguments, prog=f"fas {name}")


def _configured(arguments: list[str]) -> TrainSettings | None:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    if not (path := finder.parse_known_args(arguments)[0].config):
        return None
    import yaml

    text = read_text(path)
    try:
        return from_dict(TrainSettings, yaml.safe_load(text) or {})
    except (yaml.YAMLError, FasError) as error:
        raise FasError(f"{path}: {error}") from None


def _show_notes() -> None:
    from fas.progress import console, log

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            console.print(record.getMessage(), soft_wrap=True)  # above any progress bar

    log.handlers, log.propagate = [Notes()], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)

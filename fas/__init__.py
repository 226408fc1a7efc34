"""Face anti-spoofing on fused kernels. Nothing heavy loads until a name is used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fas import evaluation, methods, nn, ops
    from fas.data.prepare import prepare
    from fas.errors import FasError
    from fas.methods import register_method
    from fas.models import create_model
    from fas.nn import add_adapters
    from fas.progress import show_notes
    from fas.protocols.experiment import protocol
    from fas.report.comparing import compare
    from fas.runs.detector import load
    from fas.runs.evaluating import calibrate, evaluate
    from fas.runs.export import export
    from fas.training.api import adapt, save_run, train

__version__ = "0.2.0"
__all__ = [
    "FasError",
    "adapt",
    "add_adapters",
    "calibrate",
    "compare",
    "create_model",
    "evaluate",
    "evaluation",
    "export",
    "load",
    "methods",
    "nn",
    "ops",
    "prepare",
    "protocol",
    "register_method",
    "save_run",
    "show_notes",
    "train",
]

_HOMES = {
    "FasError": "errors",
    "adapt": "training.api",
    "add_adapters": "nn",
    "calibrate": "runs.evaluating",
    "compare": "report.comparing",
    "create_model": "models",
    "evaluate": "runs.evaluating",
    "export": "runs.export",
    "load": "runs.detector",
    "prepare": "data.prepare",
    "protocol": "protocols.experiment",
    "register_method": "methods",
    "save_run": "training.api",
    "show_notes": "progress",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"fas.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"fas.{name}")
    raise AttributeError(f"module 'fas' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

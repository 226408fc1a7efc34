"""Face anti-spoofing on fused kernels. Nothing heavy loads until a name is used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fas import evaluation, nn, ops
    from fas.errors import FasError
    from fas.models import create_model
    from fas.nn import add_adapters
    from fas.runs.detector import load

__version__ = "0.1.0"
__all__ = ["FasError", "add_adapters", "create_model", "evaluation", "load", "nn", "ops"]

_HOMES = {"FasError": "errors", "add_adapters": "nn", "create_model": "models", "load": "runs.detector"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"fas.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"fas.{name}")
    raise AttributeError(f"module 'fas' has no attribute {name!r}")

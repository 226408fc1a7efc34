"""The table of methods. It holds where each class is, so that naming a method imports nothing heavy."""

import pkgutil
from importlib import metadata
from typing import Any

from fas.errors import FasError, suggestion

ENTRY_POINTS = "fas.methods"
BUILT_IN = {
    "s-adapter": "fas.methods.s_adapter:SAdapterModel",
    "s-cptl": "fas.methods.s_cptl:SCptlModel",
    "combined": "fas.methods.combined:CombinedModel",
}
registered: dict[str, type] = {}  # by fas.register_method


def method_class(name: str) -> Any:
    """The name may come from a run, so it is only ever looked up: code comes from this process or its packages."""
    if name in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[name])
    if name in registered:
        return registered[name]
    installed = metadata.entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        raise FasError(
            f"unknown method {name!r}. {suggestion(name, [*BUILT_IN, *registered, *installed.names])} "
            "For a method from elsewhere, install its package or call fas.register_method first"
        )
    try:
        return installed[name].load()
    except (ImportError, AttributeError) as error:
        raise FasError(f"method {name!r} is installed as {installed[name].value}, which fails: {error}") from error


def default_backbone(method: str) -> str:
    return method_class(method).default_backbone


def default_batch_size(method: str) -> int:
    return method_class(method).default_batch_size

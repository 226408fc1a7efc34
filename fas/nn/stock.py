"""Whether a kernel may stand in for a module. If not, the module is called.

It is asked at every call, so nothing that a user does to a model later can be missed.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from fas.ops import private

Classes = dict[type, Callable[..., Any]]


def classes(*kinds: type[nn.Module]) -> Classes:
    """With the `forward` that each has now, so that a patch of the class is seen too."""
    return {kind: kind.forward for kind in kinds}


def is_stock(module: Any, kinds: Classes) -> bool:
    """Exactly one of these classes: not subclassed, wrapped, patched or hooked."""
    kind = type(module)
    return kind in kinds and kind.forward is kinds[kind] and not private.is_intercepted(module)


_IDENTITY = classes(nn.Identity)
_DROPOUT = classes(nn.Dropout)


def is_idle(module: Any) -> bool:
    """Absent, or sure to return its input."""
    if type(module) is nn.Dropout:
        return is_stock(module, _DROPOUT) and not (module.p and module.training)
    return module is None or is_stock(module, _IDENTITY)

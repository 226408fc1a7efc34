"""Whether a kernel may stand in for a module. If not, the module is called.

It is asked at every call, so nothing that a user does to a model later can be missed.
"""

import inspect
from collections.abc import Callable, Sequence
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


_LIBRARY_CLASSES = ("fas.", "timm.", "open_clip.", "torch.nn.modules.")
_LIBRARIES = ("fas", "timm", "open_clip", "torch", "typing_extensions")  # the last wraps what is deprecated


def runs_only_library_code(modules: Sequence[nn.Module]) -> bool:
    """Whether none has a hook, a class or a method that a user wrote. Such code may do anything at each call."""
    if any(private.is_intercepted(module) or any(map(callable, vars(module).values())) for module in modules):
        return False
    functions = (member for name, member in vars(nn.functional).items() if name.islower() and name[0] != "_")
    if not all(inspect.isbuiltin(member) or _is_library_code(member) for member in functions):
        return False  # tools for attention maps patch those
    kinds = {kind for module in modules for kind in type(module).__mro__} - {object}
    if not all(kind.__module__.startswith(_LIBRARY_CLASSES) for kind in kinds):
        return False
    return all(_is_library_code(member) for kind in kinds for member in vars(kind).values())


def _is_library_code(member: Any) -> bool:
    """Or no code at all."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if not inspect.isfunction(member):
        return isinstance(member, type) or inspect.isgetsetdescriptor(member) or not _acts(member)
    package = member.__globals__.get("__name__", "").partition(".")[0]  # `functools.wraps` would disguise `__module__`
    return package in _LIBRARIES and _is_library_code(getattr(member, "__wrapped__", None))


def _acts(member: Any) -> bool:
    return callable(member) or hasattr(member, "__get__")

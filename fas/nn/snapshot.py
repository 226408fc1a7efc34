"""Tells whether a model is still as it was, in a small part of the time that calling it takes."""

import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fas.ops import native, private

UNWATCHED = "_fas_replays"  # the one attribute of a root that may change

_DTYPE = operator.attrgetter("dtype")


class Snapshot:
    """Of every attribute, child, hook and class of some modules and of those in them, and of where each tensor lies.

    Values that are written into a tensor are no change, unless something was derived from the earlier ones.
    It holds no reference to the roots, so one of them may keep it.
    """

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        roots = list(roots)
        modules = [module for root in roots for module in root.modules()]
        classes = {kind for module in modules for kind in type(module).__mro__}
        self.holders: list[Any] = [*private.global_hooks(), vars(nn.functional), *classes]
        for module in modules:
            if module not in roots:
                self.holders.append(module)
            self.holders += private.tables(module)
            self.holders += [value for name, value in vars(module).items() if _is_public_container(name, value)]

        contents = native.cpu_extension().contents
        self.of_roots = contents(_stand_ins(roots))
        self.tensors = [value for value in self.of_roots + contents(self.holders) if isinstance(value, Tensor)]
        self.aliases = [tensor.detach() for tensor in self.tensors]  # which an assignment to `.data` leaves behind
        self.watched = []
        for tensor in self.tensors:
            storage = tensor.untyped_storage()
            self.holders.append(vars(storage))  # where fas.ops.derived keeps its values
            if hasattr(storage, "fas_kept"):
                self.holders.append(storage.fas_kept.values)
                if private.is_unwritten(tensor):  # or else `derived` makes them anew, or compares, at its next use
                    self.watched.append(tensor)
        self.contents = contents(self.holders)
        self.places = self._places()

    def holds(self, roots: Iterable[nn.Module]) -> bool:
        have_contents = native.cpu_extension().have_contents
        return (
            have_contents(_stand_ins(roots), self.of_roots)
            and have_contents(self.holders, self.contents)
            and self._places() == self.places
            and all(map(Tensor.is_set_to, self.tensors, self.aliases))
            and all(map(private.is_unwritten, self.watched))
        )

    def _places(self) -> list[Any]:
        """What `is_set_to` leaves out. Memory moves under its tensors when it is shared or resized."""
        return [*map(private.memory_address, self.tensors), *map(_DTYPE, self.tensors)]


def _is_public_container(name: str, value: Any) -> bool:
    return isinstance(value, list | dict) and not name.startswith("_")


def _stand_ins(roots: Iterable[nn.Module]) -> list[dict[str, Any]]:
    """Each one's class and watched attributes."""
    stand_ins = [{"__class__": type(root), **vars(root)} for root in roots]
    for attributes in stand_ins:
        attributes.pop(UNWATCHED, None)
    return stand_ins

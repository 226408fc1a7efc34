"""Tells whether modules are still as they were, in a small part of the time that calling them takes."""

import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fas.ops import native, private

_DTYPE = operator.attrgetter("dtype")


class Snapshot:
    """Of every attribute, child, hook and class of some modules and of those in them, and of where each tensor lies.

    Values that are written into a tensor are no change, unless something was derived from the earlier ones.
    """

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self.roots = list(roots)
        modules = [module for root in self.roots for module in root.modules()]
        classes = {kind for module in modules for kind in type(module).__mro__}
        self.holders: list[Any] = [*private.global_hooks(), *classes]
        for module in modules:
            self.holders += [module, *private.tables(module)]

        found = native.cpu_extension().contents(self.holders)
        self.tensors = [value for value in found if isinstance(value, Tensor)]
        self.aliases = [tensor.detach() for tensor in self.tensors]  # which an assignment to `.data` leaves behind
        self.watched = []
        for tensor in self.tensors:
            storage = tensor.untyped_storage()
            self.holders.append(vars(storage))  # where fas.ops.derived keeps its values
            if hasattr(storage, "fas_kept"):
                self.holders.append(storage.fas_kept.values)
                if private.is_unwritten(tensor):  # or else `derived` makes them anew, or compares, at its next use
                    self.watched.append(tensor)
        self.contents = native.cpu_extension().contents(self.holders)
        self.places = self._places()

    def holds(self, roots: Iterable[nn.Module]) -> bool:
        return (
            list(roots) == self.roots
            and native.cpu_extension().have_contents(self.holders, self.contents)
            and self._places() == self.places
            and all(map(Tensor.is_set_to, self.tensors, self.aliases))
            and all(map(private.is_unwritten, self.watched))
        )

    def _places(self) -> list[Any]:
        """What `is_set_to` leaves out. Memory moves under its tensors when it is shared or resized."""
        return [*map(private.memory_address, self.tensors), *map(_DTYPE, self.tensors)]

"""Keeps the copy of a frozen CPU weight that is laid out for its matrix product."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor

Packed = TypeVar("Packed")

# Keyed by storage, so that a packed copy lives as long as its weight and follows `.to()`.
_copies: WeakKeyDictionary[Any, dict[Any, tuple[Any, Any]]] = WeakKeyDictionary()


def packed(weight: Tensor, pack: Callable[[Tensor], Packed]) -> Packed:
    """`pack(weight)`, which runs again only once the weight has changed."""
    storage, address = weight.untyped_storage(), weight.data_ptr()
    views, key = _copies.setdefault(storage, {}), (address - storage.data_ptr(), weight.shape, weight.stride(), pack)
    # A change through `.data` leaves the version alone, so the first values are compared too.
    state = weight.is_inference() or weight._version, ctypes.string_at(address, min(256, storage.nbytes() - key[0]))
    if not (known := views.get(key)) or known[0] != state:
        known = views[key] = state, pack(weight.detach())
    return known[1]

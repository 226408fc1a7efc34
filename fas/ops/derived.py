"""What is computed from a frozen CPU weight and kept, such as its 8-bit codes.

It is kept on the weight's own memory, so it lives as long as that does and is never saved or copied. Any
write to that memory drops it, through whichever tensor: version counters would miss `.data` and inference mode.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fas.ops import private

_marking = threading.Lock()


@dataclass
class _Kept:
    values: dict[Any, Any] = field(default_factory=dict)
    snapshot: Tensor | None = None  # of memory that NumPy or another process can write to unseen


def derived[Value](weight: Tensor, make: Callable[..., Value], *arguments: Any) -> Value:
    """`make(weight, *arguments)`, which runs again only once the weight may have changed."""
    storage: Any = weight.untyped_storage()
    kept = getattr(storage, "fas_kept", None)
    if kept is None or not _is_unchanged(weight, storage, kept):
        kept = _Kept()
    key = (make, arguments, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
    if key not in kept.values:
        with torch.inference_mode(False), torch.no_grad():  # it may serve a training step later
            kept.values[key] = make(weight.detach(), *arguments)
            with _marking:
                if not (storage.resizable() and private.watch(weight.detach())):
                    kept.snapshot = _as_bytes(storage).clone()
                storage.fas_kept = kept
    return kept.values[key]


def stamp(weight: Tensor) -> object:
    """The same object for as long as the weight is unchanged."""
    return derived(weight, _new_stamp)


def _new_stamp(_: Tensor) -> object:
    return object()


def _is_unchanged(weight: Tensor, storage: torch.UntypedStorage, kept: _Kept) -> bool:
    if kept.snapshot is None:
        return private.is_unwritten(weight)
    return torch.equal(kept.snapshot, _as_bytes(storage))


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)

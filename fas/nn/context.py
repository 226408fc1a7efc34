"""What blocks need to know about the call that they are part of."""

import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fas.nn.adapter import Grid, Taps
from fas.nn.frozen import autocast_dtype
from fas.ops.native import sum_dtype


@dataclass
class ForwardPass:
    """One call of a ViT. timm hands its blocks nothing but tokens, so they find the rest with `current_pass`."""

    vit: nn.Module | None = None
    grid: Grid | None = None
    checkpointing: bool = False
    trimmed: nn.Module | None = None  # the blocks, if nothing but the class token is read of their output
    taps: list[Taps] | None = None  # to be filled, if anyone reads them
    tapped: int = 0  # the last block's taps must cover this many of the first images
    kept_from: int | None = None  # from this block on, each one's `normed` is kept

    def record(self, taps: Taps) -> None:
        """The other wide values are kept of the last block alone."""
        if self.taps is None:
            return
        if self.taps:
            last = self.taps[-1]
            kept = self.kept_from is not None and len(self.taps) > self.kept_from
            self.taps[-1] = Taps(normed=last.normed if kept else None, mixed=last.mixed)
        self.taps.append(taps)


_thread = threading.local()


def current_pass() -> ForwardPass:
    """An empty one for a block that is called by itself."""
    return getattr(_thread, "forward_pass", None) or ForwardPass()


def within(forward_pass: ForwardPass, function: Any, *arguments: Any, **options: Any) -> Any:
    """Calls `function`, with this as the thread's current pass until it returns."""
    outer = getattr(_thread, "forward_pass", None)
    _thread.forward_pass = forward_pass
    try:
        return function(*arguments, **options)
    finally:
        _thread.forward_pass = outer


class Types(NamedTuple):
    """The operations take explicit types, with autocast off. Modules are called under the caller's autocast."""

    outer: torch.dtype  # of the tokens, as the caller has them
    compute: torch.dtype  # of the frozen products
    wide: torch.dtype  # of the residual stream and the adapters
    autocast_device: str | None

    @staticmethod
    def of(x: Tensor) -> "Types":
        narrow = autocast_dtype(x)
        return Types(x.dtype, narrow or x.dtype, sum_dtype(x.dtype), x.device.type if narrow else None)

    def autocast(self, enabled: bool) -> AbstractContextManager[Any]:
        if self.autocast_device is None:
            return nullcontext()
        return torch.autocast(self.autocast_device, self.compute, enabled=enabled)

    def call(self, module: Any, *arguments: Any, **options: Any) -> Tensor:
        with self.autocast(True):
            return module(*arguments, **options)

"""What lies around a frozen branch: the norm before it, its scale and drop path, and the adapter beside it.

The junction does as much of that as is stock, and the rest is called. What a branch adds to the residual is
left pending, for the next junction to add as it normalises.
"""

import inspect
from typing import Any, NamedTuple

import timm.layers
import torch
from torch import Tensor, nn

from fas.nn.adapter import Grid, SAdapter, Taps
from fas.nn.context import Types
from fas.nn.frozen import weight_and_bias
from fas.nn.stock import classes, is_idle, is_stock
from fas.ops import private
from fas.ops.junction import MAX_WIDTH, Affine, Bottleneck, Joined, Update, junction
from fas.ops.registration import needs_gradient

_NORM = classes(nn.LayerNorm, timm.layers.LayerNorm)
_LAYER_SCALE = classes(timm.layers.LayerScale)
_DROP_PATH = classes(timm.layers.DropPath)
_ADAPTER = classes(SAdapter)
_LINEAR = classes(nn.Linear)


class Residual(NamedTuple):
    total: Tensor
    pending: Update = Update()

    def settle(self, types: Types, kernels: str) -> Tensor:
        """The stream with what is pending added."""
        total, pending = self
        if pending.branch is None:
            return total
        if pending.hidden is None:
            return total + (pending.branch if pending.scale is None else pending.branch * pending.scale)
        dim = total.shape[2]
        unread_norm = Affine(total.new_ones(dim), total.new_zeros(dim))
        prefix_tokens = pending.hidden.prefix.shape[1]
        return junction(total, pending, unread_norm, 1.0, None, prefix_tokens, types.compute, kernels=kernels).total


class Half:
    """Made anew for each call, from the modules as they then are. A part's weights are None where it is called."""

    def __init__(self, block: Any, names: tuple[str, ...], types: Types, grid: Grid) -> None:
        norm, scale, drop_path, adapter, merge = names
        parts: Any = private.children(block)
        self.types = types
        self.grid = grid
        self.kernels: str = block.kernels
        self.prefix_tokens: int = block.prefix_tokens
        self.serial = block.placement == "serial"
        self.norm = parts[norm]
        self.scale = parts[scale] if scale in parts else getattr(block, scale)  # a module, a parameter or None
        self.drop_path = parts[drop_path]
        self.adapter = parts.get(adapter)
        self.merge = parts.get(merge)

        self.norm_weights = self._affine(self.norm, _NORM)
        if self.norm_weights and needs_gradient(*self.norm_weights):
            self.norm_weights = None
        self.fuses_scale, self.gamma = self._plan_scale()
        self.down, self.up = self._plan_adapter()
        self.fused = bool(self.norm_weights and self.fuses_scale and (self.up or self.adapter is None))

    def _affine(self, module: nn.Module | None, kinds: Any) -> Affine | None:
        if not is_stock(module, kinds):
            return None
        weight, bias = weight_and_bias(module)
        if weight is None or bias is None:
            return None
        wide = self.types.wide
        return Affine(weight, bias) if weight.dtype is bias.dtype is wide else Affine(weight.to(wide), bias.to(wide))

    def _plan_scale(self) -> tuple[bool, Tensor | None]:
        if not (is_idle(self.drop_path) or (is_stock(self.drop_path, _DROP_PATH) and not self.drop_path.training)):
            return False, None
        gamma = self.scale.gamma if is_stock(self.scale, _LAYER_SCALE) else self.scale
        if not isinstance(gamma, Tensor):
            return is_idle(gamma), None
        if needs_gradient(gamma):
            return False, None
        return True, gamma.to(self.types.wide)

    def _plan_adapter(self) -> tuple[Affine | None, Affine | None]:
        adapter = self.adapter
        if self.serial or self.merge is not None or not self.norm_weights or not is_stock(adapter, _ADAPTER):
            return None, None
        parts = private.children(adapter)
        down, up = self._affine(parts["down"], _LINEAR), self._affine(parts["up"], _LINEAR)
        fits = adapter.kind != "linear" and adapter.prefix_tokens == self.prefix_tokens
        if not (down and up and fits and up.weight.shape[1] <= MAX_WIDTH):
            return None, None
        return down, up

    def draw_mask(self, tokens: Tensor) -> Tensor | None:
        return self.adapter.draw_mask(tokens) if self.up else None

    def open(self, residual: Residual) -> Joined:
        """Adds what is pending, takes the norm, and begins the adapter."""
        types = self.types
        if not self.norm_weights:
            total = residual.settle(types, self.kernels)
            return Joined(total, types.call(self.norm, total.to(types.outer)).to(types.compute), None)
        prefix_tokens = min(self.prefix_tokens, residual.total.shape[1])
        return junction(
            residual.total,
            residual.pending,
            self.norm_weights,
            self.norm.eps,
            self.down,
            prefix_tokens,
            types.compute,
            kernels=self.kernels,
        )

    def close(self, joined: Joined, branch: Tensor, mask: Tensor | None, taps: Taps) -> Residual:
        """Takes the branch's output. The adapter's dropout mask is drawn now unless it is given."""
        types = self.types
        if not self.fuses_scale:
            branch = types.call(self._scale_and_drop, branch)
        if branch.dtype is not types.compute:
            branch = branch.to(types.compute)
        if self.adapter is None:
            return Residual(joined.total, Update(branch, self.gamma))
        if joined.hidden is None:
            return self._call_adapter(joined, Update(branch, self.gamma), taps)
        hidden = self._mix(joined.hidden)
        taps.mixed = hidden.patches
        if mask is None:
            mask = self.draw_mask(branch)
        return Residual(joined.total, Update(branch, self.gamma, hidden, self.up, mask, self.adapter.dropout))

    def _scale_and_drop(self, branch: Tensor) -> Tensor:
        if isinstance(self.scale, Tensor):
            branch = branch * self.scale
        elif self.scale is not None:
            branch = self.scale(branch)
        return self.drop_path(branch)

    def _mix(self, hidden: Bottleneck) -> Bottleneck:
        """The adapter's narrow middle."""
        prefix = self.adapter.mix_prefix(hidden.prefix)
        if not hidden.patches.shape[1]:  # the class token alone
            return Bottleneck(prefix, prefix[:, :0])
        return Bottleneck(prefix, self.adapter.mix_patches(hidden.patches, self.grid))

    def _call_adapter(self, joined: Joined, update: Update, taps: Taps) -> Residual:
        types = self.types
        tokens = joined.normed
        if self.serial:
            assert update.branch is not None
            tokens = update.branch if update.scale is None else (update.branch * update.scale).to(types.compute)
        arguments, options = _accepted(self.adapter, grid=self.grid, taps=taps)
        adapted = types.call(self.adapter, tokens, *arguments, **options).to(types.wide)
        if self.merge is None:
            return Residual(joined.total + adapted, update)
        total = Residual(joined.total, update).settle(types, self.kernels)
        both = torch.cat([total, adapted], 2).to(types.outer)
        return Residual(self.merge(both).to(types.wide))  # not under autocast: the residual stream passes through it


def _accepted(adapter: nn.Module, **offered: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What an adapter's `forward` has room for, beside the tokens."""
    parameters = inspect.signature(adapter.forward).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return tuple(offered.values()), {}
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    return (), {name: value for name, value in offered.items() if takes_any or name in parameters}

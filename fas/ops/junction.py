"""Everything between two frozen branches of a block, in one pass over the wide tokens.

It ends one adapter (activation, dropout, up-projection), adds that and the frozen branch to the
residual, takes the layer norm, and begins the next adapter (down-projection, activation). What is left
of an adapter is only as wide as its bottleneck.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.errors import FasError
from fas.ops import junction_operator, native, selfcheck
from fas.ops.backends import REFERENCE, select_for
from fas.ops.checks import require_frozen, require_like
from fas.ops.registration import needs_gradient

MAX_WIDTH = 64  # of either projection


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class Bottleneck(NamedTuple):
    """An adapter's narrow tokens, in two dense parts."""

    prefix: Tensor  # [B, P, width]
    patches: Tensor  # [B, N - P, width]


class Update(NamedTuple):
    """What one half of a block adds to the residual."""

    branch: Tensor | None = None  # [B, N, D]
    scale: Tensor | None = None  # [D]: layer scale, on the branch alone
    hidden: Bottleneck | None = None
    up: Affine | None = None
    mask: Tensor | None = None  # [B, N, width] of bool: what dropout leaves
    dropout: float = 0.0


class Joined(NamedTuple):
    total: Tensor
    normed: Tensor
    hidden: Bottleneck | None


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def reference(
    residual: Tensor,
    update: Update,
    norm: Affine,
    eps: float,
    down: Affine | None,
    prefix_tokens: int,
    dtype: torch.dtype,
) -> Joined:
    total = residual
    if update.branch is not None:
        total = total + (update.branch if update.scale is None else update.branch * update.scale)
    if update.hidden and update.up:
        hidden = quick_gelu(torch.cat(update.hidden, 1))
        if update.mask is not None:
            hidden = hidden * update.mask / (1 - update.dropout)
        total = total + F.linear(hidden, *update.up)
    normed = F.layer_norm(total, total.shape[-1:], *norm, eps)
    if not down:
        return Joined(total, normed.to(dtype), None)
    hidden = quick_gelu(F.linear(normed, *down))
    return Joined(total, normed.to(dtype), Bottleneck(hidden[:, :prefix_tokens], hidden[:, prefix_tokens:]))


def junction(
    residual: Tensor,
    update: Update,
    norm: Affine,
    eps: float,
    down: Affine | None,
    prefix_tokens: int,
    dtype: torch.dtype,
    *,
    kernels: str = "auto",
) -> Joined:
    """`reference`, fused. The branch and the normed tokens have `dtype`; all else is fp32, or fp64 with it.

    The norm and the layer scale are frozen.
    """
    backend = select_for("junction", kernels, residual.device, dtype)
    if backend == REFERENCE or not residual.numel():
        return reference(residual, update, norm, eps, down, prefix_tokens, dtype)
    _check(residual, update, norm, down, prefix_tokens, dtype)
    prefix, patches = update.hidden or (None, None)
    up_weight, up_bias = update.up or (None, None)
    down_weight, down_bias = down or (None, None)
    learns_earlier = needs_gradient(residual, update.branch, prefix, patches, up_weight, up_bias)
    save = learns_earlier or needs_gradient(down_weight, down_bias)
    total, normed, next_prefix, next_patches, *_ = junction_operator.forward(
        residual=residual,
        branch=update.branch,
        scale=update.scale,
        prefix=prefix,
        patches=patches,
        mask=update.mask,
        up_weight=up_weight,
        up_bias=up_bias,
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        down_weight=down_weight,
        down_bias=down_bias,
        prefix_tokens=prefix_tokens,
        eps=eps,
        mask_scale=1 / (1 - update.dropout),
        dtype=dtype,
        save=save,
        backend=backend,
    )
    if save and not learns_earlier:  # so the next branch needs no backward pass
        total = total.detach()
        normed = normed.detach()
    return Joined(total, normed, Bottleneck(next_prefix, next_patches) if down else None)


def _check(
    residual: Tensor, update: Update, norm: Affine, down: Affine | None, prefix_tokens: int, dtype: torch.dtype
) -> None:
    batch, tokens, dim = residual.shape
    up, hidden = update.up, update.hidden
    up_width = up.weight.shape[1] if up else 0
    down_width = down.weight.shape[0] if down else 0
    if max(up_width, down_width) > MAX_WIDTH or not 0 <= prefix_tokens <= tokens or (up is None) != (hidden is None):
        raise FasError(f"junction: an adapter must be whole, and at most {MAX_WIDTH} wide")
    wide, device = native.sum_dtype(dtype), residual.device
    require_like("junction", "residual", residual, (batch, tokens, dim), wide, device)
    require_like("junction", "branch", update.branch, (batch, tokens, dim), dtype, device)
    require_like("junction", "scale", update.scale, (dim,), wide, device)
    require_like("junction", "mask", update.mask, (batch, tokens, up_width), torch.bool, device)
    require_like("junction", "norm.weight", norm.weight, (dim,), wide, device)
    require_like("junction", "norm.bias", norm.bias, (dim,), wide, device)
    if up and hidden:
        require_like("junction", "prefix", hidden.prefix, (batch, prefix_tokens, up_width), wide, device)
        require_like("junction", "patches", hidden.patches, (batch, tokens - prefix_tokens, up_width), wide, device)
        require_like("junction", "up.weight", up.weight, (dim, up_width), wide, device)
        require_like("junction", "up.bias", up.bias, (dim,), wide, device)
    if down:
        require_like("junction", "down.weight", down.weight, (down_width, dim), wide, device)
        require_like("junction", "down.bias", down.bias, (down_width,), wide, device)
    require_frozen("junction", update.scale, norm.weight, norm.bias)


def _small_case(
    branch: Tensor,
    residual: Tensor,
    hidden: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    *,
    kernels: str,
) -> Tensor:
    narrow = Bottleneck(hidden[:, :1], hidden[:, 1:])
    update = Update(branch, hidden=narrow, up=Affine(up_weight, up_bias), mask=hidden > 0, dropout=0.5)
    norm = Affine(residual.detach()[0, 0], residual.detach()[0, 1])
    joined = junction(residual, update, norm, 1e-6, Affine(down_weight, down_bias), 1, branch.dtype, kernels=kernels)
    assert joined.hidden
    return torch.cat([joined.total, joined.normed, torch.cat(joined.hidden, 1)], 2)


selfcheck.CASES["junction"] = selfcheck.Case(
    "junction", _small_case, [(2, 21, 96), (2, 21, 96), (2, 21, 8), (96, 8), (96,), (8, 96), (8,)]
)

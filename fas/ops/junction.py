"""Everything between two frozen branches of a block, in one pass over the wide tokens.

It ends one adapter (activation, dropout, up-projection), adds that and the frozen branch to the
residual, takes the layer norm, and begins the next adapter (down-projection, activation). What is left
of an adapter is only as wide as its bottleneck.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fas.errors import FasError
from fas.ops import native
from fas.ops.backends import select, triton_kernels
from fas.ops.checks import require_frozen, require_like
from fas.ops.registration import operator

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
    keep: Tensor | None = None  # [B, N, width] of bool: the dropout mask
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
        if update.keep is not None:
            hidden = hidden * update.keep / (1 - update.dropout)
        total = total + F.linear(hidden, *update.up)
    normed = F.layer_norm(total, total.shape[-1:], *norm, eps)
    if not down:
        return Joined(total, normed.to(dtype), None)
    hidden = quick_gelu(F.linear(normed, *down))
    return Joined(total, normed.to(dtype), Bottleneck(hidden[:, :prefix_tokens], hidden[:, prefix_tokens:]))


def junction(
    residual: Tensor, update: Update, norm: Affine, eps: float, down: Affine | None, prefix_tokens: int,
    dtype: torch.dtype, *, kernels: str = "auto",
) -> Joined:  # fmt: skip
    """`reference`, fused. The branch and the normed tokens have `dtype`; all else is fp32, or fp64 with it.

    The norm and the layer scale are frozen.
    """
    backend = select(kernels, residual.device, dtype)
    if backend == "cuda":  # which has no junction. `auto` comes to it only after passing over Triton
        backend = select("reference" if kernels == "auto" else "triton", residual.device, dtype)
    if backend == "reference" or not residual.numel():
        return reference(residual, update, norm, eps, down, prefix_tokens, dtype)
    _check(residual, update, norm, down, prefix_tokens, dtype)
    absent = None, None
    tensors = residual, update.branch, update.scale, *(update.hidden or absent), update.keep
    tensors += *(update.up or absent), *norm, *(down or absent)
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    settings = prefix_tokens, eps, 1 / (1 - update.dropout), dtype, backend
    total, normed, prefix, patches, *_ = _forward(*tensors, *settings, keep)
    if keep and not any(t is not None and t.requires_grad for t in tensors[:-2]):
        total, normed = total.detach(), normed.detach()  # only `down` learns, so the next branch needs no backward
    return Joined(total, normed, Bottleneck(prefix, patches) if down else None)


def _check(
    residual: Tensor, update: Update, norm: Affine, down: Affine | None, prefix: int, dtype: torch.dtype
) -> None:
    batch, tokens, dim = residual.shape
    up_width, down_width = update.up.weight.shape[1] if update.up else 0, down.weight.shape[0] if down else 0
    if (
        max(up_width, down_width) > MAX_WIDTH
        or not 0 <= prefix <= tokens
        or (update.up is None) != (update.hidden is None)
    ):
        raise FasError(f"junction: an adapter must be whole, and at most {MAX_WIDTH} wide")
    wide = native.sum_dtype(dtype)
    expected = [(residual, residual.shape, wide), (update.branch, residual.shape, dtype), (update.scale, (dim,), wide)]
    expected += [(update.keep, (batch, tokens, up_width), torch.bool)]
    for pair, shapes in (
        (update.hidden, [(batch, prefix, up_width), (batch, tokens - prefix, up_width)]),
        (update.up, [(dim, up_width), (dim,)]),
        (norm, [(dim,), (dim,)]),
        (down, [(down_width, dim), (down_width,)]),
    ):
        expected += zip(pair or (), shapes, (wide, wide), strict=False)
    require_like("junction", residual.device, expected)
    require_frozen("junction", update.scale, *norm)


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _sizes(tokens: Tensor, prefix_tokens: int, up_weight: Tensor | None, down_weight: Tensor | None) -> tuple[int, ...]:
    batch, count, dim = tokens.shape
    widths = (0 if up_weight is None else up_weight.shape[1], 0 if down_weight is None else down_weight.shape[0])
    return batch, count, prefix_tokens, dim, *widths


def _new_outputs(residual: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The four results, and then the three tensors that are kept for the backward pass."""
    down_weight, _, prefix, _, _, dtype, _, keep = inputs[-8:]
    batch, tokens, _, dim, _, width = _sizes(residual, prefix, None, down_weight)
    new, kept = residual.new_empty, batch if keep else 0
    return (
        new(residual.shape), new(residual.shape, dtype=dtype),
        new((batch, prefix, width)), new((batch, tokens - prefix, width)),
        new((kept, tokens, dim), dtype=dtype), new((kept, tokens)), new((kept, tokens, width)),
    )  # fmt: skip


def _run_forward(
    residual: Tensor, branch: Tensor | None, scale: Tensor | None, prefix: Tensor | None, patches: Tensor | None,
    mask: Tensor | None, up_weight: Tensor | None, up_bias: Tensor | None, norm_weight: Tensor, norm_bias: Tensor,
    down_weight: Tensor | None, down_bias: Tensor | None,
    prefix_tokens: int, eps: float, keep_scale: float, dtype: torch.dtype, backend: str, keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    outputs = _new_outputs(residual, down_weight, down_bias, prefix_tokens, eps, keep_scale, dtype, backend, keep)
    sizes = _sizes(residual, prefix_tokens, up_weight, down_weight)
    tensors = _dense(scale, prefix, patches, mask, up_weight, up_bias, norm_weight, norm_bias, down_weight, down_bias)
    tensors += [*(outputs[4:] if keep else [None] * 3), *_dense(residual, branch), *outputs[:4]]
    if backend == "cpp":
        native.cpu("junction_forward", *sizes, eps, keep_scale, native.DTYPE_CODES[dtype], *tensors, None, None, None)
    else:
        triton_kernels("junction").forward(sizes, eps, keep_scale, tensors)
    return outputs


def _new_gradients(unit: Tensor, inverse: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Of the residual, the branch, the two narrow parts, and the adapters' parameters end to end."""
    up_weight, _, _, down_weight, prefix, _, _, has_branch = inputs[-8:]
    batch, tokens, _, dim, up, down = _sizes(unit, prefix, up_weight, down_weight)
    new = inverse.new_empty
    return (
        new(unit.shape), unit.new_empty(unit.shape if has_branch else (0,)), new((batch, prefix, up)),
        new((batch, tokens - prefix, up)), new((down if up_weight is None else up + 1 + down) * dim + down),
    )  # fmt: skip


def _run_backward(
    unit: Tensor, inverse: Tensor, projected: Tensor,
    grad_total: Tensor | None, grad_normed: Tensor | None, grad_prefix: Tensor | None, grad_patches: Tensor | None,
    scale: Tensor | None, prefix: Tensor | None, patches: Tensor | None, mask: Tensor | None,
    up_weight: Tensor | None, norm_weight: Tensor, norm_bias: Tensor, down_weight: Tensor | None,
    prefix_tokens: int, keep_scale: float, backend: str, has_branch: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    settings = prefix_tokens, keep_scale, backend, has_branch
    gradients = _new_gradients(unit, inverse, up_weight, norm_weight, norm_bias, down_weight, *settings)
    sizes = _sizes(unit, prefix_tokens, up_weight, down_weight)
    tensors = _dense(scale, prefix, patches, mask, up_weight, None, norm_weight, norm_bias, down_weight, None)
    tensors += [unit, inverse, projected, gradients[0], gradients[1] if has_branch else None]
    tensors += [*_dense(grad_total, grad_normed, grad_prefix, grad_patches), *gradients[2:]]
    if backend == "cpp":
        native.cpu("junction_backward", *sizes, 0.0, keep_scale, native.DTYPE_CODES[unit.dtype], *tensors)
    else:
        triton_kernels("junction").backward(sizes, keep_scale, tensors)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    prefix_tokens, _, keep_scale, _, backend, _ = inputs[12:]
    ctx.save_for_backward(*output[4:], *inputs[2:7], *inputs[8:11])
    ctx.mark_non_differentiable(*output[4:])
    ctx.set_materialize_grads(False)
    ctx.settings = prefix_tokens, keep_scale, backend, inputs[1] is not None


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    residual, branch, prefix, patches, parameters = _backward(*saved[:3], *grads[:4], *saved[3:], *ctx.settings)
    _, _, _, dim, up, down = _sizes(residual, 0, saved[7], saved[10])
    up_weight, up_bias, down_weight, down_bias = parameters.split([dim * up, dim if up else 0, down * dim, down])
    found = residual, branch, None, prefix, patches, None, up_weight.view(dim, up), up_bias, None, None
    found += down_weight.view(down, dim), down_bias  # type: ignore[assignment]
    return *(grad if needed else None for grad, needed in zip(found, ctx.needs_input_grad, strict=False)), *[None] * 6


_backward = operator("junction_backward", _run_backward, _new_gradients)
_forward = operator("junction", _run_forward, _new_outputs, _save, _differentiate)

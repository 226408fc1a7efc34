"""The junction of fas/ops/junction.py in Triton. A program takes a few tokens through the wide axis twice:
once for the norm's statistics, and again, from cache, for the results. An absent tensor is None."""

from typing import Any

import torch
import triton
import triton.language as tl

from fas.triton_kernels.activation import quick_gelu
from fas.triton_kernels.common import ROCM, block_size, blocks, dot_for, launch, load, store

# Tokens to a program, and how much of the wide axis it takes at a time. Each backward program writes its own sums for
# the adapters' weights, which cost as much traffic as ten tokens do, so it takes many.
FORWARD_TILE = {"ROWS": 16, "SPAN": 64}
BACKWARD_TILE = {"ROWS": 64, "SPAN": 32}


@triton.jit
def _parts(
    row: tl.tensor, valid: tl.tensor, N: tl.constexpr, P: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Offsets and masks of rows [rows, 1] in a narrow tensor's prefix, and then in its patches."""
    image, token, column = row // N, row % N, tl.arange(0, BLOCK)[None, :]
    exists = valid & (column < WIDTH)
    prefix, patches = (image * P + token) * WIDTH + column, (image * (N - P) + token - P) * WIDTH + column
    return prefix, exists & (token < P), patches, exists & (token >= P)


@triton.jit
def _load_parts(
    prefix: tl.tensor, patches: tl.tensor, row: tl.tensor, valid: tl.tensor,
    N: tl.constexpr, P: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    in_prefix, is_prefix, in_patches, is_patch = _parts(row, valid, N, P, WIDTH, BLOCK)
    values = tl.zeros((row.shape[0], BLOCK), tl.float32)
    if prefix is not None:
        values += load(prefix + in_prefix, is_prefix)
    if patches is not None:
        values += load(patches + in_patches, is_patch)
    return values


@triton.jit
def _store_parts(
    prefix: tl.tensor, patches: tl.tensor, values: tl.tensor, row: tl.tensor, valid: tl.tensor,
    N: tl.constexpr, P: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    in_prefix, is_prefix, in_patches, is_patch = _parts(row, valid, N, P, WIDTH, values.shape[1])
    if prefix is not None:
        store(prefix + in_prefix, values, is_prefix)
    if patches is not None:
        store(patches + in_patches, values, is_patch)


@triton.jit
def _activate(
    prefix: tl.tensor, patches: tl.tensor, dropout_mask: tl.tensor, mask_scale: tl.tensor,
    row: tl.tensor, valid: tl.tensor, N: tl.constexpr, P: tl.constexpr, UP: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    value, slope = quick_gelu(_load_parts(prefix, patches, row, valid, N, P, UP, BLOCK))
    if dropout_mask is not None:
        column = tl.arange(0, BLOCK)[None, :]
        drawn = tl.load(dropout_mask + row * UP + column, mask=valid & (column < UP), other=0)
        kept = tl.where(drawn != 0, mask_scale, 0.0)
        value, slope = value * kept, slope * kept
    return value, slope


@triton.jit(do_not_specialize=["rows"])
def junction_forward(
    residual: tl.tensor, branch: tl.tensor, scale: tl.tensor, prefix: tl.tensor, patches: tl.tensor,
    dropout_mask: tl.tensor, up_weight: tl.tensor, up_bias: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor,
    down_weight: tl.tensor, down_bias: tl.tensor, total: tl.tensor, normed: tl.tensor,
    next_prefix: tl.tensor, next_patches: tl.tensor, unit: tl.tensor, inverse_deviation: tl.tensor,
    projected: tl.tensor, rows: tl.tensor, eps: tl.tensor, mask_scale: tl.tensor,
    N: tl.constexpr, P: tl.constexpr, D: tl.constexpr, UP: tl.constexpr, DOWN: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    TYPE: tl.constexpr = normed.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    valid, narrow = row < rows, tl.arange(0, BLOCK)
    if UP:
        activated, _ = _activate(prefix, patches, dropout_mask, mask_scale, row, valid, N, P, UP, BLOCK)

    # Each span's mean and squares are merged into the row's, which takes no difference of large sums.
    mean, squares = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, D, SPAN):
        d = start + tl.arange(0, SPAN)[None, :]
        at, mask = row * D + d, valid & (d < D)
        x = load(residual + at, mask)
        if branch is not None:
            added = load(branch + at, mask)
            if scale is not None:
                added *= load(scale + d, d < D)
            x += added
        if UP:
            up = load(up_weight + d * UP + narrow[:, None], (d < D) & (narrow < UP)[:, None])
            x += dot_for(activated, up, TYPE) + load(up_bias + d, d < D)
        store(total + at, x, mask)
        count = tl.minimum(D - start, SPAN).to(tl.float32)
        own = tl.sum(x, 1, keep_dims=True) / count
        centred, step = tl.where(d < D, x - own, 0.0), own - mean
        squares += tl.sum(centred * centred, 1, keep_dims=True) + step * step * (start * count / (start + count))
        mean += step * (count / (start + count))
    inverse = 1.0 / tl.sqrt(squares / D + eps)

    tl.debug_barrier()  # this program now reads back the totals that its other threads wrote
    hidden = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, D, SPAN):
        d = start + tl.arange(0, SPAN)[None, :]
        at, mask = row * D + d, valid & (d < D)
        value = (load(total + at, mask) - mean) * inverse
        affine = value * load(norm_weight + d, d < D) + load(norm_bias + d, d < D)
        store(normed + at, affine, mask)
        if unit is not None:
            store(unit + at, value, mask)
        if DOWN:
            down = load(down_weight + narrow[:, None] * D + d, (d < D) & (narrow < DOWN)[:, None])
            hidden += dot_for(affine, tl.trans(down), TYPE)
    if unit is not None:
        store(inverse_deviation + row, inverse, valid)
    if DOWN:
        hidden += load(down_bias + narrow, narrow < DOWN)[None, :]
        if unit is not None:
            store(projected + row * DOWN + narrow[None, :], hidden, valid & (narrow < DOWN)[None, :])
        result, _ = quick_gelu(hidden)
        _store_parts(next_prefix, next_patches, result, row, valid, N, P, DOWN)


@triton.jit
def _grad_unit(
    grad_normed: tl.tensor, grad_hidden: tl.tensor, down_weight: tl.tensor, norm_weight: tl.tensor,
    row: tl.tensor, valid: tl.tensor, d: tl.tensor, D: tl.constexpr, DOWN: tl.constexpr, TYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    grad = tl.zeros((row.shape[0], d.shape[1]), tl.float32)
    if DOWN:
        narrow = tl.arange(0, grad_hidden.shape[1])[:, None]
        down = load(down_weight + narrow * D + d, (d < D) & (narrow < DOWN))
        grad = tl.trans(dot_for(tl.trans(down), tl.trans(grad_hidden), TYPE))
    if grad_normed is not None:
        grad += load(grad_normed + row * D + d, valid & (d < D))
    return grad * load(norm_weight + d, d < D)


@triton.jit(do_not_specialize=["rows"])
def junction_backward(
    scale: tl.tensor, prefix: tl.tensor, patches: tl.tensor, dropout_mask: tl.tensor, up_weight: tl.tensor,
    norm_weight: tl.tensor, norm_bias: tl.tensor, down_weight: tl.tensor,
    unit: tl.tensor, inverse_deviation: tl.tensor, projected: tl.tensor,
    grad_residual: tl.tensor, grad_branch: tl.tensor,
    grad_total: tl.tensor, grad_normed: tl.tensor, grad_next_prefix: tl.tensor, grad_next_patches: tl.tensor,
    grad_prefix: tl.tensor, grad_patches: tl.tensor, partials: tl.tensor, rows: tl.tensor, mask_scale: tl.tensor,
    N: tl.constexpr, P: tl.constexpr, D: tl.constexpr, UP: tl.constexpr, DOWN: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """No product has the tokens as its rows: `dot` keeps 64 rows off the tensor cores."""
    TYPE: tl.constexpr = unit.dtype.element_ty
    STAGES: tl.constexpr = 2 if BLOCK == 16 else 1  # the next span loads meanwhile, where shared memory has room
    UP_SUMS: tl.constexpr = (UP + (UP > 0)) * D
    program = tl.program_id(0).to(tl.int64)
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
    valid, narrow, sums = row < rows, tl.arange(0, BLOCK), program * (UP_SUMS + DOWN * D + DOWN)
    grad_hidden = _load_parts(grad_next_prefix, grad_next_patches, row, valid, N, P, DOWN, BLOCK)
    if DOWN:
        _, slope = quick_gelu(load(projected + row * DOWN + narrow[None, :], valid & (narrow < DOWN)[None, :]))
        grad_hidden *= slope
        store(partials + sums + UP_SUMS + DOWN * D + narrow, tl.sum(grad_hidden, 0), narrow < DOWN)

    mean, along = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for start in tl.range(0, D, SPAN, num_stages=STAGES):
        d = start + tl.arange(0, SPAN)[None, :]
        value = load(unit + row * D + d, valid & (d < D))
        grad = _grad_unit(grad_normed, grad_hidden, down_weight, norm_weight, row, valid, d, D, DOWN, TYPE)
        mean += tl.sum(grad, 1, keep_dims=True) / D
        along += tl.sum(grad * value, 1, keep_dims=True) / D
        if DOWN:
            affine = value * load(norm_weight + d, d < D) + load(norm_bias + d, d < D)
            grad_down = dot_for(tl.trans(grad_hidden), affine, TYPE)
            store(partials + sums + UP_SUMS + narrow[:, None] * D + d, grad_down, (d < D) & (narrow < DOWN)[:, None])

    inverse = load(inverse_deviation + row, valid)
    grad_activated = tl.zeros((BLOCK, ROWS), tl.float32)
    if UP:
        activated, slopes = _activate(prefix, patches, dropout_mask, mask_scale, row, valid, N, P, UP, BLOCK)
    for start in tl.range(0, D, SPAN, num_stages=STAGES):
        d = start + tl.arange(0, SPAN)[None, :]
        at, mask = row * D + d, valid & (d < D)
        grad = _grad_unit(grad_normed, grad_hidden, down_weight, norm_weight, row, valid, d, D, DOWN, TYPE)
        grad = (grad - mean - load(unit + at, mask) * along) * inverse
        if grad_total is not None:
            grad += load(grad_total + at, mask)
        store(grad_residual + at, grad, mask)
        if grad_branch is not None:
            scaled = grad
            if scale is not None:
                scaled = grad * load(scale + d, d < D)
            store(grad_branch + at, scaled, mask)
        if UP:
            place, exists = d * UP + narrow[:, None], (d < D) & (narrow < UP)[:, None]
            grad_activated += dot_for(load(up_weight + place, exists), tl.trans(grad), TYPE)
            store(partials + sums + place, dot_for(tl.trans(activated), grad, TYPE), exists)
            store(partials + sums + UP * D + d, tl.sum(grad, 0, keep_dims=True), d < D)
    if UP:
        _store_parts(grad_prefix, grad_patches, tl.trans(grad_activated) * slopes, row, valid, N, P, UP)


def _launch(
    kernel: Any,
    tile: dict[str, int],
    *,
    batch: int,
    tokens: int,
    prefix_tokens: int,
    dim: int,
    up_width: int,
    down_width: int,
    mask: torch.Tensor | None,
    **fields: Any,
) -> None:
    """The keywords are the fields of Junction in csrc/common/block.h."""
    for name, value in fields.items():
        if isinstance(value, torch.Tensor) and not value.numel():
            fields[name] = None
    launch(
        kernel,
        (blocks(batch * tokens, tile["ROWS"]),),
        **fields,
        **tile,
        dropout_mask=mask,
        rows=batch * tokens,
        N=tokens,
        P=prefix_tokens,
        D=dim,
        UP=up_width,
        DOWN=down_width,
        BLOCK=block_size(max(up_width, down_width, 1), 16, 64),
        num_stages=1,
    )


def forward(**fields: Any) -> None:
    _launch(junction_forward, FORWARD_TILE, num_warps=4, **fields)


def backward(*, batch: int, tokens: int, grad_parameters: torch.Tensor, **fields: Any) -> None:
    partials = grad_parameters.new_empty((blocks(batch * tokens, BACKWARD_TILE["ROWS"]), len(grad_parameters)))
    # Three tf32 products take more registers. AMD's GPUs take none, and give a thread fewer as the warps grow.
    warps = 4 if fields["unit"].dtype is torch.bfloat16 or ROCM else 8
    _launch(junction_backward, BACKWARD_TILE, batch=batch, tokens=tokens, partials=partials, num_warps=warps, **fields)
    torch.sum(partials, 0, out=grad_parameters)

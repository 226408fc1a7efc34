"""style_loss in Triton, in channel space, a tile of the Gram matrices' lower triangle to a program.

The forward pass reduces each tile where it is computed. The backward pass recomputes the tiles, stores
their deviations from the mean over domains, and multiplies the tokens by those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fas.triton_kernels.common import block_size, blocks, dot, launch, store

DEPTH = tl.constexpr(32)  # of each product
TOKENS = tl.constexpr(64)  # in a tile of the gradient


@triton.jit
def _tile(C: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sample, and the first row and column of its tile.

    Rows i and SIDE - 1 - i of the triangle hold SIDE + 1 tiles together, which makes it a rectangle.
    """
    SIDE: tl.constexpr = (C + BLOCK - 1) // BLOCK
    TILES: tl.constexpr = SIDE * (SIDE + 1) // 2
    index = tl.program_id(0) % TILES
    pair, place = index // (SIDE + 1), index % (SIDE + 1)
    down = tl.where(place <= pair, pair, SIDE - 1 - pair)
    across = tl.where(place <= pair, place, place - pair - 1)
    return (tl.program_id(0) // TILES).to(tl.int64), down * BLOCK, across * BLOCK


@triton.jit
def _gram(
    tokens: tl.tensor, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, N: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, N, DEPTH):
        token = start + tl.arange(0, DEPTH)[:, None]
        at = tokens + (matrix * N + token) * C
        left = tl.load(at + rows[None, :], mask=(token < N) & (rows < C)[None, :], other=0.0)
        right = tl.load(at + columns[None, :], mask=(token < N) & (columns < C)[None, :], other=0.0)
        total = dot(tl.trans(left), right, total)
    return total


@triton.jit(do_not_specialize=["samples"])
def style_forward(
    tokens: tl.tensor, partials: tl.tensor, gram_scale: tl.tensor, loss_scale: tl.tensor, samples: tl.tensor,
    D: tl.constexpr, N: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sample, top, left = _tile(C, BLOCK)
    rows, columns = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    # Welford's update: one pass over the domains, and no difference of large sums.
    mean = _gram(tokens, sample, rows, columns, N, C)
    squares = tl.zeros_like(mean)
    for domain in range(1, D):
        sample += samples
        step = _gram(tokens, sample, rows, columns, N, C) - mean
        mean += step / (domain + 1)
        step *= gram_scale
        squares += step * step * (domain / (domain + 1))
    tl.store(partials + tl.program_id(0), tl.sum(squares) * tl.where(top == left, 1.0, 2.0) * loss_scale)


@triton.jit(do_not_specialize=["samples"])
def style_deviations(
    tokens: tl.tensor, deviations: tl.tensor, gram_scale: tl.tensor, samples: tl.tensor,
    D: tl.constexpr, N: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sample, top, left = _tile(C, BLOCK)
    rows, columns = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    mean, matrix = _gram(tokens, sample, rows, columns, N, C), sample
    for domain in range(1, D):
        matrix += samples
        mean += (_gram(tokens, matrix, rows, columns, N, C) - mean) / (domain + 1)
    exists = (rows < C)[:, None] & (columns < C)[None, :]
    down, across = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]  # only a tile's start needs 64 bits
    for _ in range(D):
        deviation = (_gram(tokens, sample, rows, columns, N, C) - mean) * gram_scale
        store(deviations + ((sample * C + top) * C + left) + (down * C + across), deviation, exists)
        if top != left:
            store(deviations + ((sample * C + left) * C + top) + (across * C + down), deviation, exists)
        sample += samples


@triton.jit
def style_gradient(
    tokens: tl.tensor, deviations: tl.tensor, grad_loss: tl.tensor, gradient: tl.tensor, scale: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    DOWN: tl.constexpr = (N + TOKENS - 1) // TOKENS
    ACROSS: tl.constexpr = (C + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    matrix = (program // ACROSS // DOWN).to(tl.int64)
    token = program // ACROSS % DOWN * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = program % ACROSS * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = (matrix * N + token) * C
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for start in range(0, C, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(tokens + rows + k[None, :], mask=(token < N) & (k < C)[None, :], other=0.0)
        at = deviations + (matrix * C + k[:, None]) * C + columns
        total = dot(left, tl.load(at, mask=(k < C)[:, None] & (columns < C), other=0.0), total)
    store(gradient + rows + columns, total * (tl.load(grad_loss) * scale), (token < N) & (columns < C))


def _plan(tokens: Tensor) -> tuple[int, float, float, dict[str, int]]:
    """The number of tiles, the scales of the Gram matrices and of the loss, and the constants."""
    domains, samples, length, channels = tokens.shape
    block = block_size(channels, 16, 64)
    side = blocks(channels, block)
    warps = 8 if block == 64 and tokens.dtype is not torch.bfloat16 else 4  # fp32 products take more registers
    constants = {"N": length, "C": channels, "BLOCK": block, "num_warps": warps, "num_stages": 3}
    return samples * side * (side + 1) // 2, 1 / (length * channels), 2 / ((domains - 1) * samples), constants


def forward(*, tokens: Tensor, loss: Tensor) -> None:
    domains, samples, _, _ = tokens.shape
    tiles, gram_scale, loss_scale, constants = _plan(tokens)
    partials = loss.new_empty(tiles)
    launch(
        style_forward, (tiles,), tokens=tokens, partials=partials,
        gram_scale=gram_scale, loss_scale=loss_scale, samples=samples, D=domains, **constants,
    )  # fmt: skip
    torch.sum(partials, 0, out=loss)


def backward(*, tokens: Tensor, grad_loss: Tensor, grad_tokens: Tensor) -> None:
    domains, samples, length, channels = tokens.shape
    tiles, gram_scale, loss_scale, constants = _plan(tokens)
    dtype = torch.bfloat16 if tokens.dtype is torch.bfloat16 else torch.float32  # fp16 would underflow
    deviations = tokens.new_empty((domains * samples, channels, channels), dtype=dtype)
    launch(
        style_deviations, (tiles,), tokens=tokens, deviations=deviations,
        gram_scale=gram_scale, samples=samples, D=domains, **constants,
    )  # fmt: skip
    programs = domains * samples * blocks(length, TOKENS.value) * blocks(channels, constants["BLOCK"])
    scale = 4 * loss_scale * gram_scale
    launch(
        style_gradient, (programs,), tokens=tokens, deviations=deviations,
        grad_loss=grad_loss, gradient=grad_tokens, scale=scale, **constants,
    )  # fmt: skip

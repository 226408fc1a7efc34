"""cdc_histogram in Triton: one launch forward and two backward.

The convolution is a matrix product of [pixels, 9 C] patches, gathered as they are needed, with the
folded weight. Loops over a run-time bound are `while` loops, which Triton 3.6 can interpret.
"""

import triton
import triton.language as tl
from torch import Tensor

from fas.triton_kernels.common import block_size, blocks, dot, launch, load, store

TILE = tl.constexpr(16)  # forward: a square of pixels, whose inner 14 x 14 are pooled and written
PIXELS = tl.constexpr(64)  # backward: consecutive pixels
COLUMNS = tl.constexpr(16)  # of partial sums, for one program to add up
MAX_GROUPS = 1024


@triton.jit
def _patches(
    source: tl.tensor, row: tl.tensor, column: tl.tensor, valid: tl.tensor, k: tl.tensor,
    height: tl.tensor, width: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[pixels, k]: channel k % C at tap k // C. `source` points to each pixel."""
    dy, dx = k // (3 * C) - 1, k // C % 3 - 1
    y, x = row[:, None] + dy[None, :], column[:, None] + dx[None, :]
    inside = valid[:, None] & (k < 9 * C)[None, :] & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return load(source[:, None] + ((dy.to(tl.int64) * width + dx) * C + k % C)[None, :], inside)


@triton.jit
def _convolve(
    source: tl.tensor, row: tl.tensor, column: tl.tensor, valid: tl.tensor, weight: tl.tensor,
    outputs: tl.tensor, theta: tl.tensor, height: tl.tensor, width: tl.tensor,
    C: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((row.shape[0], outputs.shape[0]), tl.float32)
    for start in range(0, 9 * C, 16):
        k = start + tl.arange(0, 16)
        channel, tap = (k % C)[:, None], (k // C)[:, None]
        if TRANSPOSED:
            taps, tap = weight + (channel * C + outputs[None, :]) * 9, 8 - tap
        else:
            taps = weight + (outputs[None, :] * C + channel) * 9
        exists = (k < 9 * C)[:, None] & (outputs < C)[None, :]
        folded = load(taps + tap, exists)
        for other in tl.static_range(9):
            folded -= theta * load(taps + other, exists & (tap == 4))
        total = dot(_patches(source, row, column, valid, k, height, width, C), folded, total)
    return total


@triton.jit
def _window_share(row: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    rows = 1.0 + (row > 0).to(tl.float32) + (row + 1 < height).to(tl.float32)
    columns = 1.0 + (column > 0).to(tl.float32) + (column + 1 < width).to(tl.float32)
    return 1.0 / (rows * columns)


@triton.jit
def _with_neighbours(values: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Adds the rows STEP before and after. The tile's border wraps around, and is never written."""
    index = tl.broadcast_to(tl.arange(0, TILE * TILE)[:, None], values.shape)
    before = tl.gather(values, (index + (TILE * TILE - STEP)) % (TILE * TILE), 0)
    return before + values + tl.gather(values, (index + STEP) % (TILE * TILE), 0)


@triton.jit
def _locate(
    block: tl.tensor, pixels: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block's pixels, their rows and columns, and which exist. Only scalars are divided in 64 bits."""
    first = block.to(tl.int64) * PIXELS
    along = (first % width).to(tl.int32) + tl.arange(0, PIXELS)
    row = ((first // width % height).to(tl.int32) + along // width) % height
    pixel = first + tl.arange(0, PIXELS)
    return pixel, row, along % width, pixel < pixels


@triton.jit(do_not_specialize=["height", "width"])
def histogram_forward(
    x: tl.tensor, weight: tl.tensor, centers: tl.tensor, widths: tl.tensor, y: tl.tensor,
    theta: tl.tensor, height: tl.tensor, width: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    across, down = tl.cdiv(width, TILE - 2), tl.cdiv(height, TILE - 2)
    tile = tl.program_id(0)
    dy, dx = tl.arange(0, TILE * TILE) // TILE, tl.arange(0, TILE * TILE) % TILE
    row = tile // across % down * (TILE - 2) + dy - 1
    column = tile % across * (TILE - 2) + dx - 1
    pixel = ((tile // across // down).to(tl.int64) * height + row) * width + column
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    written = inside & (dy > 0) & (dy < TILE - 1) & (dx > 0) & (dx < TILE - 1)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)

    z = _convolve(x + pixel * C, row, column, inside, weight, outputs, theta, height, width, C, False)
    share = _window_share(row, column, height, width)[:, None]
    for k in range(K):
        bins = outputs * K + k
        u = (z - load(centers + bins, outputs < C)[None, :]) * load(widths + bins, outputs < C)[None, :]
        values = tl.where(inside[:, None], tl.exp(-u * u), 0.0)
        pooled = _with_neighbours(_with_neighbours(values, 1), TILE) * share
        store(y + pixel[:, None] * (C * K) + bins[None, :], pooled, written[:, None] & (outputs < C)[None, :])


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def histogram_backward_partials(
    x: tl.tensor, weight: tl.tensor, centers: tl.tensor, widths: tl.tensor, grad_y: tl.tensor,
    grad_z: tl.tensor, partials: tl.tensor, theta: tl.tensor, pixels: tl.tensor, height: tl.tensor, width: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, OUTPUTS: tl.constexpr, BINS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the convolution's gradient, and this program's sums for the parameters."""
    group, count = tl.program_id(0), tl.cdiv(pixels, PIXELS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    real = outputs < C
    sums = partials + group * (9 * C * C + 2 * C * K)
    each_bin = tl.arange(0, BINS)[:, None]
    grad_centers, grad_widths = tl.zeros((BINS, OUTPUTS), tl.float32), tl.zeros((BINS, OUTPUTS), tl.float32)

    block = group
    while block < count:
        pixel, row, column, valid = _locate(block, pixels, height, width)
        z = _convolve(x + pixel * C, row, column, valid, weight, outputs, theta, height, width, C, False)
        total = tl.zeros_like(z)
        for k in range(K):
            bins = outputs * K + k
            grad = tl.zeros_like(z)
            for tap in range(9):
                y, at = row + (tap // 3 - 1), column + (tap % 3 - 1)
                inside = valid & (y >= 0) & (y < height) & (at >= 0) & (at < width)
                neighbour = pixel + (tap // 3 - 1) * width + (tap % 3 - 1)
                upstream = load(grad_y + neighbour[:, None] * (C * K) + bins[None, :], inside[:, None] & real[None, :])
                grad += upstream * _window_share(y, at, height, width)[:, None]
            offset, scale = z - load(centers + bins, real)[None, :], load(widths + bins, real)[None, :]
            u = offset * scale
            grad_u = -2.0 * u * tl.exp(-u * u) * grad
            total += grad_u * scale
            grad_centers -= tl.where(each_bin == k, tl.sum(grad_u * scale, 0)[None, :], 0.0)
            grad_widths += tl.where(each_bin == k, tl.sum(grad_u * offset, 0)[None, :], 0.0)
        store(grad_z + pixel[:, None] * C + outputs[None, :], total, valid[:, None] & real[None, :])
        block += tl.num_programs(0)
    bin_sums = sums + 9 * C * C + outputs[None, :] * K + each_bin
    store(bin_sums, grad_centers, (each_bin < K) & real[None, :])
    store(bin_sums + C * K, grad_widths, (each_bin < K) & real[None, :])

    tl.debug_barrier()  # this program now reads back the gradient that its other threads wrote
    for start in range(0, 9 * C, 64):
        taps = start + tl.arange(0, 64)
        grad_weight = tl.zeros((64, OUTPUTS), tl.float32)
        block = group
        while block < count:
            pixel, row, column, valid = _locate(block, pixels, height, width)
            patches = _patches(x + pixel * C, row, column, valid, taps, height, width, C)
            written = load(grad_z + pixel[:, None] * C + outputs[None, :], valid[:, None] & real[None, :])
            grad_weight += dot(tl.trans(patches), written, tl.zeros_like(grad_weight))
            block += tl.num_programs(0)
        place = (outputs[None, :] * C + (taps % C)[:, None]) * 9 + (taps // C)[:, None]
        store(sums + place, grad_weight, (taps < 9 * C)[:, None] & real[None, :])


@triton.jit(do_not_specialize=["groups", "pixels", "height", "width"])
def histogram_backward_finish(
    grad_z: tl.tensor, partials: tl.tensor, weight: tl.tensor,
    grad_x: tl.tensor, grad_weight: tl.tensor, grad_centers: tl.tensor, grad_widths: tl.tensor,
    theta: tl.tensor, groups: tl.tensor, pixels: tl.tensor, height: tl.tensor, width: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs add up the partial sums in a fixed order; the rest write x's gradient."""
    WEIGHTS: tl.constexpr = 9 * C * C
    PARAMETERS: tl.constexpr = WEIGHTS + 2 * C * K
    block = tl.program_id(0) - (PARAMETERS + COLUMNS - 1) // COLUMNS
    if block >= 0:
        inputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
        pixel, row, column, valid = _locate(block, pixels, height, width)
        total = _convolve(grad_z + pixel * C, row, column, valid, weight, inputs, theta, height, width, C, True)
        store(grad_x + pixel[:, None] * C + inputs[None, :], total, valid[:, None] & (inputs < C)[None, :])
    elif tl.program_id(1) == 0:
        i = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        sums = tl.zeros((64, COLUMNS), tl.float32)
        first = 0
        while first < groups:
            group = first + tl.arange(0, 64)[:, None]
            rows = partials + group * PARAMETERS
            centre = load(rows + (i - i % 9 + 4)[None, :], (group < groups) & (i < WEIGHTS)[None, :])
            sums += load(rows + i[None, :], (group < groups) & (i < PARAMETERS)[None, :]) - theta * centre
            first += 64
        result = tl.sum(sums, 0)
        store(grad_weight + i, result, i < WEIGHTS)
        store(grad_centers + (i - WEIGHTS), result, (i >= WEIGHTS) & (i < WEIGHTS + C * K))
        store(grad_widths + (i - WEIGHTS - C * K), result, (i >= WEIGHTS + C * K) & (i < PARAMETERS))


def _constants(centers: Tensor) -> tuple[int, dict[str, int]]:
    channels, bins = centers.shape
    outputs = block_size(channels, 8, 16)
    return blocks(channels, outputs), {"C": channels, "K": bins, "OUTPUTS": outputs}


def forward(*, x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, theta: float, y: Tensor) -> None:
    batch, height, width, _ = x.shape
    parts, constants = _constants(centers)
    tiles = batch * blocks(height, TILE.value - 2) * blocks(width, TILE.value - 2)
    launch(
        histogram_forward, (tiles, parts), x=x, weight=weight, centers=centers, widths=widths, y=y,
        theta=theta, height=height, width=width, **constants, num_warps=8, num_stages=1,
    )  # fmt: skip


def backward(
    *, x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor, theta: float, grad_y: Tensor,
    grad_x: Tensor, grad_weight: Tensor, grad_centers: Tensor, grad_widths: Tensor,
) -> None:  # fmt: skip
    """A first launch leaves the convolution's gradient and partial sums for a second."""
    batch, height, width, _ = x.shape
    pixels = batch * height * width
    parts, constants = _constants(centers)
    groups = min(blocks(pixels, PIXELS.value), MAX_GROUPS)
    parameters = weight.numel() + 2 * centers.numel()
    shared = {
        "weight": weight,
        "grad_z": weight.new_empty(x.shape),
        "partials": weight.new_empty((groups, parameters)),
        "theta": theta,
        "pixels": pixels,
        "height": height,
        "width": width,
        "num_warps": 4,
        "num_stages": 1,
    }
    launch(
        histogram_backward_partials, (groups, parts), x=x, centers=centers, widths=widths, grad_y=grad_y,
        BINS=block_size(centers.shape[1], 1, 16), **shared, **constants,
    )  # fmt: skip
    programs = blocks(parameters, COLUMNS.value) + blocks(pixels, PIXELS.value)
    launch(
        histogram_backward_finish, (programs, parts), grad_x=grad_x, grad_weight=grad_weight,
        grad_centers=grad_centers, grad_widths=grad_widths, groups=groups, **shared, **constants,
    )  # fmt: skip

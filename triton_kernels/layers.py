"""The wide side of a frozen MLP in Triton: a matrix product that ends in an epilogue, or the epilogue alone.

An epilogue is named as in fas/ops/linear.py. A GELU also writes its derivative to `slopes`, if that is given, and
TIMES_SLOPES multiplies by it in the backward pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fas.triton_kernels.activation import exact_gelu, quick_gelu
from fas.triton_kernels.common import ROCM, blocks, capability, dot, launch, load, store

TILE = tl.constexpr(128)  # tokens, and outputs, to a program
DEPTH = tl.constexpr(64)  # of each product. Three stages of such tiles fit every GPU's shared memory from sm_80 on
SPAN = tl.constexpr(1024)  # values to a program of the epilogue alone


@triton.jit
def _epilogue(
    values: tl.tensor, y: tl.tensor, slopes: tl.tensor, at: tl.tensor, mask: tl.tensor, EPILOGUE: tl.constexpr
) -> None:
    if EPILOGUE == "TIMES_SLOPES":
        values *= load(slopes + at, mask)
    else:
        if EPILOGUE == "QUICK_GELU":
            values, derivatives = quick_gelu(values)
        else:
            values, derivatives = exact_gelu(values)
        if slopes is not None:
            store(slopes + at, derivatives, mask)
    store(y + at, values, mask)


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its left and right."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit(do_not_specialize=["rows"])
def layer_product(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, slopes: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:  # fmt: skip
    """Neighbouring programs share their tokens, so those are read from memory once."""
    ACROSS: tl.constexpr = OUTPUTS // TILE
    first = (tl.program_id(0) // ACROSS).to(tl.int64) * TILE  # only a tile's start needs 64 bits
    row = tl.arange(0, TILE)[:, None]
    first_output = tl.program_id(0) % ACROSS * TILE
    output = first_output + tl.arange(0, TILE)[None, :]
    valid = row < tl.minimum(rows - first, TILE).to(tl.int32)
    x += first * INPUTS
    y += first * OUTPUTS
    if slopes is not None:
        slopes += first * OUTPUTS

    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        tokens = tl.load(x + row * INPUTS + k[None, :], mask=valid, other=0.0)
        total = dot(tokens, tl.load(weight + k[:, None] * INPUT_STRIDE + output * OUTPUT_STRIDE), total)
    left, right = _halves(total)
    quarters = _halves(left) + _halves(right)  # one at a time, since a whole tile's epilogue would spill registers
    for i in tl.static_range(4):
        values, column = quarters[i], first_output + i * (TILE // 4) + tl.arange(0, TILE // 4)[None, :]
        if bias is not None:
            values += tl.load(bias + column).to(tl.float32)
        _epilogue(values, y, slopes, row * OUTPUTS + column, valid, EPILOGUE)


@triton.jit
def layer_epilogue(y: tl.tensor, slopes: tl.tensor, count: tl.tensor, EPILOGUE: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    _epilogue(load(y + at, at < count), y, slopes, at, at < count, EPILOGUE)


def has_product(x: Tensor, weight: Tensor) -> bool:
    """In 16 bits and whole tiles, on the GPUs that the tiles are sized for."""
    outputs, inputs = weight.shape
    whole_tiles = inputs % DEPTH.value == 0 and outputs % TILE.value == 0
    return whole_tiles and x.dtype is not torch.float32 and not ROCM and capability(x.device) >= (8, 0)


def product(*, x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: str, slopes: Tensor | None) -> Tensor:
    """epilogue(x weight^T + bias). A transposed weight is read where it lies."""
    outputs, inputs = weight.shape
    rows = x.numel() // inputs
    y = x.new_empty((*x.shape[:-1], outputs))
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    # Where products are asynchronous, 128 registers are enough, and let one program multiply while another finishes.
    registers = {"maxnreg": 128} if capability(x.device)[0] in (9, 10) else {}
    launch(
        layer_product, (blocks(rows, TILE.value) * (outputs // TILE.value),),
        x=x.contiguous(), weight=weight, bias=None if bias is None else bias.contiguous(), y=y, slopes=slopes,
        rows=rows, INPUTS=inputs, OUTPUTS=outputs, INPUT_STRIDE=weight.stride(1), OUTPUT_STRIDE=weight.stride(0),
        EPILOGUE=epilogue, num_warps=8, num_stages=3, **registers,
    )  # fmt: skip
    return y


def finish(*, y: Tensor, epilogue: str, slopes: Tensor | None) -> None:
    """The epilogue of another's product, in place."""
    grid = (blocks(y.numel(), SPAN.value),)
    launch(layer_epilogue, grid, y=y, slopes=slopes, count=y.numel(), EPILOGUE=epilogue, num_warps=4)

"""cdc_histogram beside eager PyTorch and torch.compile. Shapes are B x H x W x C x K."""

from functools import partial

import torch
from operation import Cost, Operation, Shape, main
from torch import Tensor

from fas.ops import cdc_histogram, histogram

SHAPES: list[Shape] = [(batch, 14, 14, 8, 1) for batch in (1, 8, 32, 256, 4096)]
SHAPES += [(8, 7, 7, 4, 1), (32, 7, 7, 16, 4), (8, 24, 24, 12, 2), (8, 37, 37, 16, 1), (64, 37, 37, 4, 4)]
SHAPES += [(8, 14, 14, 64, 16)]


def inputs(batch: int, height: int, width: int, channels: int, bins: int) -> list[Tensor]:
    weight = torch.randn(channels, channels, 3, 3) / (3 * channels**0.5)
    return [
        torch.randn(batch, height, width, channels),
        weight,
        torch.randn(channels, bins),
        torch.rand(channels, bins) + 0.5,
    ]


def cost(batch: int, height: int, width: int, channels: int, bins: int) -> Cost:
    """Only the convolutions count as arithmetic, and none that the backward pass recomputes."""
    x = batch * height * width * channels
    flops, y = 18 * channels * x, x * bins
    return Cost(batch, (flops, 3 * flops), (x + y, 3 * x + 2 * y), 4 * x + 8 * y)


if __name__ == "__main__":
    main(
        Operation("hist_kernel", SHAPES, inputs, cost, cdc_histogram, partial(histogram.reference, theta=0.7)), __doc__
    )

"""cdc_histogram beside eager PyTorch and torch.compile. Shapes are B x H x W x C x K."""

from functools import partial

import torch
import torch.nn.functional as F
from operation import Cost, Forms, Operation, Shape, main
from torch import Tensor

from fas.ops import cdc_histogram, histogram

THETA = 0.7
WINOGRAD = 16 / 36  # of a direct convolution's products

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


def shortcuts(x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor) -> Forms:
    """Both fold the central difference into the weights and keep the channels last, as the equations do."""
    batch, height, width, channels = x.shape
    bins = centers.shape[1]
    outputs = channels * bins
    cells = F.avg_pool2d(x.new_ones(1, height, width), 3, stride=1, padding=1, divisor_override=1)
    shares = (1 / cells[0]).repeat_interleave(outputs, 1)
    window = x.new_ones(outputs, 1, 3, 3)

    def bin_values(x: Tensor, weight: Tensor, centers: Tensor, widths: Tensor) -> Tensor:
        z = histogram.central_difference_conv(x, weight, THETA).permute(0, 2, 3, 1)
        if bins == 1:  # whole rows fill the vectors that a few channels would not
            z, centers, widths = z.flatten(2), centers.flatten().repeat(width), widths.flatten().repeat(width)
        else:
            z = z.unsqueeze(-1)
        values = torch.exp((z - centers).square() * -widths.square())
        return values.reshape(batch, height, width, outputs).permute(0, 3, 1, 2)

    def pooled(*inputs: Tensor) -> Tensor:
        values = bin_values(*inputs)
        if values.is_cuda:  # as in the equations
            values = values.contiguous()
        return F.avg_pool2d(values, 3, stride=1, padding=1, count_include_pad=False).permute(0, 2, 3, 1)

    def depthwise(*inputs: Tensor) -> Tensor:
        sums = F.conv2d(bin_values(*inputs), window, padding=1, groups=outputs).permute(0, 2, 3, 1)
        return (sums.flatten(2) * shares).unflatten(2, (width, outputs))

    return {"pooled": pooled, "depthwise": depthwise}


if __name__ == "__main__":
    equations = partial(histogram.reference, theta=THETA)
    ours = partial(cdc_histogram, theta=THETA)
    main(Operation("hist_kernel", SHAPES, inputs, cost, ours, equations, shortcuts, cpu_arithmetic=WINOGRAD), __doc__)

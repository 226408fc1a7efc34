"""style_loss beside eager PyTorch, torch.compile and token-space PyTorch. Shapes are D x n x N x C."""

import itertools

import torch
from operation import Cost, Operation, Shape, main
from torch import Tensor

from fas.ops import style, style_loss

SHAPES: list[Shape] = [(3, samples, 196, 768) for samples in (1, 8, 16, 4096)]
SHAPES += [
    (2, 8, 196, 8),
    (3, 256, 196, 8),
    (2, 4096, 49, 16),
    (5, 8, 196, 64),
    (3, 8, 196, 192),
    (2, 8, 49, 1024),
    (5, 4, 196, 1024),
]


def token_space(tokens: Tensor) -> Tensor:
    """The same loss from N x N products of each pair's sum and difference, which does not cancel."""
    _, _, length, channels = tokens.shape
    distances = []
    for a, b in itertools.combinations(tokens.unbind(), 2):
        total, difference = a + b, a - b
        cross = difference @ total.mT
        distances.append(((total @ total.mT) * (difference @ difference.mT) + cross * cross.mT).sum((1, 2)))
    return torch.stack(distances).mean() / (2 * (length * channels) ** 2)


def inputs(*shape: int) -> list[Tensor]:
    return [torch.randn(shape) + torch.randn(shape[-1])]


def cost(domains: int, samples: int, length: int, channels: int) -> Cost:
    """Half of the smaller Gram matrix forward, and a whole product backward."""
    values = domains * samples * length * channels
    flops = values * min(domains * length, channels)
    return Cost(samples, (flops, 3 * flops), (values, 3 * values), 3 * values + samples * (domains * channels) ** 2)


if __name__ == "__main__":
    further = {"token-space": token_space}
    main(Operation("style_kernel", SHAPES, inputs, cost, style_loss, style.reference, True, dict(further)), __doc__)

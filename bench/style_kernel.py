"""style_loss beside eager PyTorch and torch.compile. Shapes are D x n x N x C."""

import itertools
from typing import Any

import torch
from operation import Cost, Forms, Operation, Shape, main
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


def loss_scale(tokens: Tensor) -> float:
    domains, samples, length, channels = tokens.shape
    return 2 / ((domains - 1) * samples * (length * channels) ** 2)


class ChannelSpace(torch.autograd.Function):
    """Distances from the mean instead of between pairs. The gradient takes one product, where autograd takes two."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor) -> Tensor:
        grams = tokens.mT @ tokens
        deviations = grams.sub_(grams.mean(0))
        ctx.save_for_backward(tokens, deviations)
        return deviations.square().sum(dtype=torch.float32) * loss_scale(tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        tokens, deviations = ctx.saved_tensors
        factor = 4 * loss_scale(tokens) * grad
        return (
            tokens @ (deviations * factor) if tokens.shape[3] < tokens.shape[2] else (tokens @ deviations).mul_(factor)
        )


class TokenSpace(torch.autograd.Function):
    """N x N products of each pair of domains, once. Unlike our kernel, it does nothing against cancellation."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor) -> Tensor:
        domains = len(tokens)
        pairs = list(itertools.combinations_with_replacement(range(domains), 2))
        products = [tokens[a] @ tokens[b].mT for a, b in pairs]
        ctx.pairs = pairs
        ctx.save_for_backward(tokens, *products)
        weights = [1 - 1 / domains if a == b else -2 / domains for a, b in pairs]
        terms = [weight * k.square().sum(dtype=torch.float32) for weight, k in zip(weights, products, strict=True)]
        return torch.stack(terms).sum() * loss_scale(tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        tokens, *products = ctx.saved_tensors
        domains, factor = len(tokens), 4 * loss_scale(tokens) * grad
        blocks = {}
        for (a, b), product in zip(ctx.pairs, products, strict=True):
            blocks[a, b] = product * (factor * ((a == b) - 1 / domains))
            blocks[b, a] = blocks[a, b].mT
        gradients = [blocks[a, 0] @ tokens[0] for a in range(domains)]
        for a, b in itertools.product(range(domains), range(1, domains)):
            gradients[a].baddbmm_(blocks[a, b], tokens[b])
        return torch.stack(gradients)


def shortcuts(tokens: Tensor) -> Forms:
    """The space with less arithmetic, or both where they are close."""
    domains, _, length, channels = tokens.shape
    forms: Forms = {}
    if (domains + 1) * length <= 2 * channels:
        forms["token space"] = lambda tokens: TokenSpace.apply(tokens)
    if domains * length > 0.9 * channels:
        forms["channel space"] = lambda tokens: ChannelSpace.apply(tokens)
    return forms


def inputs(*shape: int) -> list[Tensor]:
    return [torch.randn(shape) + torch.randn(shape[-1])]


def cost(domains: int, samples: int, length: int, channels: int) -> Cost:
    """Half of the smaller Gram matrix forward, and a whole product backward."""
    values = domains * samples * length * channels
    flops = values * min(domains * length, channels)
    return Cost(samples, (flops, 3 * flops), (values, 3 * values), 3 * values + samples * (domains * channels) ** 2)


if __name__ == "__main__":
    operation = Operation(
        "style_kernel", SHAPES, inputs, cost, style_loss, style.reference, shortcuts, on_tensor_cores=True
    )
    main(operation, __doc__)

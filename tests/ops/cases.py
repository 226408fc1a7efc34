"""One small call of each operation, for the tests that every operation must pass."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fas.ops import cdc_histogram, style_loss
from tests.ops.support import histogram_inputs


@dataclass(frozen=True)
class Case:
    function: Callable  # of the inputs, and `kernels`
    inputs: Callable  # of the batch size and the activations' type


CASES = {
    "histogram": Case(cdc_histogram, lambda batch, dtype: histogram_inputs(batch, 5, 6, 8, 1, dtype)),
    "style-channels": Case(style_loss, lambda batch, dtype: [torch.randn(3, batch, 9, 8).to(dtype)]),
    "style-tokens": Case(style_loss, lambda batch, dtype: [torch.randn(2, batch, 2, 40).to(dtype)]),
}

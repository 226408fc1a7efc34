"""Runs a model on one batch in several ways, and says whether they differ by more than rounding.

How much rounding matters depends on the model, its weights and the batch: in bf16 it moves a gradient by several
percent. So that is measured, by running the reference again on images whose contrast differs by a rounding error.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from fas.models.base import Model
from fas.nn import SAdapter
from fas.ops.backends import REFERENCE
from fas.runs.graphs import Function, Outputs

# A relative difference that is always allowed. In fp32 the kernels' own sums set it, and not the type.
ROUNDING = {torch.float32: 2**-11, torch.float16: 2**-9, torch.bfloat16: 2**-6}
NUDGES = (1, -1, 2, -2, 3, -3, 4, -4)  # in sixteenths of that. They are tried only as far as a difference is in doubt
NOISE_FACTOR = 4  # with eight nudges, the noise of a single number exceeds it about once in 10,000 times
STIRRING = 0.05


@contextmanager
def stirred(model: Model) -> Iterator[None]:
    """Meanwhile the adapters have random weights: at their start values, most faults have no effect."""
    adapters = [module for module in model.modules() if isinstance(module, SAdapter)]
    weights = [weight.detach() for adapter in adapters for weight in adapter.parameters()]
    generator = torch.Generator().manual_seed(0)
    with _restoring([*weights, *model.buffers()]):  # a user's layer may keep running statistics
        for weight in weights:
            noise = torch.randn(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
            weight.add_(noise.to(weight), alpha=STIRRING)
        yield


@contextmanager
def _restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    copies = [tensor.clone() for tensor in tensors]

    def restore() -> None:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)

    try:
        yield
    except BaseException:
        with suppress(RuntimeError):  # a GPU that has stopped working must not hide what stopped it
            restore()
        raise
    restore()


class Trial:
    """`function` runs `model` on `inputs`. Every run gets the same random numbers, and uses none up."""

    def __init__(self, model: Model, function: Function, inputs: Sequence[Tensor]) -> None:
        self.model = model
        self.function = function
        self.inputs = inputs
        self.rounding = ROUNDING.get(model.encoder.dtype, ROUNDING[torch.float32])
        self.expected = self._reference(0)
        self.noise = dict.fromkeys(self.expected, 0.0)
        self.nudges = list(NUDGES)

    def run(self, function: Function) -> Outputs:
        """Its outputs on the host, with those of one kind joined, such as a weight's gradients in all blocks."""
        device = self.model.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            outputs = function(*self.inputs)
        kinds = defaultdict(list)
        for name, value in outputs.items():
            kinds[re.sub(r"\.\d+", "", name)].append(value.detach().flatten())
        return {kind: torch.cat(values).cpu().double() for kind, values in kinds.items()}

    def difference(self, found: Outputs, expected: Outputs) -> str | None:
        """The first that rounding does not explain."""
        for kind, value in expected.items():
            size = float(value.norm())
            if not value.isfinite().all():  # the model's own fault, which its caller reports
                continue
            error = self._distance(found, expected, kind)
            while not error <= self.rounding * size + NOISE_FACTOR * self.noise[kind]:
                if not self.nudges:
                    return f"{kind} differs by {error:.1e} in {size:.1e}"
                self._measure_noise()
        return None

    def _distance(self, first: Outputs, second: Outputs, kind: str) -> float:
        if kind not in first or first[kind].shape != second[kind].shape:
            return float("nan")
        return float((first[kind] - second[kind]).norm())

    def _measure_noise(self) -> None:
        nudged = self._reference(self.nudges.pop(0) * self.rounding / 16)
        for kind, noise in self.noise.items():
            distance = self._distance(nudged, self.expected, kind)
            if noise < distance < float("inf"):
                self.noise[kind] = distance

    def _reference(self, nudge: float) -> Outputs:
        encoder = self.model.encoder
        kernels, checkpointing = encoder.kernels, encoder.checkpointing
        encoder.set_kernels(REFERENCE)
        encoder.checkpointing = True  # or it would need more memory than the kernels do
        try:
            with _restoring([encoder.deviation]):
                encoder.deviation.mul_(1 + nudge)
                return self.run(self.function)
        finally:
            encoder.set_kernels(kernels)
            encoder.checkpointing = checkpointing

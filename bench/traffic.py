"""Launches and bytes moved in one bf16 training step on a GPU, ours beside eager PyTorch's. It needs no GPU.

The step is traced, with the arithmetic left out. A launch is one Triton kernel, or one PyTorch operator
that computes something; a few of those, such as attention's backward pass and Adam, are several kernels on a GPU.
Each launch moves each of its inputs and outputs once: what a cache keeps between launches, or loses within one,
is not modelled. Autocast follows its rules for a CPU. These are counts, and no measure of time.
"""

import argparse
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from plain import PlainVit
from report import Row, publish
from torch import Tensor, nn

import fas
from fas.models.base import Model, StyleLayout
from fas.ops import private
from fas.runs.inputs import as_floats
from fas.settings.recipes import RECIPES
from fas.training.batches import BatchLayout, StoredBatch
from fas.training.step import Step

BACKBONES = {"default": RECIPES["default"]["backbone"], "paper": "vit_base_patch16_224"}
DOMAINS = 3
SIDE = 224

# PyTorch's operators that launch nothing although they are no views, and those that read nothing of their target.
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
_OVERWRITING = {"copy_", "fill_", "zero_", "bernoulli_", "uniform_"}
_SHAPE_ONLY = {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _bytes(values: Any) -> int:
    """An expanded axis takes no memory."""
    total = 0
    for tensor in _tensors(values):
        stored = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size]
        total += torch.Size(stored).numel() * tensor.element_size()
    return total


def _blank(value: Any, device: str) -> Any:
    """Tensors of the same layouts, whose memory is never touched."""
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    return type(value)(_blank(part, device) for part in value) if isinstance(value, list | tuple) else value


def _unwritten_result(operator: Any, arguments: Any, options: dict[str, Any]) -> Any:
    on_meta = {key: "meta" if key == "device" else _blank(value, "meta") for key, value in options.items()}
    return _blank(operator(*_blank(arguments, "meta"), **on_meta), "cpu")


class Trace(private.DispatchMode):
    """Counts by kernel, and computes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def add(self, kernel: str, moved: int) -> None:
        self.launches[kernel] += 1
        self.bytes[kernel] += moved

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if operator.namespace == "fas":  # what counts is what it launches
            with self:
                return private.call_kernel(operator, *arguments, **options)
        name = operator.overloadpacket.__name__.replace("_for_cpu", "")
        if operator.namespace != "aten" or operator.is_view or name in _FREE:
            return operator(*arguments, **options)
        given = dict(zip(private.argument_names(operator), arguments, strict=False)) | options
        written = private.written_arguments(operator, arguments, options)
        result = written[0] if written else _unwritten_result(operator, arguments, options)
        unread = {"out", "self"} if name in _OVERWRITING | _SHAPE_ONLY else {"out"}
        read = [value for key, value in given.items() if key not in unread]
        if stored := _bytes(written or result):
            self.add(name, _bytes(read) + stored)
        return None if written and isinstance(result, list) else result

    @contextmanager
    def with_triton(self) -> Iterator[None]:
        """Counts Triton's launches in the place of running them."""
        from triton.runtime import KernelInterface

        def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
            return lambda **arguments: self.add(f"fas {kernel.fn.__name__}", _bytes(list(arguments.values())))

        with self, mock.patch.object(KernelInterface, "__getitem__", launcher):
            yield


def ours(backbone: str) -> nn.Module:
    return fas.create_model(backbone=backbone, pretrained=False, kernels="triton", precision="bf16")


def eager(backbone: str) -> nn.Module:
    """It has our shortcuts, and its frozen matrices are stored in bf16."""
    model = PlainVit(backbone, SIDE)
    model.store_frozen_in(torch.bfloat16)
    return model


def _step(model: nn.Module, size: int) -> Callable[[], Any]:
    """From bytes to updated weights. Half of the batch is bona fide, and read by TSR."""
    indices = torch.empty(size, dtype=torch.long)
    layout = BatchLayout(indices, indices, StyleLayout(DOMAINS, size // (2 * DOMAINS)))
    batch = StoredBatch(torch.empty(1, size, SIDE, SIDE, 3, dtype=torch.uint8), torch.empty(1, size, 2, 3))
    if isinstance(model, Model):
        return partial(Step(model, layout, lr=1e-4).run, batch)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], fused=True)

    def step() -> None:
        optimizer.zero_grad()
        logits, auxiliary = model(as_floats(batch.images[0], batch.views[0]), layout.style)
        (F.cross_entropy(logits, layout.labels) + auxiliary).backward()
        optimizer.step()

    return step


def trace(model: nn.Module, size: int) -> Trace:
    """Of the second step, since the first creates the optimiser's state."""
    step = _step(model.train(), size)
    # autograd refuses fake CUDA tensors without a driver, so these are CPU tensors that deny it.
    with mock.patch.object(Tensor, "is_cpu", False):
        for counts in Trace(), Trace():
            with counts.with_triton():
                step()
    return counts


def _rows(counts: Trace, kernels: int) -> Iterator[Row]:
    """The whole step, then the kernels that move the most, then the rest."""
    names = [name for name, _ in counts.bytes.most_common()]
    groups = {"all": names} | {name: [name] for name in names[:kernels]} | {"others": names[kernels:]}
    for label, group in groups.items():
        if group:
            moved = sum(counts.bytes[name] for name in group)
            yield {"kernel": label, "launches": sum(counts.launches[name] for name in group), "MB": moved / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(BACKBONES), help="recipes, or timm's names of ViTs")
    parser.add_argument("--batch", type=int, default=48)
    parser.add_argument("--kernels", type=int, default=14, help="how many to list for each step")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/any-gpu")
    parser.set_defaults(device=torch.device("cpu"))
    given = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "1"  # so that the backend takes CPU tensors
    rows = []
    for model in given.models:
        for build in ours, eager:
            counts = trace(build(BACKBONES.get(model, model)), given.batch)
            rows += [{"model": model, "run": build.__name__} | row for row in _rows(counts, given.kernels)]
    publish("traffic", rows, given)


if __name__ == "__main__":
    main()

"""One optimiser step, from bytes to updated weights. Nothing in it waits for a GPU."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fas.errors import FasError
from fas.models.base import Batch, Model
from fas.runs.inputs import as_floats
from fas.training.batches import BatchLayout, StoredBatch
from fas.training.parts import Parts

EAGER_STEPS = 3  # before a capture: they compile the kernels and create the optimiser's state


class _Losses(nn.Module):
    """DistributedDataParallel follows only what runs inside `forward`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.model.losses(batch)


class Step:
    """Call it with a batch to get the method's loss terms, as one tensor on the device, in the order of `terms`.

    On one GPU with fused kernels, the whole step is captured as a CUDA graph and replayed.
    """

    def __init__(
        self, model: Model, layout: BatchLayout, lr: float, parts: Parts | None = None, distributed: bool = False
    ) -> None:
        device = model.device
        self.model = model
        self.layout = layout.to(device)
        self.lr = lr
        self.parts = parts or Parts()
        self.parameters = model.trainable()
        self.terms: list[str] = []
        self.graphed = device.type == "cuda" and model.encoder.is_fused() and self.parts.capturable and not distributed
        self.optimizer = self.parts.make_optimizer(list(self.parameters.values()), lr, self.graphed)
        self.peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(device.type, enabled=model.encoder.dtype is torch.float16)
        self.distributed = distributed
        self.losses: Any = _Losses(model)
        if distributed:  # The last adapter's patch path reaches no loss, so some parameters are unused.
            self.losses = DistributedDataParallel(
                self.losses, broadcast_buffers=False, find_unused_parameters=True, init_sync=False
            )
        self.calls = 0
        self.graph: tuple[torch.cuda.CUDAGraph, StoredBatch, Tensor] | None = None

    def follow_schedule(self, step: int, steps: int) -> None:
        if not self.parts.schedule:
            return
        factor = self.parts.schedule(step, steps)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(peak * factor)
            else:
                group["lr"] = peak * factor

    def __call__(self, batch: StoredBatch) -> Tensor:
        if not self.model.training:
            self.model.train()
        self.calls += 1
        if self.graph:
            graph, inputs, losses = self.graph
            for into, value in zip(inputs, batch, strict=True):
                into.copy_(value, non_blocking=True)
            graph.replay()
            return losses.clone()
        inputs = StoredBatch(*(value.to(self.model.device, non_blocking=True, copy=self.graphed) for value in batch))
        if not self.graphed:
            return self.run(inputs)
        return self._warm_up(inputs) if self.calls <= EAGER_STEPS else self._capture(inputs)

    def run(self, batch: StoredBatch) -> Tensor:
        self.optimizer.zero_grad()
        passes = len(batch.images)
        shares = []
        for number, (images, views) in enumerate(zip(batch.images, batch.views, strict=True)):
            more_follow = number < passes - 1
            with self.losses.no_sync() if self.distributed and more_follow else nullcontext():
                share = self._terms(as_floats(images, views)) / passes
                self.scaler.scale(share.sum()).backward()
            shares.append(share.detach())
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return torch.stack(shares).sum(0)

    def _terms(self, images: Tensor) -> Tensor:
        if self.parts.augment:
            images = self.parts.augment(images)
        terms = self.losses(Batch(images, self.layout.labels, self.layout.domains, self.layout.style))
        self.terms = self.terms or list(terms)
        if set(terms) != set(self.terms) or {"step", "loss"} & set(terms) or any(t.dim() for t in terms.values()):
            raise FasError(
                "a method's losses must be scalars with the same names at every step, other than 'step' and 'loss'. "
                f"These are {', '.join(f'{name} {list(term.shape)}' for name, term in terms.items())}"
            )
        return torch.stack([terms[name].float() for name in self.terms])

    def _warm_up(self, inputs: StoredBatch) -> Tensor:
        """On a side stream, as torch asks of the steps before a capture."""
        if self.calls == 1:
            self.stream = torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = self.run(inputs)
        self.stream.synchronize()
        return losses

    def _capture(self, inputs: StoredBatch) -> Tensor:
        graph = torch.cuda.CUDAGraph()
        self.optimizer.zero_grad()
        # thread_local: the loader's threads go on pinning memory meanwhile.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            losses = self.run(inputs)
        self.graph = graph, inputs, losses
        graph.replay()  # a capture computes nothing
        return losses.clone()

    def optimizer_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its tensors and its plain numbers, each under PARAMETER/KEY."""
        tensors, numbers = {}, {}
        for name, parameter in self.parameters.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    tensors[f"{name}/{key}"] = value
                elif value is None or isinstance(value, int | float):
                    numbers[f"{name}/{key}"] = value
                else:
                    raise FasError(f"the optimiser's {key!r} is a {type(value).__name__}, which a run cannot store")
        return tensors, numbers

    def restore(self, tensors: dict[str, Tensor], numbers: dict[str, Any], scaler: dict[str, Any]) -> None:
        stored = self.optimizer.state_dict()
        order = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        index = {id(parameter): number for number, parameter in enumerate(order)}
        for path, value in (tensors | numbers).items():
            name, _, key = path.rpartition("/")
            stored["state"].setdefault(index[id(self.parameters[name])], {})[key] = value
        self.optimizer.load_state_dict(stored)  # which knows on which device each tensor belongs
        if scaler:
            self.scaler.load_state_dict(scaler)

"""One optimiser step, from bytes to updated weights. Nothing in it waits for a GPU."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fas.models.base import Model, StyleLayout
from fas.runs.inputs import as_floats
from fas.training.batches import Batch

EAGER_STEPS = 3  # before a capture: they compile the kernels and create Adam's state


class Step:
    """Call it with a batch to get the cross-entropy and the auxiliary loss, as a tensor of two on the device.

    On one GPU with fused kernels, the whole step is captured as a CUDA graph and replayed.
    """

    def __init__(self, model: Model, labels: Tensor, layout: StyleLayout, lr: float, distributed: bool = False) -> None:
        device = model.device
        self.model, self.labels, self.layout = model, labels.to(device), layout
        self.parameters = model.trainable()
        self.graphed = device.type == "cuda" and model.encoder.is_fused() and not distributed
        self.optimizer = torch.optim.Adam(self.parameters.values(), lr, fused=True, capturable=self.graphed)
        self.scaler = torch.amp.GradScaler(device.type, enabled=model.encoder.dtype is torch.float16)
        # The last adapter's patch path reaches no loss, so some parameters are unused.
        self.module: Any = model
        if distributed:
            self.module = DistributedDataParallel(
                model, broadcast_buffers=False, find_unused_parameters=True, init_sync=False
            )
        self.calls = 0
        self.graph: tuple[torch.cuda.CUDAGraph, Batch, Tensor] | None = None

    def __call__(self, batch: Batch) -> Tensor:
        if not self.model.training:
            self.model.train()
        self.calls += 1
        if self.graph:
            graph, inputs, losses = self.graph
            for into, value in zip(inputs, batch, strict=True):
                into.copy_(value, non_blocking=True)
            graph.replay()
            return losses.clone()
        inputs = Batch(*(value.to(self.model.device, non_blocking=True, copy=self.graphed) for value in batch))
        if not self.graphed:
            return self.run(inputs)
        return self._warm_up(inputs) if self.calls <= EAGER_STEPS else self._capture(inputs)

    def run(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        passes, total = len(batch.images), []
        for i, (images, views) in enumerate(zip(*batch, strict=True)):
            with self.module.no_sync() if self.module is not self.model and i < passes - 1 else nullcontext():
                logits, auxiliary = self.module(as_floats(images, views), self.layout)
                losses = torch.stack([F.cross_entropy(logits, self.labels), auxiliary]) / passes
                self.scaler.scale(losses.sum()).backward()
            total.append(losses.detach())
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return torch.stack(total).sum(0)

    def _warm_up(self, inputs: Batch) -> Tensor:
        """On a side stream, as torch asks of the steps before a capture."""
        if self.calls == 1:
            self.stream = torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = self.run(inputs)
        self.stream.synchronize()
        return losses

    def _capture(self, inputs: Batch) -> Tensor:
        graph = torch.cuda.CUDAGraph()
        self.optimizer.zero_grad()
        # thread_local: the loader's threads go on pinning memory meanwhile.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            losses = self.run(inputs)
        self.graph = graph, inputs, losses
        graph.replay()  # a capture computes nothing
        return losses.clone()

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Adam's tensors, by parameter name, and the loss scaler's numbers."""
        adam = self.optimizer.state
        tensors = {
            f"{name}/{key}": value for name, p in self.parameters.items() for key, value in adam.get(p, {}).items()
        }
        return tensors, self.scaler.state_dict()

    def restore(self, tensors: dict[str, Tensor], scaler: dict[str, Any]) -> None:
        for path, value in tensors.items():
            name, _, key = path.rpartition("/")
            self.optimizer.state[self.parameters[name]][key] = value.to(self.model.device, copy=True)
        if scaler:
            self.scaler.load_state_dict(scaler)

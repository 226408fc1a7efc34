"""One optimiser step, from bytes to updated weights. After the first, nothing in it waits for a GPU."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fas.errors import FasError
from fas.models.base import Batch, Model
from fas.runs import cards
from fas.runs.first_batch import backend_of, check_and_capture, trusts_graphs
from fas.runs.graphs import Graph, Outputs
from fas.runs.inputs import as_floats
from fas.runs.processes import Ranks
from fas.training.batches import BatchLayout, StoredBatch
from fas.training.parts import AUGMENTATIONS, Parts

TERM, GRADIENT = "the loss term ", "the gradient of "  # begin the names of a pass's outputs
CHECKED_SCALE = 256.0  # of the loss in fp16. The scaler begins far higher, and expects the first steps to overflow


class _Losses(nn.Module):
    """DistributedDataParallel follows only what runs inside `forward`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.model.losses(batch)


def _distributed(losses: nn.Module) -> DistributedDataParallel:
    """The last adapter's patch path reaches no loss, so some parameters are unused."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # in torch 2.13
    buffers: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return DistributedDataParallel(losses, find_unused_parameters=True, init_sync=False, **buffers)


class Step:
    """Call it with a batch to get the method's loss terms, as one tensor on the device, in the order of `terms`.

    On a GPU the first call checks the kernels, and captures the forward and backward passes as a CUDA graph. The
    optimiser and the exchange between ranks stay outside it, so a replay changes no weight, and can be checked too.
    """

    def __init__(
        self, model: Model, layout: BatchLayout, lr: float, parts: Parts | None = None, ranks: Ranks = Ranks()
    ) -> None:
        self.model = model
        self.layout = layout.to(model.device)
        self.parts = parts or Parts()
        self.ranks = ranks
        self.parameters = model.trainable()
        self.terms: list[str] = []
        self.optimizer = self.parts.make_optimizer(list(self.parameters.values()), lr)
        self.peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(model.device.type, enabled=model.encoder.dtype is torch.float16)
        self.one = torch.ones((), dtype=torch.float32, device=model.device)
        self.losses = _Losses(model)
        self.distributed: DistributedDataParallel | None = None  # around those
        self.graph: Graph | None = None
        self.checked_backend: str | None = None
        self.has_begun = False

    @property
    def graphed(self) -> bool:
        return self.graph is not None

    def follow_schedule(self, step: int, steps: int) -> None:
        if not self.parts.schedule:
            return
        factor = self.parts.schedule(step, steps)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * factor

    def __call__(self, batch: StoredBatch) -> Tensor:
        if not self.model.training:
            self.model.train()
        batch = StoredBatch(*(value.to(self.model.device, non_blocking=True) for value in batch))
        if not trusts_graphs(self.model.device):
            self.graph = None
        if cards.is_gpu(self.model.device) and not self.graph and self.checked_backend != backend_of(self.model):
            self._check(batch)
        if not self.has_begun:
            self._join_ranks()
        return self._replay(self.graph, batch) if self.graph else self.run(batch)

    def _check(self, batch: StoredBatch) -> None:
        scale = self.one * (CHECKED_SCALE if self.scaler.is_enabled() else 1.0)
        capture = not self.has_begun and self._suits_a_graph()
        self.graph = check_and_capture(self.model, self._passes, [*batch, scale], capture)
        self.checked_backend = backend_of(self.model)

    def _join_ranks(self) -> None:
        if not all(self.ranks.gather(self.graphed)):  # all ranks must exchange their gradients in the same way
            self.graph = None
        if self.ranks.size > 1 and not self.graph:
            self.distributed = _distributed(self.losses)
        self.has_begun = True

    def _suits_a_graph(self) -> bool:
        encoder = self.model.encoder
        saves_the_generator = encoder.checkpointing and not encoder.is_fused()
        return self.parts.augment in AUGMENTATIONS.values() and not saves_the_generator

    def run(self, batch: StoredBatch) -> Tensor:
        """An eager step, on a batch that is on the device."""
        with cards.exact_convolutions(self.model.device, self.model.encoder.dtype):
            outputs = self._passes(batch.images, batch.views, self.scaler.scale(self.one), self.distributed)
        return self._update(outputs)

    def _replay(self, graph: Graph, batch: StoredBatch) -> Tensor:
        return self._update(graph(batch.images, batch.views, self.scaler.scale(self.one)))

    def _update(self, outputs: Outputs) -> Tensor:
        if not self.distributed:  # or else the ranks have exchanged their gradients already
            reached = {name: parameter for name, parameter in self.parameters.items() if GRADIENT + name in outputs}
            gradients = self.ranks.mean([outputs[GRADIENT + name] for name in reached])
            for parameter, gradient in zip(reached.values(), gradients, strict=True):
                parameter.grad = gradient
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return torch.stack([outputs[TERM + name] for name in self.terms])

    def _passes(
        self, images: Tensor, views: Tensor, scale: Tensor, distributed: DistributedDataParallel | None = None
    ) -> Outputs:
        """The loss terms, and the gradients of their sum times `scale`, which are also left on the parameters."""
        for parameter in self.parameters.values():
            parameter.grad = None
        passes = len(images)
        shares = []
        for number in range(passes):
            more_follow = number < passes - 1
            with distributed.no_sync() if distributed and more_follow else nullcontext():
                share = self._terms(distributed or self.losses, as_floats(images[number], views[number])) / passes
                (share.sum() * scale).backward()
            shares.append(share.detach())
        outputs = {TERM + name: term for name, term in zip(self.terms, torch.stack(shares).sum(0), strict=True)}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                outputs[GRADIENT + name] = parameter.grad
        return outputs

    def _terms(self, losses: nn.Module, images: Tensor) -> Tensor:
        if self.parts.augment:
            images = self.parts.augment(images)
        terms = losses(Batch(images, self.layout.labels, self.layout.domains, self.layout.style))
        self.terms = self.terms or list(terms)
        if set(terms) != set(self.terms) or {"step", "loss"} & set(terms) or any(t.dim() for t in terms.values()):
            raise FasError(
                "a method's losses must be scalars with the same names at every step, other than 'step' and 'loss'. "
                f"These are {', '.join(f'{name} {list(term.shape)}' for name, term in terms.items())}"
            )
        return torch.stack([terms[name].float() for name in self.terms])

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

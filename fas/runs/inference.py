"""Runs a model on batches of stored crops, without gradients."""

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fas.models.base import Model
from fas.models.encoder import Encoding
from fas.nn.snapshot import Snapshot
from fas.runs import cards
from fas.runs.first_batch import backend_of, check_and_capture, trusts_graphs
from fas.runs.graphs import Graph, Outputs
from fas.runs.inputs import as_floats

RESULT = "the result"


class Inference:
    """Call it with [B, H, W, 3] bytes, and their views if any, for the logits on the host. One thread at a time.

    On a GPU, batches are padded to a power of two. Each such size is checked on its first batch, and then replayed.

    Args:
        function: of the float images, to run in place of the model's `forward`.
    """

    def __init__(self, model: Model, function: Callable[[Tensor], Tensor] | None = None) -> None:
        self.model = model
        self.function = function or model
        self.checked: dict[int, Graph | None] = {}  # by size
        self.largest = sys.maxsize  # size that may fit
        self.snapshot: Snapshot | None = None  # of the model that was checked
        self.backend = ""

    @torch.no_grad()
    def __call__(self, *batch: Tensor) -> Tensor:
        device = self.model.device
        if not cards.is_gpu(device):
            return self.function(as_floats(*batch))
        # Tensors that are made in inference mode, as a graph's would be, cannot be written to outside it.
        with torch.inference_mode(False), torch.no_grad(), cards.explaining_memory(device):
            return self._in_parts(batch)

    def _in_parts(self, batch: Sequence[Tensor]) -> Tensor:
        """As large as the card has room for."""
        count = len(batch[0])
        while True:
            size = min(_padded_size(count), self.largest)
            try:
                parts = zip(*(value.split(size) for value in batch), strict=True)
                return torch.cat([self._on_gpu(part) for part in parts])
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.largest = size // 2
                self.checked.clear()  # the graphs hold memory

    def _on_gpu(self, batch: Sequence[Tensor]) -> Tensor:
        inputs = [_padded(value.to(self.model.device, non_blocking=True)) for value in batch]
        return self._run(inputs)[: len(batch[0])].to("cpu", copy=True)

    def _run(self, inputs: list[Tensor]) -> Tensor:
        size = len(inputs[0])
        if not (self.snapshot and self.snapshot.holds([self.model]) and self.backend == backend_of(self.model)):
            self.checked.clear()
        if size not in self.checked:
            graph = check_and_capture(self.model, self._outputs, inputs)
            if self.backend != backend_of(self.model):
                self.checked.clear()
            self.checked[size], self.backend = graph, backend_of(self.model)
            self.snapshot = Snapshot([self.model])
        if not trusts_graphs(self.model.device):
            self.checked = dict.fromkeys(self.checked)
        if graph := self.checked[size]:
            return graph(*inputs)[RESULT]
        with cards.exact_convolutions(self.model.device, self.model.encoder.dtype):
            return self.function(as_floats(*inputs))

    def _outputs(self, *inputs: Tensor) -> Outputs:
        """With the image tower's features, in which a fault shows more clearly than in two logits."""
        outputs = {}

        def keep(_module: object, _arguments: object, encoding: Encoding) -> None:
            outputs["the image tower's output"] = encoding.features

        with self.model.encoder.register_forward_hook(keep):
            outputs[RESULT] = self.function(as_floats(*inputs))
        return outputs


def _padded_size(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _padded(batch: Tensor) -> Tensor:
    """With copies of its last row."""
    missing = _padded_size(len(batch)) - len(batch)
    return torch.cat([batch, batch[-1:].expand(missing, *batch.shape[1:])]) if missing else batch

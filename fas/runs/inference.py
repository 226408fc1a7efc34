"""Runs a model on batches of stored crops, without gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from fas.models.base import Model
from fas.models.encoder import Encoding
from fas.nn.snapshot import Snapshot
from fas.runs import cards
from fas.runs.first_batch import check_and_capture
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
        self.snapshot: Snapshot | None = None  # of the model that was checked

    @torch.no_grad()
    def __call__(self, *batch: Tensor) -> Tensor:
        device = self.model.device
        if not cards.is_gpu(device):
            return self.function(as_floats(*batch))
        # Tensors that are made in inference mode, as a graph's would be, cannot be written to outside it.
        with torch.inference_mode(False), torch.no_grad(), cards.explaining_memory(device):
            count = len(batch[0])
            inputs = [_padded(value.to(device, non_blocking=True)) for value in batch]
            return self._on_gpu(inputs)[:count].to("cpu", copy=True)

    def _on_gpu(self, inputs: list[Tensor]) -> Tensor:
        size = len(inputs[0])
        if self.snapshot and not self.snapshot.holds([self.model]):
            self.checked.clear()
        if size not in self.checked:
            self.checked[size] = check_and_capture(self.model, self._outputs, inputs)
            self.snapshot = Snapshot([self.model])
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


def _padded(batch: Tensor) -> Tensor:
    """With copies of its last row."""
    missing = 2 ** (len(batch) - 1).bit_length() - len(batch)
    return torch.cat([batch, batch[-1:].expand(missing, *batch.shape[1:])]) if missing else batch

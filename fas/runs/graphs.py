"""A function of tensors, captured once as a CUDA graph and then replayed without Python."""

import gc
import os
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fas.errors import require_choice
from fas.ops import private

Outputs = dict[str, Tensor]
Function = Callable[..., Outputs]

SWITCH = "FAS_CUDA_GRAPHS"
TORCH_STREAMS = 32  # of a device, which torch hands out in turn

_streams: list[torch.cuda.Stream] = []
_owners: weakref.WeakValueDictionary[torch.cuda.Stream, "Graph"] = weakref.WeakValueDictionary()
_failed: list["torch.cuda.CUDAGraph"] = []  # kept, since torch's allocators may still point to them


def are_switched_on() -> bool:
    value = os.environ.get(SWITCH) or "1"
    require_choice(SWITCH, value, ("0", "1"))
    return value == "1"


class Graph:
    """Call it as the function, with tensors of the examples' shapes. Each call overwrites the last one's outputs."""

    def __init__(self, function: Function, examples: Sequence[Tensor]) -> None:
        self.device = examples[0].device
        self.inputs = [example.clone() for example in examples]
        self.graph = torch.cuda.CUDAGraph()
        stream = _free_stream(self.device)
        _owners[stream] = self
        if torch.is_grad_enabled():
            gc.collect()  # while an earlier pass's autograd nodes live, gradients are summed on that pass's stream
        torch.cuda.synchronize(self.device)
        # `torch.cuda.graph` sets the stream too, but does not put it back after a failure.
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            function(*self.inputs)  # libraries set themselves up for a stream on first use
            self.outputs = self._capture(function, stream)

    def _capture(self, function: Function, stream: torch.cuda.Stream) -> Outputs:
        pool = torch.cuda.graph_pool_handle()
        try:
            # thread_local: the loader's threads go on pinning memory meanwhile.
            with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
                return function(*self.inputs)
        except Exception:
            # Older versions of torch leave the allocator and the generator believing that the capture goes on.
            private.abandon_pool(self.device, pool)
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            generator.graphsafe_set_state(generator.clone_state())
            self.graph.reset()
            _failed.append(self.graph)
            raise

    def __call__(self, *inputs: Tensor) -> Outputs:
        for into, value in zip(self.inputs, inputs, strict=True):
            into.copy_(value, non_blocking=True)
        self.graph.replay()
        return self.outputs


def _free_stream(device: torch.device) -> torch.cuda.Stream:
    """One that no living graph was captured on: destroying a graph frees cuBLAS's workspace for its stream."""
    for _ in range(TORCH_STREAMS):
        for stream in _streams:
            if stream.device == device and stream not in _owners:
                return stream
        new = torch.cuda.Stream(device)
        if new not in _streams:
            _streams.append(new)
    raise RuntimeError("every stream has a graph already")

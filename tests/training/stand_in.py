"""Lets the CPU pass for a GPU, so that the first batch's checks, graphs and resident crops run without one."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fas.ops import private
from fas.runs import cards, graphs
from fas.training import resident


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the memory that they first ran on, without the Python around them.

    Its capture fails if a value is read back.
    """

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*arguments, **options or {})
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options or {}, result))
            self.operations.append((function, *call))
        return result

    @torch.no_grad()
    def replay(self):
        for function, arguments, options, results in self.operations:
            for into, value in zip(tree_leaves(results), tree_leaves(function(*arguments, **options)), strict=True):
                if isinstance(into, torch.Tensor):
                    into.copy_(value)

    def reset(self):
        self.operations = []


@contextmanager
def capturing(graph, pool, stream, capture_error_mode):
    with graph:
        yield


@dataclass(frozen=True)
class Stream:
    device: torch.device
    number: int = field(default_factory=count().__next__)


def install(patch):
    """`patch` is `setattr`, or monkeypatch's."""
    patch(cards, "is_gpu", lambda _: True)
    patch(resident, "spare_bytes", lambda _: 1 << 30)
    patch(private, "abandon_pool", Mock())
    patch(graphs, "_streams", [])
    patch(torch.cuda, "CUDAGraph", RecordedGraph)
    patch(torch.cuda, "graph", capturing)
    patch(torch.cuda, "graph_pool_handle", Mock())
    patch(torch.cuda, "Stream", Stream)
    patch(torch.cuda, "stream", nullcontext)
    patch(torch.cuda, "device", nullcontext)
    patch(torch.cuda, "synchronize", Mock())
    patch(torch.cuda, "current_device", lambda: 0)
    patch(torch.cuda, "default_generators", [Mock()])

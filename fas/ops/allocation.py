"""Memory for the large tensors that each block of a CPU pass makes, and mostly frees again."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fas.ops import native, private

LEAST_BYTES = 1 << 20  # under which the gaps hardly add up
ALIGNMENT = 64  # as torch's own


def new_tokens(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, in memory that the next tensor of its size can take over.

    torch asks for aligned memory, for which glibc needs a gap a little larger than the request. So a freed tensor's gap
    cannot hold its successor, and a training step's heap grew by a third. NumPy asks for plain memory.
    """
    dtype = dtype or like.dtype
    # A tracer must see the allocation, and so must a recording, which lends its own buffers.
    is_watched = type(like) is not Tensor or private.in_dispatch_mode() or native.listening.recorder
    if is_watched or not like.is_cpu or (size := math.prod(shape) * dtype.itemsize) < LEAST_BYTES:
        return like.new_empty(shape, dtype=dtype)
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    storage = torch.from_numpy(memory[start : start + size]).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage).resize_(shape)  # `view` would be a view to autograd

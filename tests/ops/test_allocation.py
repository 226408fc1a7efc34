import platform
import subprocess
import sys

import pytest
import torch

from fas.ops.allocation import new_tokens

# Prints the heap's growth over the bytes that are kept. Each round keeps a tensor, and frees one as large.
ROUNDS = """
import re, torch, fas.memory
from fas.ops.allocation import new_tokens
resident = lambda: int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
fas.memory.keep_freed_memory()
like, kept, before = torch.ones(1), [], resident()
for _ in range(20):
    passing = new_tokens(like, (1 << 20,)).zero_()
    kept.append(new_tokens(like, (1 << 20,)).copy_(passing))
    del passing
print((resident() - before) / sum(each.nbytes for each in kept))
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(0, 5), (3, 5), (3, 197, 1000)])
def test_it_is_a_dense_aligned_tensor_of_its_own(shape, dtype):
    tokens = new_tokens(torch.ones(1), shape, dtype)
    assert (tokens.shape, tokens.dtype, tokens.data_ptr() % 64) == (shape, dtype, 0)
    assert tokens.is_contiguous() and tokens.untyped_storage().nbytes() == tokens.nbytes
    assert tokens.fill_(2).sum(dtype=torch.float64) == 2 * tokens.numel()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="of glibc's heap")
def test_freed_memory_is_used_again():
    assert float(subprocess.check_output([sys.executable, "-c", ROUNDS])) < 1.2

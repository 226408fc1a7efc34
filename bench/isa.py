"""Keeps PyTorch to the instructions that FAS_CPU_ISA keeps our kernels to."""

import os
import sys

AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",  # PyTorch's own kernels, and the width of Inductor's vectors
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",  # otherwise its compiler may use all that the processor has
}


def hold_peers_to_our_instructions() -> None:
    """Starts the program again if it must, since the libraries read these variables as they load."""
    if os.environ.get("FAS_CPU_ISA", "").startswith("avx2") and not AVX2.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, AVX2 | dict(os.environ))

"""This processor's peak rates, from loops of nothing but a product's instruction, and how fast it reads memory."""

import time
from collections.abc import Callable
from enum import IntEnum
from functools import partial

import torch
from report import Row, options, publish

from fas.ops import native

ROUNDS = 1_000_000  # a few milliseconds

_highest: dict[str, float] = {}  # so far, since a shared core can be at half speed for seconds


class Instruction(IntEnum):
    """As in csrc/common/block.h."""

    FP32 = 0
    BF16 = 1
    FOUR_CODES = 2  # VNNI
    CODE_PAIRS = 3


def peak_rates() -> dict[str, float]:
    """Operations a second on torch's threads, in each type that the instruction set in use multiplies. Not of AMX."""
    kernels = native.cpu_module()
    instructions = {"fp32": Instruction.FP32}
    if hasattr(kernels, "linear"):
        if kernels.linear_takes_bf16:
            instructions["bf16"] = Instruction.BF16
        instructions["int8"] = Instruction.FOUR_CODES if kernels.has_vnni else Instruction.CODE_PAIRS
    for name, instruction in instructions.items():
        rate = _best_rate(partial(kernels.multiply_only, instruction, ROUNDS, torch.get_num_threads()))
        _highest[name] = max(rate, _highest.get(name, 0))
    return dict(_highest)


def memory_rate() -> float:
    """Bytes a second, read from far more memory than a cache holds."""
    values = torch.ones(2**27)

    def read() -> float:
        values.sum()
        return values.nbytes

    return _best_rate(read)


def _best_rate(job: Callable[[], float], duration: float = 0.2) -> float:
    """`job` returns how much it did."""
    best, end = 0.0, time.perf_counter() + duration
    while (start := time.perf_counter()) < end:
        best = max(best, job() / (time.perf_counter() - start))
    return best


if __name__ == "__main__":
    given = options(__doc__).parse_args()
    given.device = torch.device("cpu")
    rows: list[Row] = [{"peak": name, "rate": rate / 1e9, "unit": "GOP/s"} for name, rate in peak_rates().items()]
    rows.append({"peak": "memory", "rate": memory_rate() / 1e9, "unit": "GB/s"})
    publish("peak", rows, given)

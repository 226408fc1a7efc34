"""How every benchmark measures: interleaved timing, peak memory and the hardware's limits."""

import ctypes
import fcntl
import functools
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fas.models.precision import DTYPES

Job = Callable[[], Any]


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds(job: Job, device: torch.device, calls: int = 1) -> float:
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        job()
    wait(device)
    return (time.perf_counter() - start) / calls


@contextmanager
def alone() -> Iterator[None]:
    """Under `make gpu-check`, stages compile side by side and each holds a shared lock. Timing takes it from all."""
    if "FAS_STAGE_LOCK" not in os.environ:
        yield
        return
    lock = int(os.environ["FAS_STAGE_LOCK"])
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    fcntl.flock(lock, fcntl.LOCK_EX)
    yield
    fcntl.flock(lock, fcntl.LOCK_UN)
    time.sleep(0.01)  # in which the next stage that waits takes its turn
    fcntl.flock(lock, fcntl.LOCK_SH)


@alone()
def race[Name](
    jobs: Mapping[Name, Job], device: torch.device, rounds: int = 9, burst: float = 0.02, rest: float = 0.0
) -> dict[Name, float]:
    """Median seconds a call. The jobs take turns, so that drift in the machine hits all alike.

    A runtime's threads spin for a while after a call. `rest` lets them stop before another runtime's turn.
    """
    calls = {}
    for name, job in jobs.items():
        job()
        calls[name] = max(1, round(burst / seconds(job, device)))
    times: dict[Name, list[float]] = {name: [] for name in jobs}
    gc.collect()
    for _ in range(rounds):
        for name, job in jobs.items():
            if rest:
                time.sleep(rest)
                if calls[name] > 1:
                    job()  # wakes its threads and warms the caches, which matters only to a short job
            times[name].append(seconds(job, device, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def as_cuda_graph(job: Job) -> Job:
    """Replays the job's kernels with no launch cost between them."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            job()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        job()
    return graph.replay


def resident_bytes(field: str = "VmRSS") -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def peak_bytes(job: Job, device: torch.device) -> int:
    """The most memory that one call adds. On a CPU that is resident memory, so kernels' own buffers count."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident_bytes()
    job()
    return max(0, resident_bytes("VmHWM") - before)


@functools.cache
def flops_limit(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in the fastest large matrix product that torch offers."""
    size = 8192 if device.type == "cuda" else 1536
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    jobs: dict[str, Job] = {"blas": lambda: a @ b}
    if device.type == "cpu" and torch.backends.mkldnn.is_available() and dtype is not torch.float16:
        packed = torch.ops.mkldnn._reorder_linear_weight(b, size)
        jobs["onednn"] = lambda: torch.ops.mkldnn._linear_pointwise(a, packed, None, "none", [], "")
    return 2 * size**3 / min(race(jobs, device).values())


def peaks(device: torch.device) -> dict[str, float]:
    """Operations a second, by precision. A GPU's are those of its fastest matrix product."""
    if device.type == "cuda":
        return {name: flops_limit(device, dtype) for name, dtype in DTYPES.items()}
    from peak import peak_rates

    return peak_rates()


def least_seconds(flops: float, traffic: int, device: torch.device, dtype: torch.dtype) -> float:
    """The time that arithmetic alone takes, or a plain copy of as many bytes, whichever is longer."""
    source, target = torch.randn(2, max(traffic // 8, 1), device=device)
    job: Job = functools.partial(target.copy_, source)
    copy = race({"copy": as_cuda_graph(job) if device.type == "cuda" else job}, device, rounds=3)["copy"]
    return max(flops / flops_limit(device, dtype), copy)

"""Races one operation's backends against plain PyTorch: what the two kernel benchmarks share."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from isa import hold_peers_to_our_instructions
from peak import peak_rates
from report import Row, hardware, options, plot_speedups, publish
from timing import Job, as_cuda_graph, flops_limit, least_seconds, peak_bytes, race
from torch import Tensor

from fas.memory import keep_freed_memory
from fas.ops.backends import BACKENDS, obstacle

Shape = tuple[int, ...]
Forms = dict[str, Callable[..., Tensor]]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MEMORY_LIMIT = 4 << 30


@dataclass(frozen=True)
class Cost:
    items: int  # for the throughput
    flops: tuple[float, float]  # forward, and forward plus backward
    values: tuple[int, int]  # read or written, likewise
    peer_values: int  # roughly what eager PyTorch holds at its peak


@dataclass(frozen=True)
class Operation:
    name: str
    shapes: list[Shape]
    inputs: Callable[..., list[Tensor]]  # of a shape; the first input takes the type under test
    cost: Callable[..., Cost]
    ours: Callable[..., Tensor]
    equations: Callable[..., Tensor]  # as the paper writes them: the peer called "eager"
    shortcuts: Callable[..., Forms]  # of the inputs: faster exact forms in PyTorch, each raced eager and compiled
    on_tensor_cores: bool = False  # whether 16-bit inputs raise the GPU's arithmetic limit
    cpu_arithmetic: float = 1  # the part of the cost's flops that the CPU kernel's method needs


def _job(function: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor | None) -> Job:
    if upstream is None:
        return lambda: [function(*inputs)]
    leaves = [value.detach().requires_grad_() for value in inputs]
    return lambda: torch.autograd.grad(output := function(*leaves), leaves, upstream.to(output.dtype))


def _error(found: list[Tensor], exact: list[Tensor]) -> float:
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]).max())


def _peak(device: torch.device, dtype: torch.dtype) -> float:
    return flops_limit(device, dtype) if device.type == "cuda" else peak_rates()["fp32"]


def _arithmetic_seconds(operation: Operation, flops: float, device: torch.device, dtype: torch.dtype) -> float:
    if device.type == "cpu":
        flops *= operation.cpu_arithmetic
    return flops / _peak(device, dtype if operation.on_tensor_cores else torch.float32)


def _peers(operation: Operation, inputs: list[Tensor]) -> Forms:
    torch.compiler.reset()
    peers = {"eager": operation.equations}
    for name, form in operation.shortcuts(*inputs).items():
        peers[name] = form
        peers[f"{name}, compiled"] = torch.compile(form, dynamic=False, fullgraph=True)
    return peers


def _require_right(errors: dict[str, float], shape: Shape, dtype: torch.dtype) -> None:
    """A shortcut may lose digits, which only favours it, but must compute the same function."""
    for name, error in errors.items():
        allowed = max(1e-4, 2 * errors["eager"], torch.finfo(dtype).eps)
        if not error <= (allowed if name in BACKENDS else 100 * allowed):
            raise SystemExit(f"{name} is wrong at {shape}: relative error {error:.1e}")


def _measure(operation: Operation, shape: Shape, precision: str, device: torch.device) -> Iterator[Row]:
    dtype, cost = DTYPES[precision], operation.cost(*shape)
    inputs = [value.to(device) for value in operation.inputs(*shape)]
    inputs[0] = inputs[0].to(dtype)
    peer_inputs = [value.to(dtype) for value in inputs]
    names = ["cpp"] if device.type == "cpu" else ["triton", "cuda"]
    ours = {name: partial(operation.ours, kernels=name) for name in names if not obstacle(name, device)}
    peers = _peers(operation, peer_inputs)
    noise = torch.randn_like(operation.ours(*inputs, kernels="reference"))

    for backward, upstream in enumerate([None, noise]):
        jobs = {name: _job(f, peer_inputs, upstream) for name, f in peers.items()}
        jobs |= {name: _job(f, inputs, upstream) for name, f in ours.items()}
        exact = _job(operation.equations, [value.double() for value in inputs], upstream)()
        errors = {name: _error(job(), exact) for name, job in jobs.items()}
        del exact
        _require_right(errors, shape, dtype)
        arithmetic = _arithmetic_seconds(operation, cost.flops[backward], device, dtype)
        floor = max(arithmetic, least_seconds(0, cost.values[backward] * dtype.itemsize, device, torch.float32))
        memory = {name: peak_bytes(job, device) for name, job in jobs.items()}
        launches = {"": jobs}
        if device.type == "cuda":
            launches[", graph"] = {name: as_cuda_graph(job) for name, job in jobs.items()}
        for suffix, runners in launches.items():
            times = race(runners, device, rounds=7, burst=0.015)
            for name, time in times.items():
                yield {
                    "shape": "x".join(map(str, shape)),
                    "type": precision,
                    "pass": ("forward+backward" if backward else "forward") + suffix,
                    "kernels": name,
                    "us": time * 1e6,
                    "items/s": cost.items / time,
                    "vs eager": times["eager"] / time,
                    "vs best peer": min(times[peer] for peer in peers) / time,
                    "peak MiB": memory[name] / 2**20,
                    "% of peak": 100 * arithmetic / time if name in ours else None,
                    "% of limit": 100 * floor / time if name in ours else None,  # arithmetic, or a copy if slower
                    "error": errors[name],
                }


def _shape(text: str) -> Shape:
    return tuple(map(int, text.split("x")))


def main(operation: Operation, description: str | None) -> None:
    parser = options(description)
    parser.add_argument("--shapes", type=_shape, nargs="+", default=operation.shapes, help="sizes joined by x")
    parser.add_argument("--types", choices=DTYPES, nargs="+", default=["fp32"])
    arguments: argparse.Namespace = parser.parse_args()
    hold_peers_to_our_instructions()
    keep_freed_memory()  # or the peers' temporaries would be faulted in anew by each call
    torch.manual_seed(0)
    rows: list[Row] = []
    for shape, precision in itertools.product(arguments.shapes, arguments.types):
        if operation.cost(*shape).peer_values * 4 > MEMORY_LIMIT:
            print(f"skipping {shape}: plain PyTorch would need over 4 GB")
        else:
            rows += _measure(operation, shape, precision, arguments.device)
    plot = publish(operation.name, rows, arguments)
    speedups: dict[str, dict[str, float]] = {}
    for row in rows:
        if row["kernels"] in BACKENDS:
            series = speedups.setdefault(f"{row['kernels']}, {row['pass']}", {})
            series[f"{row['shape']} {row['type']}"] = row["vs best peer"]
    if speedups:
        plot_speedups(plot, f"{operation.name} on {hardware(arguments.device)}", speedups)

"""Races one operation's backends against plain PyTorch: what the two kernel benchmarks share."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from report import Row, hardware, options, plot_speedups, publish
from timing import Job, as_cuda_graph, least_seconds, peak_bytes, race
from torch import Tensor

from fas.ops.backends import obstacle

Shape = tuple[int, ...]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MEMORY_LIMIT = 4 << 30
PEERS = ("eager", "compile")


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
    equations: Callable[..., Tensor]
    on_tensor_cores: bool = False  # whether 16-bit inputs raise the GPU's arithmetic limit
    further: dict[str, Callable[..., Tensor]] = field(default_factory=dict)


def _job(function: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor | None) -> Job:
    if upstream is None:
        return lambda: [function(*inputs)]
    leaves = [value.detach().requires_grad_() for value in inputs]
    return lambda: torch.autograd.grad(output := function(*leaves), leaves, upstream.to(output.dtype))


def _error(found: list[Tensor], exact: list[Tensor]) -> float:
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]).max())


def _measure(operation: Operation, shape: Shape, precision: str, device: torch.device) -> Iterator[Row]:
    dtype, cost = DTYPES[precision], operation.cost(*shape)
    inputs = [value.to(device) for value in operation.inputs(*shape)]
    inputs[0] = inputs[0].to(dtype)
    names = ["cpp"] if device.type == "cpu" else ["triton", "cuda"]
    backends = [name for name in names if not obstacle(name, device)]
    ours = {name: partial(operation.ours, kernels=name) for name in backends}
    torch.compiler.reset()
    compiled = torch.compile(operation.equations, dynamic=False, fullgraph=True)
    peers = {"eager": operation.equations, "compile": compiled, **operation.further}
    noise = torch.randn_like(operation.ours(*inputs, kernels="reference"))

    for backward, upstream in enumerate([None, noise]):
        jobs = {name: _job(f, [value.to(dtype) for value in inputs], upstream) for name, f in peers.items()}
        jobs |= {name: _job(f, inputs, upstream) for name, f in ours.items()}
        exact = _job(operation.equations, [value.double() for value in inputs], upstream)()
        errors = {name: _error(job(), exact) for name, job in jobs.items()}
        del exact
        for name in backends:
            if not errors[name] <= max(1e-4, 2 * errors["eager"], torch.finfo(dtype).eps):
                raise SystemExit(f"{name} is wrong at {shape}: relative error {errors[name]:.1e}")
        unit = dtype if operation.on_tensor_cores and device.type == "cuda" else torch.float32
        floor = least_seconds(cost.flops[backward], cost.values[backward] * dtype.itemsize, device, unit)
        memory = {name: peak_bytes(job, device) for name, job in jobs.items()}
        launches = {"": jobs}
        if device.type == "cuda":
            launches[", graph"] = {name: as_cuda_graph(job) for name, job in jobs.items()}
        for suffix, runners in launches.items():
            times = race(runners, device)
            for name, time in times.items():
                yield {
                    "shape": "x".join(map(str, shape)),
                    "type": precision,
                    "pass": ("forward+backward" if backward else "forward") + suffix,
                    "kernels": name,
                    "us": time * 1e6,
                    "items/s": cost.items / time,
                    "vs eager": times["eager"] / time,
                    "vs best peer": min(times[peer] for peer in PEERS) / time,
                    "peak MiB": memory[name] / 2**20,
                    "% of limit": 100 * floor / time,
                    "error": errors[name],
                }


def _shape(text: str) -> Shape:
    return tuple(map(int, text.split("x")))


def main(operation: Operation, description: str | None) -> None:
    parser = options(description)
    parser.add_argument("--shapes", type=_shape, nargs="+", default=operation.shapes, help="sizes joined by x")
    parser.add_argument("--types", choices=DTYPES, nargs="+", default=["fp32"])
    arguments: argparse.Namespace = parser.parse_args()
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
        if row["kernels"] not in (*PEERS, *operation.further):
            series = speedups.setdefault(f"{row['kernels']}, {row['pass']}", {})
            series[f"{row['shape']} {row['type']}"] = row["vs best peer"]
    if speedups:
        plot_speedups(plot, f"{operation.name} on {hardware(arguments.device)}", speedups)

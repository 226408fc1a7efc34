"""A frozen MLP under the `triton` backend, forward and backward: is its own product worth the pass that it saves?

"cuBLAS" is the same backend with PyTorch's products and a pass for the activation. On a CPU, with
TRITON_INTERPRET=1, this only rehearses.
"""

import argparse
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from report import Row, options, publish
from timing import Job, as_cuda_graph, race

from fas.ops.frozen import Layer, frozen_layers

HAS_PRODUCT = "fas.triton_kernels.layers.has_product"


def _measure(tokens: int, quick: bool, given: argparse.Namespace) -> Iterator[Row]:
    device, width = given.device, given.width
    noise = partial(torch.randn, device=device, dtype=torch.bfloat16)
    x, upstream = noise(tokens, width, requires_grad=True), noise(tokens, width)
    first = Layer(noise(4 * width, width) / width**0.5, noise(4 * width))
    second = Layer(noise(width, 4 * width) / width**0.5, noise(width))

    def job(kernels: str, own_product: bool = False) -> Job:
        def run() -> None:
            with nullcontext() if own_product else mock.patch(HAS_PRODUCT, return_value=False):
                torch.autograd.grad(frozen_layers(x, first, second, quick, kernels=kernels), x, upstream)

        return as_cuda_graph(run) if device.type == "cuda" else run

    jobs = {"ours": job("triton", own_product=True), "cuBLAS": job("triton"), "eager": job("reference")}
    times = race(jobs, device)
    for run, time in times.items():
        about = {"tokens": tokens, "GELU": "quick" if quick else "exact", "run": run}
        yield about | {"us": time * 1e6, "vs eager": times["eager"] / time}


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[197, 48 * 197])
    parser.add_argument("--width", type=int, default=768)
    arguments = parser.parse_args()
    cases = [(tokens, quick) for tokens in arguments.tokens for quick in (False, True)]
    publish("mlp_kernel", [row for case in cases for row in _measure(*case, arguments)], arguments)

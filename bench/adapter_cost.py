"""What the adapters add to our own training step. It is a small difference, so this takes many short turns.

The step without them keeps TSR, and has the gradient forced through every block.

For a run of under two minutes: --models tiny --compile --rounds 1
"""

import argparse
import itertools
from functools import partial

from models import ours, parse
from report import Row, publish
from timing import race
from train_step import force_gradient, random_batch

from fas.training.step import EAGER_STEPS, Step


def measure(name: str, size: int, arguments: argparse.Namespace) -> Row:
    device = arguments.device
    layout, batch = random_batch(size, device)
    adapted, bare = ours(name, device), ours(name, device, adapter={"kind": "none"})
    bare.tsr = adapted.tsr
    force_gradient(bare)
    steps = {key: Step(model, layout, 1e-4) for key, model in (("with", adapted), ("without", bare))}
    for step in [*steps.values()] * (EAGER_STEPS if device.type == "cuda" else 0):
        step(batch)
    times = race({key: partial(step, batch) for key, step in steps.items()}, device, 5 * arguments.rounds)
    added = 100 * (times["with"] / times["without"] - 1)
    return {
        "model": name,
        "batch": size,
        "ms": times["with"] * 1e3,
        "ms without": times["without"] * 1e3,
        "added %": added,
    }


if __name__ == "__main__":
    given = parse(__doc__, cpu_batches=[12], gpu_batches=[48])
    cases = itertools.product([name for name in given.models if name != "s-cptl"], given.batches)
    publish("adapter_cost", [measure(*case, given) for case in cases], given)

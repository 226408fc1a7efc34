"""What the adapters add to our own training step. It is a small difference, so this takes many short turns.

The step without them keeps TSR, and has the gradient forced through every block.

For a quick run: --cases tiny:6 --rounds 1
"""

import argparse

from models import Case, ours, start
from report import Row, publish
from timing import race
from train_step import our_step, sample_batch


def measure(case: Case, given: argparse.Namespace) -> Row:
    layout, batch = sample_batch(case, given.device)
    adapted, bare = ours(case.model, given), ours(case.model, given, adapter={"kind": "none"})
    bare.tsr = adapted.tsr
    bare.encoder.vit.cls_token.requires_grad_()  # a hook would keep a GPU from replaying the step
    jobs = {"with": our_step(adapted, layout, batch), "without": our_step(bare, layout, batch)}
    times = race(jobs, given.device, 3 * given.rounds)
    row: Row = {"model": case.model, "batch": case.batch, "ms": times["with"] * 1e3}
    return row | {"ms without": times["without"] * 1e3, "added %": 100 * (times["with"] / times["without"] - 1)}


if __name__ == "__main__":
    arguments = start(__doc__, "tiny:12 base:12", "base:48")
    publish("adapter_cost", [measure(case, arguments) for case in arguments.cases], arguments)

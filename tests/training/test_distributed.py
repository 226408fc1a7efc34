"""Two real processes under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fas.evaluation import read_scores
from fas.runs.folder import read_log
from tests.support import QUICK, fas_command, stored

# Runs the real command, and keeps this rank's first gradients and last weights.
SPY = """
import os, sys, torch, fas.cli
from fas.training.step import Step
if os.environ["REPLAYING"] and "RANK" in os.environ:
    from tests.training import stand_in
    stand_in.install(setattr)
    os.environ["FAS_CUDA_GRAPHS"] = str(int(os.environ["RANK"] in os.environ["REPLAYING"]))
call, seen = Step.__call__, {}
def spy(self, batch):
    if os.environ.get("RANK") == "0":
        self.checked_backend = None  # so that one rank alone checks its kernels again
    losses = call(self, batch)
    seen["graphed"] = self.graphed
    gradients = {n: p.grad for n, p in self.parameters.items() if p.grad is not None}
    seen.setdefault("gradients", {n: gradient.clone() for n, gradient in gradients.items() if gradient.any()})
    seen.setdefault("images", batch.images)
    seen["weights"] = {n: p.detach().clone() for n, p in self.parameters.items()}
    return losses
Step.__call__ = spy
status = fas.cli.main(sys.argv[2:])
torch.save(seen, f"{sys.argv[1]}-{os.environ.get('RANK', 'alone')}.pt")
sys.exit(status)
"""


@pytest.mark.parametrize(
    ("method", "replaying"),
    [
        ([], "01"),
        (["--method", "s-cptl", "--prompts.depth", "2", "--prompts.alpha", "0"], ""),
        pytest.param([], "0", marks=pytest.mark.long),
    ],
)
def test_two_processes_train_as_one(crops, tmp_path, monkeypatch, method, replaying):
    """`replaying` names the ranks that have a graph, on a CPU that passes for a GPU."""
    monkeypatch.setenv("REPLAYING", replaying)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    (script := tmp_path / "spy.py").write_text(SPY)
    plain = "--adapter.dropout", "0", "--no-flip", "--min-crop", "1", "--steps", "4", "--target", "c"
    arguments = [script, tmp_path / "seen", "train", crops, *QUICK, *plain, *method]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    together = subprocess.run(
        [*torchrun, *arguments, "--batch-size", "8", "--accumulate", "2", "--out", tmp_path / "two"],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert together.returncode == 0, together.stderr
    assert not re.search("UserWarning|FutureWarning", together.stderr)
    subprocess.run(
        [sys.executable, *arguments, "--batch-size", "16", "--out", tmp_path / "one"], check=True, capture_output=True
    )

    first, second, alone = (torch.load(tmp_path / f"seen-{name}.pt") for name in ("0", "1", "alone"))
    assert first["graphed"] == second["graphed"] == (replaying == "01")
    assert not torch.equal(first["images"], second["images"])
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(
        first["weights"],
        {
            n.removeprefix("weights/"): t
            for n, t in stored(tmp_path / "two", "state.safetensors")[0].items()
            if n.startswith("weights/")
        },
        rtol=0,
        atol=0,
    )
    assert set(first["gradients"]) == set(alone["gradients"])
    for name, gradient in alone["gradients"].items():
        assert (first["gradients"][name] - gradient).norm() <= 1e-3 * gradient.norm(), name

    assert together.stdout.count("which training never saw") == 1 and len(read_log(tmp_path / "two")) == 4
    fas_command(
        "evaluate", tmp_path / "two", crops, "--domain", "c", "--precision", "fp32", "--scores", tmp_path / "scores.csv"
    )
    shared, whole = read_scores(tmp_path / "two/scores-target.csv"), read_scores(tmp_path / "scores.csv")
    assert shared.column("path") == whole.column("path")
    assert shared.values == pytest.approx(whole.values, abs=1e-5)

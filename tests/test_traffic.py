"""bench/traffic.py counts what it says, and a GPU step stays as fused as it is."""

import importlib
from pathlib import Path

import pytest
import torch

import fas

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the trace needs Triton's interpreter")


@pytest.fixture
def traffic(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    return importlib.import_module("traffic")


def test_launches_and_bytes_are_counted(traffic):
    x, row = torch.ones(10, 4), torch.ones(4, dtype=torch.bfloat16)
    with traffic.Trace() as counts:
        total = x.view(2, 5, 4) + row.expand(2, 5, 4)
        total.mul_(2).zero_()
        torch.sum(x, 0, out=x.new_empty(4))
    assert counts.launches == {"add": 1, "mul_": 1, "zero_": 1, "sum": 1}
    assert counts.bytes == {"add": 160 + 8 + 160, "mul_": 2 * 160, "zero_": 160, "sum": 160 + 16}


def test_a_block_takes_no_pass_for_its_activation_and_few_bytes_for_partial_sums(traffic):
    settings = {"backbone": "vit_tiny_patch16_224", "pretrained": False, "kernels": "triton", "precision": "bf16"}
    fewer, more = (traffic.trace(fas.create_model(depth=depth, **settings), 12) for depth in (2, 3))
    launches, moved = more.launches - fewer.launches, more.bytes - fewer.bytes
    assert launches["fas layer_product"] == 2
    assert launches.total() <= 25
    assert moved["sum"] < 0.1 * moved["fas junction_backward"]

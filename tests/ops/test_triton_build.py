"""The interpreter allows things that the compiler does not, so compile for real GPUs too."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


NEWER = ["sm_100", "sm_120", "gfx942"]
# What the products without a guard compile to. sm_120 has no asynchronous products.
UNGUARDED = {"sm_90": ["operand in registers", "asynchronous tf32"], "sm_100": ["asynchronous tf32"]}


def compile_and_check(architecture, *options):
    command = [sys.executable, "-m", "tests.ops.triton_report", architecture, *options]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    on_nvidia = architecture.startswith("sm_")
    if on_nvidia:
        assert kernels.pop(0)["suspect"] == UNGUARDED.get(architecture, [])
    assert not [k for k in kernels if k["suspect"]]
    assert not [k for k in kernels if k["tuned"] and k["spilled"]]
    shared = 99 << 10 if on_nvidia else 64 << 10  # the least of any GPU from sm_80 on, and of AMD's
    assert not [k for k in kernels if k["shared"] > shared]
    large_products = [k for k in kernels if k["kernel"].startswith(("style", "layer_product"))]
    assert all(k["tensor_cores"] for k in large_products if "bfloat16" in k["input"])
    return kernels


@pytest.mark.parametrize(
    "architecture", ["sm_80", "sm_90", *(pytest.param(name, marks=pytest.mark.long) for name in NEWER)]
)
def test_every_kernel_compiles_within_the_gpus_resources(architecture):
    assert len(compile_and_check(architecture)) >= 45


@pytest.mark.parametrize("architecture", NEWER)
def test_the_default_type_compiles_for_blackwell_and_amd(architecture):
    assert len(compile_and_check(architecture, "--types", "bfloat16")) == 13

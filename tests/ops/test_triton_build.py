"""The interpreter allows things that the compiler does not, so compile for real GPUs too."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_within_the_gpus_resources(capability):
    command = [sys.executable, "-m", "tests.ops.triton_report", str(capability)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len(kernels) >= 30
    assert not [k for k in kernels if k["tuned"] and k["spilled"]]
    assert not [k for k in kernels if k["shared"] > 99 << 10]  # the least of any GPU from sm_80 on
    assert all(k["tensor_cores"] for k in kernels if k["kernel"].startswith("style"))

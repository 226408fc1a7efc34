"""The CUDA source under the sanitizers, on the host shim, and what nvcc makes of it."""

import re
import shutil
import subprocess

import pytest

from fas.ops import native
from tests.cuda_shim.build import CSRC, SHIM, compile_for_host

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def sanitize(sanitizers, folder, csrc=CSRC):
    flags = "-O1", "-g", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"
    program = compile_for_host(SHIM / "sanitize.cpp", folder / "sanitize", *flags, csrc=csrc)
    # Older sanitizer runtimes cannot cope with the address randomisation of newer kernels.
    command = ["setarch", "--addr-no-randomize", program]
    return subprocess.run(command, capture_output=True, text=True, env={"TSAN_OPTIONS": "halt_on_error=1"})


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_kernels_run_clean(sanitizers, tmp_path):
    result = sanitize(sanitizers, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_removed_barrier_is_found(tmp_path):
    csrc = shutil.copytree(CSRC, tmp_path / "csrc")
    kernel, barrier = (csrc / "cuda/histogram.cuh", "__syncthreads();  // a window reads what other threads put")
    assert kernel.read_text().count(barrier) == 1
    kernel.write_text(kernel.read_text().replace(barrier, ""))
    assert "ThreadSanitizer: data race" in sanitize("thread", tmp_path, csrc).stderr


@needs_nvcc
def test_the_module_imports_without_a_driver():
    assert native.cuda_module().histogram_groups(3, 14, 14) == 3


@needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
def test_no_spills_and_shared_memory_that_every_gpu_has(architecture, tmp_path):
    """One compiled kernel serves every shape, and all its shared memory is static."""
    if architecture not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split():
        pytest.skip("this nvcc is older than that GPU")
    command = ["nvcc", "-std=c++17", "-O3", f"-arch={architecture}", "-cubin", "-Xptxas=-v", "-x", "cu"]
    command += [CSRC / "cuda/launchers.cuh", "-o", tmp_path / "kernels.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert len(frames) >= 18, report
    assert set(frames) == {("0", "0", "0")}, report
    assert max(map(int, re.findall(r"(\d+) bytes smem", report))) <= 48 << 10

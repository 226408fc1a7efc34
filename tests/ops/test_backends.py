import logging
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from fas.errors import FasError
from fas.ops import backends, native, selfcheck, style_loss

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_auto_takes_cpp_on_a_cpu_and_the_reference_elsewhere():
    assert backends.select("auto", CPU, torch.float32) == "cpp"
    assert style_loss(torch.zeros(2, 1, 3, 4, device="meta")).is_meta


@pytest.mark.parametrize(
    ("kernels", "tokens", "message"),
    [
        ("cuda", torch.zeros(2, 1, 3, 4), "needs CUDA tensors|not installed"),
        ("cpp", torch.zeros(2, 1, 3, 4, device="meta"), "needs CPU tensors"),
        ("triton", torch.zeros(2, 1, 3, 4).double(), "no float64"),
        ("tritn", torch.zeros(2, 1, 3, 4), "Did you mean 'triton'"),
    ],
)
def test_a_named_backend_never_falls_back(kernels, tokens, message):
    with pytest.raises(FasError, match=message):
        style_loss(tokens, kernels=kernels)


def test_triton_takes_cpu_tensors_only_when_interpreted():
    pytest.importorskip("triton")
    code = "import torch, fas.ops; fas.ops.style_loss(torch.ones(2, 1, 3, 4), kernels='triton')"
    assert "or TRITON_INTERPRET=1" in run_python(code, TRITON_INTERPRET="0").stderr


def test_a_missing_cuda_module_costs_only_that_backend(monkeypatch):
    monkeypatch.setitem(sys.modules, "fas._cuda", None)
    monkeypatch.setattr(native, "cuda_module", native.cuda_module.__wrapped__)
    assert "install with nvcc on PATH" in backends.obstacle("cuda", GPU)
    assert backends.obstacle("cpp", CPU) is None


def test_the_check_passes_in_any_state_and_draws_no_global_numbers(backend):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(backend.device, torch.bfloat16):
        result = backends.check(backend.name, torch.device(backend.device))
    assert result.fault is None
    assert 0 < result.error < 1e-5
    assert torch.equal(state, torch.get_rng_state())


def test_the_check_allows_for_tf32_only_where_torch_itself_takes_it(use_backend, monkeypatch):
    device, linear = torch.device(use_backend("triton").device), torch.nn.functional.linear

    def in_tf32(x, weight, bias):
        if x.dtype is torch.float32:
            x = x + ((x.detach().view(torch.int32) >> 13 << 13).view(torch.float32) - x.detach())
        return linear(x, weight, bias)

    monkeypatch.setattr("fas.ops.backend_triton.F", SimpleNamespace(linear=in_tf32))
    assert "layers" in selfcheck.compare("triton", ["layers"], device, [torch.float32]).fault
    monkeypatch.setattr(torch.nn.functional, "linear", in_tf32)
    assert not selfcheck.compare("triton", ["layers"], device, [torch.float32]).fault


def test_the_check_finds_a_wrong_gradient(monkeypatch):
    launch = native.cpu

    def faulty(kernel, fields):
        launch(kernel, fields)
        if kernel == "histogram_backward":
            fields["grad_weight"].mul_(1.001)

    monkeypatch.setattr(native, "cpu", faulty)
    assert "cdc_histogram in torch.float32 differs" in backends.check("cpp", CPU).fault


@pytest.fixture
def pretend_gpu(monkeypatch):
    """A GPU on which Triton's kernels are wrong. Yields the backends and types that have been checked."""
    checked = []

    def check(name, device, dtypes):
        checked.append((name, *dtypes))
        return selfcheck.Result(1.0, "it differs" if name == "triton" else None)

    monkeypatch.setattr(backends, "check", check)
    monkeypatch.setattr(backends, "obstacle", lambda *_: None)
    monkeypatch.setattr(backends, "_chosen", {})
    monkeypatch.setattr(backends, "_agreeing", set())
    monkeypatch.setattr(backends, "_passed_over", set())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return checked


def test_auto_passes_over_a_wrong_gpu_backend_with_one_warning(pretend_gpu):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = [backends.select("auto", GPU, dtype) for dtype in (torch.float32, torch.float16, torch.float32)]
    assert chosen == ["cuda"] * 3
    assert pretend_gpu == [("triton", torch.float32), ("cuda", torch.float32), ("cuda", torch.float16)]
    assert [str(w.message) for w in caught] == ["fas is passing over its triton kernels on cuda:0: it differs"]


def test_auto_checks_nothing_inside_a_graph_capture(pretend_gpu, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert backends.select("auto", GPU, torch.float32) == "reference"
    assert not pretend_gpu
    with pytest.warns(UserWarning, match="passing over"):
        assert backends.select("auto", GPU, torch.float32) == "cuda"


def test_auto_does_not_try_triton_on_an_older_card(pretend_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert backends.select("auto", GPU, torch.float16) == "cuda"
    assert pretend_gpu == [("cuda", torch.float16)]


def test_a_fault_that_ends_the_gpus_context_names_the_way_round(pretend_gpu, monkeypatch):
    def synchronize(_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(FasError, match=r"stopped working after the triton kernels .* --kernels reference"):
        backends.select("auto", GPU, torch.float32)


def test_triton_says_once_that_it_is_compiling(pretend_gpu, monkeypatch, caplog):
    backends._announce.cache_clear()
    monkeypatch.setattr(backends, "log", logging.getLogger("elsewhere"))
    with caplog.at_level(logging.INFO):
        for kernels in ("triton", "cuda"):
            for dtype in (torch.float32, torch.bfloat16):
                backends.select(kernels, GPU, dtype)
    assert [message.partition(".")[0] for message in caplog.messages] == ["Compiling the triton kernels for cuda:0"]

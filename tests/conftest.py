import importlib
import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

import fas
from tests.support import TINY, write_dataset

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"
    emulated: bool = False  # by Triton's interpreter or the CUDA shim, and so only fit for small inputs


ON_GPU = [pytest.mark.gpu]
TRITON, CUDA = pytest.param("triton", marks=ON_GPU), pytest.param("cuda", marks=ON_GPU)
# VNNI changes only the 8-bit products, whose tests take every set.
CPP = [f"cpp-{name}" for name in importlib.import_module("fas._cpu").instruction_sets if "vnni" not in name]


@pytest.fixture
def use_backend(monkeypatch):
    """Sets a backend up by its test name: on the GPU where there is one, and otherwise emulated."""
    from fas.ops import backends, native

    def use(name):
        if name.startswith("cpp-"):
            module = getattr(importlib.import_module("fas._cpu"), name.removeprefix("cpp-"))
            monkeypatch.setattr(native, "cpu_module", lambda: module)
            return Backend("cpp")
        if name in ("cpp", "reference"):
            return Backend(name)
        if name == "triton":
            pytest.importorskip("triton")
        if HAS_GPU:
            return Backend(name, "cuda")
        if name == "cuda":
            from tests.cuda_shim.build import launch_on_host, shim_module

            monkeypatch.setattr(native, "cuda_module", shim_module)
            monkeypatch.setattr(native, "cuda", launch_on_host)
            monkeypatch.setattr(backends, "obstacle", lambda *_: None)
            monkeypatch.setattr(backends, "_chosen", {})
        return Backend(name, emulated=True)

    return use


@pytest.fixture(params=[*CPP, TRITON, CUDA])
def every_backend(request, use_backend):
    """Every compiled form of the kernels: for tests of numbers."""
    return use_backend(request.param)


@pytest.fixture(params=["cpp", TRITON, CUDA])
def backend(request, use_backend):
    return use_backend(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FAS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def crops(tmp_path_factory):
    """A prepared manifest of three domains. Not by the command, whose parser `make gpu-check` must do without."""
    folder = tmp_path_factory.mktemp("crops")
    return fas.prepare(write_dataset(folder / "raw"), folder / "data", {"size": 32}, cropped=True)


@pytest.fixture(scope="session")
def trained(crops, tmp_path_factory):
    """A run on those crops, with domain c as its target. Tests must not change it."""
    run = tmp_path_factory.mktemp("trained") / "run"
    quick = {"recipe": "paper", "batch_size": 12, "lr": 3e-3, "precision": "fp32", "device": "cpu"}
    fas.train(crops, run, **TINY, **quick, steps=30, target="c")
    return run

"""A short training on generated data. Without a GPU it runs on the CPU, as a rehearsal."""

import numpy as np
import pytest
import torch

import fas
from fas.data.dataset import Dataset
from fas.data.manifest import read_manifest
from fas.evaluation import measure
from fas.models.base import StyleLayout
from fas.runs.folder import read_log
from fas.runs.inference import Inference
from fas.runs.inputs import as_floats
from fas.settings.crop import CropSettings
from fas.settings.recipes import resolve
from fas.training.batches import BatchLayout, StoredBatch
from fas.training.loop import train
from fas.training.step import Step
from fas.training.task import Task
from tests.conftest import HAS_GPU
from tests.support import TINY, awaken, needs_clip, write_dataset

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fas is ")]  # a fallback would hide a fault
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
KERNELS = ["triton", "cuda"] if HAS_GPU else ["cpp"]


def run(folder, name, **settings):
    data = Dataset(read_manifest(write_dataset(folder / "data")), CropSettings(detector="none", size=32))
    short = {"recipe": "paper", "steps": 40, "batch_size": 12, "lr": 1e-3, "validate_every": 20}
    recipe = resolve(TINY | short | settings)
    scores = train(recipe, Task.from_manifest(data, "c"), folder / name).target_scores
    return np.array([line["loss"] for line in read_log(folder / name)]), measure(scores).auc


@pytest.mark.parametrize("kernels", KERNELS)
def test_replayed_steps_follow_the_reference_curve_across_a_resume(tmp_path, kernels, monkeypatch):
    steady = {"precision": "fp32", "lr": 1e-4}  # a faster rate would magnify rounding
    run(tmp_path, "fused", kernels=kernels, steps=20, **steady)
    found, _ = run(tmp_path, "fused", kernels=kernels, **steady)
    monkeypatch.setenv("FAS_CUDA_GRAPHS", "0")
    np.testing.assert_allclose(found, run(tmp_path, "plain", kernels="reference", **steady)[0], rtol=2e-3)


@pytest.mark.parametrize("settings", [{}, {"precision": "fp16"}, {"checkpointing": True, "accumulate": 3}])
def test_it_learns(tmp_path, settings):
    losses, auc = run(tmp_path, "run", **settings)
    assert losses[-5:].mean() < losses[:5].mean() and auc > 0.95


@pytest.mark.parametrize("steps", [0, 20], ids=["the readout alone", "averaged adapters"])
@pytest.mark.parametrize("recipe", ["default", "fast"])
def test_a_recipe_with_a_readout_learns(tmp_path, recipe, steps):
    losses, auc = run(tmp_path, "run", recipe=recipe, steps=steps, view="face")
    assert len(losses) == steps and auc > 0.95


@needs_gpu
@pytest.mark.parametrize("kernels", KERNELS)
def test_a_step_never_waits_for_the_gpu(kernels):
    model = awaken(fas.create_model(**TINY, kernels=kernels, device="cuda"))
    step = Step(model, BatchLayout(torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1]), StyleLayout(2, 1)), lr=1e-3)
    batch = StoredBatch(
        torch.randint(256, (1, 4, 32, 32, 3), dtype=torch.uint8).pin_memory(),
        torch.eye(2, 3).repeat(1, 4, 1, 1).pin_memory(),
    )
    step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.graph and losses.isfinite().all()


@needs_gpu
@pytest.mark.parametrize(
    "settings", [pytest.param({"method": "s-cptl", "prompts": {"depth": 2}}, marks=needs_clip), {"checkpointing": True}]
)
def test_these_steps_are_replayed_too(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(Step, "run", None)
    assert np.isfinite(run(tmp_path, "run", steps=4, **settings)[0]).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu_replays_on_its_own_streams():
    model = awaken(fas.create_model(**TINY, precision="fp32", device="cuda:1")).eval()
    inference, images = Inference(model), torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8)
    torch.testing.assert_close(inference(images), model(as_floats(images.to("cuda:1"))).cpu(), rtol=1e-3, atol=1e-4)
    assert inference.checked[4]

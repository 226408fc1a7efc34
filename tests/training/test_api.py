"""The whole product from Python."""

import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fas
from fas.runs.checkpoint import Checkpoint, save_threshold
from fas.runs.folder import read_log
from fas.training.parts import OPTIMIZERS, Parts
from tests.support import TINY, assert_same_run, fas_command, stored, write_dataset

SMALL = TINY | {"batch_size": 12, "lr": 3e-3, "precision": "fp32", "device": "cpu", "readout": False}


def test_from_raw_files_to_a_calibrated_run(tmp_path):
    data = fas.prepare(str(write_dataset(tmp_path / "raw")), out=tmp_path / "data", cropped=True, crop={"size": 32})
    before = torch.get_rng_state()
    with torch.no_grad():
        run = fas.train(data, out=str(tmp_path / "run"), method="s-adapter", steps=30, target="c", **SMALL)
    assert torch.equal(torch.get_rng_state(), before)
    assert run.target_is_unseen and run.on_target().auc == fas.evaluate(run, data, domain="c").auc == 1
    adapted = fas.adapt(run, write_dataset(tmp_path / "new", "z", 1), out=tmp_path / "adapted", steps=2, cropped=True)
    found = fas.calibrate(adapted, data, apcer=0.5, domain="c", save=True)
    assert fas.load(adapted).threshold == found.threshold
    results = fas.protocol("leave-one-domain-out", data, out=tmp_path / "protocol", steps=1, **SMALL)
    assert [fold.name for fold in results.folds] == ["a", "b", "c"]
    with pytest.raises(fas.FasError, match="Did you mean 'steps'"):
        fas.train(data, out=tmp_path / "other", stepz=1)


def test_using_a_run_imports_no_trainer(trained, crops):
    code = f"import sys, fas; fas.load({str(trained)!r}); fas.evaluate({str(trained)!r}, {str(crops)!r}, domain='c')"
    code += "; print([name for name in sys.modules if name.startswith(('fas.training', 'fas.protocols'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_functions_replace_the_optimiser_the_schedule_and_the_augmentation(crops, tmp_path):
    batches = []

    def darken(images):
        batches.append(images.shape)
        return images * torch.rand(())

    def first_two_steps(step, steps):
        return float(step < 2)

    parts = {"optimizer": partial(torch.optim.RMSprop, momentum=0.5), "augment": darken} | SMALL
    fas.train(crops, tmp_path / "whole", steps=4, **parts)
    assert batches == [(12, 3, 32, 32)] * 4
    for steps in (2, 4):
        fas.train(crops, tmp_path / "parts", steps=steps, **parts)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert any(name.endswith("square_avg") for name in stored(tmp_path / "whole", "state.safetensors")[0])

    short = fas.train(crops, tmp_path / "short", steps=2, average=0, **parts)
    stopped = fas.train(crops, tmp_path / "stopped", steps=4, average=0, schedule=first_two_steps, **parts)
    torch.testing.assert_close(stopped.checkpoint.weights, short.checkpoint.weights, rtol=0, atol=0)
    with pytest.raises(fas.FasError, match="was a function"):
        fas.train(crops, tmp_path / "whole", config=tmp_path / "whole/config.yaml", steps=5)


@pytest.mark.parametrize("setting", [{"optimizer": "sgd"}, {"schedule": "cosine"}, {"augment": "exposure"}])
def test_each_named_part_changes_the_curve(crops, tmp_path, setting):
    plain, changed = (fas.train(crops, tmp_path / str(len(s)), steps=3, **SMALL, **s) for s in ({}, setting))
    assert read_log(plain.folder)[-1]["loss"] != read_log(changed.folder)[-1]["loss"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_first_step_that_overflows_leaves_no_trace(name, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, torch.nan))
    weight, scaler = torch.nn.Parameter(torch.ones(3)), torch.amp.GradScaler("cpu")
    optimizer = Parts(OPTIMIZERS[name]).make_optimizer([weight], lr=0.1)
    for slope in (torch.inf, 0.0):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == [1, 1, 1]


def test_the_model_is_the_running_mean_of_the_weights(crops, tmp_path):
    history = []
    for steps in (1, 2, 3):
        run = fas.train(crops, tmp_path, steps=steps, average=1.0, **SMALL)
        history.append(stored(tmp_path, "state.safetensors")[0]["weights/head.weight"])
    torch.testing.assert_close(run.checkpoint.weights["head.weight"], torch.stack(history).mean(0))


def test_a_model_of_ones_own_loop_becomes_a_run(crops, tmp_path):
    model = fas.create_model(**TINY, precision="fp32")
    images = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    F.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), torch.tensor([0, 1])).backward()
    torch.optim.Adam(model.trainable().values(), 0.01).step()
    for _ in range(2):
        run = fas.save_run(model, crops, tmp_path / "run")
    expected = model.eval()(images.permute(0, 3, 1, 2) / 255).softmax(1)[0, 1].item()
    assert fas.load(run, precision="fp32").predict(images[0].numpy()).score == pytest.approx(expected, abs=1e-5)
    assert "trained on" in fas_command("evaluate", run, crops).err

    model.head.register_forward_hook(lambda _, __, logits: 2 * logits)
    with pytest.raises(fas.FasError, match="other logits"):
        fas.save_run(model, crops, tmp_path / "hooked")


def test_more_steps_keep_the_calibrated_model_and_say_so(crops, tmp_path):
    run = fas.train(crops, tmp_path, steps=1, **SMALL)
    save_threshold(Checkpoint.read(run), 0.25, "calibrated by a test")
    assert fas.train(crops, tmp_path, steps=1, **SMALL).checkpoint.threshold == 0.25
    notes = fas_command("train", crops, "--out", run, "--config", run / "config.yaml", "--steps", 3).err
    assert "was calibrated for step 1" in notes
    assert Checkpoint.read(run / "model-step-1.safetensors").threshold == 0.25
    assert Checkpoint.read(run).lost_calibration == "step 1"


def test_a_threshold_is_not_saved_over_newer_weights(crops, tmp_path):
    stale = Checkpoint.read(fas.train(crops, tmp_path, steps=1, **SMALL))
    fas.train(crops, tmp_path, steps=2, **SMALL)
    with pytest.raises(fas.FasError, match="meanwhile"):
        save_threshold(stale, 0.25, "calibrated by a test")
    assert Checkpoint.read(tmp_path).step == 2


def test_a_config_edited_in_its_run_keeps_its_comments(trained, crops, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    edited = (run / "config.yaml").read_text().replace("steps: 30", "steps: 31  # one more")
    (run / "config.yaml").write_text(edited)
    fas.train(crops, run, config=run / "config.yaml")
    with pytest.raises(fas.FasError, match="was changed"):
        fas.train(crops, run, config=run / "config.yaml", steps=32)
    assert len(read_log(run)) == 31 and (run / "config.yaml").read_text() == edited


def test_score_files_of_the_users_are_not_deleted(crops, tmp_path):
    (tmp_path / "scores-target.csv").write_text("mine")
    with pytest.raises(fas.FasError, match=r"scores-target\.csv"):
        fas.train(crops, tmp_path, steps=1, **SMALL)
    assert (tmp_path / "scores-target.csv").read_text() == "mine"

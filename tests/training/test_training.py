import dataclasses
import shutil
import sys

import numpy as np
import pytest
import torch
import yaml

from fas.data.dataset import open_dataset
from fas.evaluation import eer_threshold, read_scores
from fas.ops.linear import has_int8
from fas.runs.folder import read_log
from fas.settings.source import SourceSettings
from fas.settings.training import TrainSettings
from fas.training import loop
from fas.training.task import Task
from tests.support import QUICK, TINY, assert_same_run, fas_command, refused, stored, write_dataset


def losses(run, key="loss"):
    return np.array([line[key] for line in read_log(run) if key in line])


def test_a_run_learns_and_keeps_its_best_checkpoint(trained, crops):
    lines, (weights, facts) = read_log(trained), stored(trained)
    assert [line["step"] for line in lines] == list(range(1, 31))
    assert (losses(trained, "auxiliary") > 0).all()
    assert (
        facts["step"] == min((line["validation_loss"], line["step"]) for line in lines if "validation_loss" in line)[1]
    )
    validation = read_scores(trained / "scores-validation.csv")
    assert facts["threshold"] == eer_threshold(validation) and set(validation.column("domain")) == {"a", "b"}
    assert all(".adapter_" in name or name.startswith("head.") for name in weights)
    found = fas_command("evaluate", trained, crops, "--domain", "c", "--json").json
    assert (found["auc"], found["bonafide"], found["attacks"], found["threshold"]) == (1, 5, 10, facts["threshold"])


def test_cpp_and_reference_follow_one_loss_curve(crops, tmp_path):
    """At the paper's rate. At ten times that, one unit of rounding takes even the reference 2% off its own curve."""
    for kernels in ("cpp", "reference"):
        fas_command(
            "train", crops, "--out", tmp_path / kernels, *QUICK, "--steps", 50, "--kernels", kernels, "--lr", 1e-4
        )
    np.testing.assert_allclose(losses(tmp_path / "cpp"), losses(tmp_path / "reference"), rtol=1e-5)
    assert losses(tmp_path / "cpp")[-5:].mean() < 0.8 * losses(tmp_path / "cpp")[:5].mean()


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--average", 0.25, "--optimizer", "sgd"],
        ["--precision", "fp16"],
        ["--method", "s-cptl", "--prompts.depth", 1],
    ],
)
def test_resuming_and_workers_change_no_bit(crops, tmp_path, options):
    command = "train", crops, *QUICK, "--validate-every", 2, *options, "--out"
    fas_command(*command, tmp_path / "whole", "--steps", 8, "--workers", 0)
    fas_command(*command, tmp_path / "parts", "--steps", 4, "--workers", 3)
    assert "Resuming at step 4" in fas_command(*command, tmp_path / "parts", "--steps", 8).err
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert read_log(tmp_path / "whole") == read_log(tmp_path / "parts")


@pytest.mark.skipif(not has_int8(), reason="needs AVX2")
def test_int8_learns_resumes_and_adapts(crops, tmp_path):
    command = "train", crops, *QUICK, "--precision", "int8", "--target", "c", "--out"
    assert "int8 with" in fas_command(*command, tmp_path / "whole", "--steps", 30).err
    for steps in (15, 30):
        fas_command(*command, tmp_path / "parts", "--steps", steps)
    assert losses(tmp_path / "whole").tolist() == losses(tmp_path / "parts").tolist()
    assert fas_command("evaluate", tmp_path / "whole", crops, "--domain", "c", "--json").json["auc"] > 0.95
    adapting = "adapt", tmp_path / "whole", crops, "--out", tmp_path / "adapted", "--steps", 2, "--device", "cpu"
    assert "int8 with" in fas_command(*adapting, "--precision", "int8").err


def test_a_run_that_resumes_in_another_type_says_so(crops, tmp_path, monkeypatch):
    command = "train", crops, *QUICK, "--precision", "auto", "--out", tmp_path, "--steps"
    notes = []
    for steps, has_bf16 in enumerate((True, False, False), 1):
        monkeypatch.setattr("fas.ops.private.has_avx512_bf16", lambda answer=has_bf16: answer)
        notes.append(fas_command(*command, steps).err)
    assert ["was in bfloat16 so far, and goes on in float32" in note for note in notes] == [False, True, False]


def test_a_better_checkpoint_takes_the_old_ones_scores_away(crops, tmp_path, monkeypatch):
    command = "train", crops, *QUICK, "--target", "c", "--out", tmp_path, "--steps"
    fas_command(*command, 1)
    assert len(list(tmp_path.glob("scores-*"))) == 2
    monkeypatch.setattr(loop.Trainer, "_finish", lambda _: sys.exit(9))
    fas_command(*command, 20, status=9)
    assert stored(tmp_path)[1]["step"] > 1 and not list(tmp_path.glob("scores-*"))


def test_accumulation_follows_the_whole_batch(crops, tmp_path):
    plain = "--adapter.dropout", 0, "--no-flip", "--min-crop", 1, "--steps", 5
    for passes in (1, 2):
        fas_command("train", crops, "--out", tmp_path / f"{passes}", *QUICK, *plain, "--accumulate", passes)
    for key in ("cross_entropy", "auxiliary"):
        np.testing.assert_allclose(losses(tmp_path / "1", key), losses(tmp_path / "2", key), rtol=1e-3)


def test_small_data_trains_and_says_what_is_missing(tmp_path):
    manifest = write_dataset(tmp_path / "raw", "a", subjects=1)
    notes = fas_command(
        "train", manifest, "--cropped", "--out", tmp_path / "run", *QUICK, "--steps", 3, "--batch-size", 5
    ).err
    assert all(text in notes for text in ("without TSR", "threshold of 0.5", "The batch is 4, not 5"))
    facts = stored(tmp_path / "run")[1]
    assert (facts["step"], facts["threshold"]) == (3, 0.5)
    assert not list((tmp_path / "run").rglob("*.png"))


def test_a_setting_without_effect_is_named(crops, tmp_path):
    options = "--steps", 1, "--adapter.kind", "no-histogram", "--adapter.bins", 2, "--adapter.theta", 0.5
    notes = fas_command("train", crops, "--out", tmp_path, *QUICK, *options).err
    assert "adapter.bins has no effect" in notes and "theta" not in notes


def test_test_rows_are_never_trained_on(crops, tmp_path):
    data = open_dataset([crops], SourceSettings())
    samples = [dataclasses.replace(s, split="test" if s.subject.endswith("4") else "train") for s in data.samples]
    task = Task.from_manifest(dataclasses.replace(data, samples=samples), None)
    scores = loop.train(TrainSettings(**TINY, steps=1, device="cpu"), task, tmp_path).target_scores
    assert set(scores.column("subject")) == {"a4", "b4", "c4"}
    assert not {s.subject for s in task.source.samples} & {"a4", "b4", "c4"}


def test_zero_shot_takes_no_step(crops, tmp_path):
    fas_command("train", crops, "--out", tmp_path, *QUICK, "--method", "s-cptl", "--prompts.variant", "zero-shot")
    assert (stored(tmp_path)[0], read_log(tmp_path)) == ({}, [])
    assert fas_command("evaluate", tmp_path, crops, "--json").json["bonafide"] == 15


def test_a_runs_config_repeats_it_and_flags_override_it(trained, crops, tmp_path):
    fas_command("train", crops, "--out", tmp_path / "again", "--config", trained / "config.yaml", "--tensorboard")
    assert_same_run(trained, tmp_path / "again")
    assert list((tmp_path / "again/tensorboard").glob("events*"))
    (tmp_path / "c.yaml").write_text("lr: 1e-2\nbatch-size: 6\nadapter: {bins: 2}\nsteps: 9")
    fas_command("train", crops, "--out", tmp_path / "run", *QUICK[:-6], "--config", tmp_path / "c.yaml", "--steps", 1)
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["lr"], config["batch_size"], config["adapter"]["bins"], config["steps"]) == (0.01, 6, 2, 1)


def test_adapting_starts_from_the_run_and_leaves_it_alone(trained, tmp_path):
    first = shutil.copytree(trained, tmp_path / "first")
    manifest = write_dataset(tmp_path / "camera", "z", subjects=1, frames=1)
    fas_command("adapt", first, manifest, "--cropped", "--out", tmp_path / "second", "--steps", 2, "--lr", 1e-4)
    assert {p.name: p.read_bytes() for p in first.iterdir()} == {p.name: p.read_bytes() for p in trained.iterdir()}
    before, after = stored(first)[0], stored(tmp_path / "second")[0]
    assert 0 < max(float((before[name] - after[name]).abs().max()) for name in before) < 3e-4
    assert "outside the run" in refused("adapt", first, manifest, "--cropped", "--out", first)


def test_a_calibrated_threshold_is_saved_on_request_and_survives_a_repeat(trained, crops, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    message = refused("calibrate", run, crops, "--apcer", 0.1)
    assert "Leaving out 48 of 90 frames" in message and "at least 29 separate" in message
    found = fas_command("calibrate", run, crops, "--apcer", 0.4, "--json").json
    assert found["apcer"] == 0 and stored(run)[1]["threshold"] == stored(trained)[1]["threshold"]
    fas_command("calibrate", run, crops, "--apcer", 0.4, "--save")
    fas_command("train", crops, "--out", run, "--config", run / "config.yaml")
    assert fas_command("evaluate", run, crops, "--json").json["threshold"] == found["threshold"]
    torch.testing.assert_close(stored(run)[0], stored(trained)[0], rtol=0, atol=0)

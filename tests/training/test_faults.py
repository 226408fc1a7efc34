"""Faults, against the real commands."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from fas.evaluation import read_scores
from fas.runs.folder import read_log, write_tensors
from tests.data.test_prepare import contents
from tests.media.samples import write_bomb
from tests.support import FORMAT_1, QUICK, assert_same_run, fas_command, fas_process, refused, stored, write_dataset


def wait_for(process, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.002)


def finish(process, status=0):
    _, notes = process.communicate(timeout=300)
    assert process.returncode == status and "Traceback" not in notes, notes
    return notes


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def uninterrupted(crops, tmp_path_factory):
    command = "train", crops, *QUICK, "--steps", 150, "--out"
    fas_command(*command, run := tmp_path_factory.mktemp("whole"))
    return command, run


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_ends_with_the_same_bits(uninterrupted, tmp_path, number):
    command, whole = uninterrupted
    process = fas_process(*command, tmp_path)
    wait_for(process, lambda: len(read_log(tmp_path)) > 20)
    process.send_signal(signal.SIGSTOP)
    assert "another process is working" in refused(*command, tmp_path)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    notes = finish(process, -9 if number == signal.SIGKILL else 128 + number)
    if number != signal.SIGKILL:
        assert f"Stopped at step {len(read_log(tmp_path))} and saved" in notes
        assert stored(tmp_path, "state.safetensors")[1]["step"] == len(read_log(tmp_path))
    fas_command(*command, tmp_path)
    assert_same_run(whole, tmp_path)
    assert read_log(whole) == read_log(tmp_path)


KILLED_WHILE_WRITING = """
import itertools, os, pathlib, sys, fas.cli
write, calls = pathlib.Path.write_bytes, itertools.count(1)
def fatal(path, content):
    if sys.argv[1] in path.name and next(calls) == int(sys.argv[2]):
        write(path, content[: len(content) // 2])
        os.kill(os.getpid(), 9)
    write(path, content)
pathlib.Path.write_bytes = fatal
fas.cli.main(sys.argv[3:])
"""


def kill_while_writing(name, call, *command):
    assert (
        subprocess.run(
            [sys.executable, "-c", KILLED_WHILE_WRITING, name, *map(str, (call, *command))], capture_output=True
        ).returncode
        == -9
    )


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("state", 3),
        ("model", 1),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [("state", 1), ("config", 1), ("log", 1), ("state", 11)]
        ),
    ],
)
def test_a_kill_during_a_save(uninterrupted, tmp_path, name, call):
    command, whole = uninterrupted
    kill_while_writing(name, call, *command, tmp_path)
    fas_command(*command, tmp_path)
    assert_same_run(whole, tmp_path)
    assert read_log(whole) == read_log(tmp_path)


def test_a_kill_during_preparation(tmp_path):
    command = "prepare", write_dataset(tmp_path / "raw", "a"), "--cropped", "--workers", 1, "--out"
    fas_command(*command, tmp_path / "whole")
    kill_while_writing(".png", 7, *command, tmp_path / "parts")
    fas_command(*command, tmp_path / "parts")
    assert contents(tmp_path / "whole") == contents(tmp_path / "parts")


@pytest.mark.long
def test_a_protocol_killed_at_random_moments(crops, tmp_path):
    command = "protocol", "leave-one-domain-out", crops, *QUICK, "--steps", 200, "--out"
    table, moments, kills = fas_command(*command, tmp_path / "whole").out, random.Random(0), 0
    for _ in range(6):
        process = fas_process(*command, tmp_path / "parts")
        process.stderr.readline()  # its first note: the imports are done
        time.sleep(moments.uniform(0.2, 1.2))
        process.kill()
        kills += process.wait() == -9
    assert kills > 2
    assert fas_command(*command, tmp_path / "parts").out == table
    for fold in "abc":
        assert_same_run(tmp_path / f"whole/{fold}/seed-0", tmp_path / f"parts/{fold}/seed-0")


def test_a_full_disk_leaves_the_last_good_checkpoint(trained, crops, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run")
    command = "train", crops, "--out", run, "--config", run / "config.yaml", "--steps", 40
    write = Path.write_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", lambda _, content: write(Path("/dev/full"), content))
        assert "No space left on device" in refused(*command)
    assert_same_run(run, trained)
    assert "Resuming at step 30" in fas_command(*command).err


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(crops, tmp_path):
    assert "not finite at step" in refused("train", crops, "--out", tmp_path, *QUICK, "--lr", 1e30, "--steps", 100)
    assert all(tensor.isfinite().all() for tensor in stored(tmp_path, "state.safetensors")[0].values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lr", 0.5], "lr is 0.003, not 0.5"),
        (["--adapter.width", 4], "adapter.width is 8, not 4"),
        (["--target", "a"], "data set is"),
        (["--depth", 1], "depth is 2"),
    ],
)
def test_another_recipe_is_refused_and_nothing_is_overwritten(trained, crops, tmp_path, options, message):
    run = shutil.copytree(trained, tmp_path / "run")
    assert message in refused("train", crops, "--out", run, "--config", run / "config.yaml", *options)
    assert snapshot(run) == snapshot(trained)


def test_a_folder_with_someone_elses_files_is_refused(crops, tmp_path):
    (tmp_path / "config.yaml").write_text("steps: 2  # my notes")
    assert "has a config.yaml" in refused("train", crops, "--out", tmp_path, *QUICK)


def test_each_bad_checkpoint_has_its_own_message(trained, crops, tmp_path):
    (weights, facts), path = stored(trained), tmp_path / "model.safetensors"
    assert "is not a run" in refused("evaluate", tmp_path, crops)
    path.write_bytes((trained / path.name).read_bytes()[:-100])
    assert "truncated or damaged" in refused("evaluate", tmp_path, crops)
    torch.save({"runs": os.getcwd}, path)  # a pickle, which is never unpickled
    assert "truncated or damaged" in refused("evaluate", tmp_path, crops)
    safetensors.torch.save_file(weights, path)
    assert "not written by fas" in refused("evaluate", tmp_path, crops)
    write_tensors(path, weights, facts | {"format": 3})
    assert "has format 3" in refused("evaluate", tmp_path, crops)
    write_tensors(path, weights, facts | {"settings": facts["settings"] | {"seed": 1}})
    assert "trained on other weights" in refused("evaluate", tmp_path, crops)


def test_without_a_network_it_says_which_weights_and_takes_a_file(crops, tmp_path):
    import timm

    command = (
        "train",
        crops,
        "--out",
        tmp_path / "run",
        "--backbone",
        "vit_tiny_patch16_224",
        "--image-size",
        32,
        "--steps",
        1,
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    notes = finish(fas_process(*command, env=offline), 1)
    assert "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k" in notes and "--weights FILE" in notes
    safetensors.torch.save_file(
        timm.create_model("vit_tiny_patch16_224", pretrained=True).state_dict(), tmp_path / "blob"
    )
    (tmp_path / "w.safetensors").symlink_to("blob")  # as in the hub's cache
    finish(fas_process(*command, "--weights", tmp_path / "w.safetensors", env=offline))
    (tmp_path / "w.safetensors").unlink()  # the download is recognised as the same weights
    assert fas_command("evaluate", tmp_path / "run", crops, "--json").json["attacks"] == 30


@pytest.mark.parametrize("method", ["s-adapter", "s-cptl"])
def test_a_run_of_format_1_scores_as_it_did(method, tmp_path):
    command = "evaluate", FORMAT_1 / method, FORMAT_1 / "data", "--precision", "fp32", "--device", "cpu"
    fas_command(*command, "--scores", tmp_path / "scores.csv")
    np.testing.assert_allclose(
        read_scores(tmp_path / "scores.csv").values, read_scores(FORMAT_1 / method / "expected.csv").values, atol=1e-4
    )
    run = shutil.copytree(FORMAT_1 / method, tmp_path / "run")
    assert (
        "Resuming at step 10"
        in fas_command("train", FORMAT_1 / "data", "--out", run, "--config", run / "config.yaml", "--steps", 11).err
    )


def test_input_past_the_limits_is_refused_within_little_memory(tmp_path):
    def capped(*command):
        return fas_process(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)))

    with (tmp_path / "huge.csv").open("w") as file:
        file.truncate(3 << 30)
    assert "larger than the limit" in finish(capped("metrics", tmp_path / "huge.csv"), 1)
    (tmp_path / "long.csv").write_text("label,score\n" + "live,0\n" * 10_100_000)
    assert "more rows than the limit" in finish(capped("metrics", tmp_path / "long.csv"), 1)
    (tmp_path / "m.csv").write_text(f"path,label\n{write_bomb(tmp_path / 'huge.png')},live\n")
    assert "exceeds limit" in finish(capped("prepare", tmp_path / "m.csv", "--out", tmp_path / "out", "--cropped"), 1)


@pytest.mark.long
def test_memory_stays_flat_over_2000_steps(crops, tmp_path):
    process, resident = fas_process("train", crops, "--out", tmp_path, *QUICK, "--steps", 2600), []
    for step in (450, 2450):
        wait_for(process, lambda step=step: time.sleep(0.05) or len(read_log(tmp_path)) >= step)
        resident.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * resource.getpagesize())
    finish(process)
    assert resident[1] - resident[0] < 5 << 20, json.dumps(resident)

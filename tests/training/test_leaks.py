"""Ways in which test data could reach training, or a threshold."""

import shutil

from fas.data.samples import Sample
from fas.data.splits import split_source
from tests.support import QUICK, fas_command, refused, write_dataset


def test_a_dev_subject_is_not_trained_on_through_another_camera():
    samples = [
        Sample(f"/{domain}{subject}{label}", label, domain, subject=subject, split="dev" * (domain + subject == "a1"))
        for domain in "ab"
        for subject in "123"
        for label in (0, 1)
    ]
    training, validation = split_source(samples, 0.2, seed=0)
    assert ({s.subject for s in training}, {s.subject for s in validation}) == ({"2", "3"}, {"1"})


def test_a_shared_file_is_refused_and_a_shared_subject_reported(tmp_path):
    manifest = write_dataset(tmp_path, "ab")
    options = "--cropped", "--out", tmp_path / "run", *QUICK, "--steps", 1, "--target"
    (tmp_path / "copy.csv").write_text(manifest.read_text().replace(",a,", ",c,").replace(",b,", ",c,"))
    assert "files of the target data" in refused("train", manifest, tmp_path / "copy.csv", *options, "c")
    manifest.write_text(manifest.read_text().replace(",b3,", ",a3,"))
    assert "subjects of the target data are learned from too" in fas_command("train", manifest, *options, "b").err


def test_calibration_keeps_off_the_test_split(trained, tmp_path):
    manifest = write_dataset(tmp_path, "xy")
    header, *rows = manifest.read_text().splitlines()
    command = "calibrate", trained, manifest, "--cropped", "--apcer", 0.5
    for other, status, said in (("dev", 0, "Using the manifest's dev split"), ("train", 1, "Say which rows")):
        manifest.write_text("\n".join([f"{header},split", *(f"{r},{'test' if r[0] == 'x' else other}" for r in rows)]))
        assert said in fas_command(*command, status=status).err


def test_fewer_steps_than_are_done_are_refused(trained, crops, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    assert "is at step 30" in refused("train", crops, "--out", run, "--config", run / "config.yaml", "--steps", 10)


def test_never_saw_is_said_only_after_the_check(tmp_path):
    manifest = write_dataset(tmp_path, "ab", 2)
    options = "--cropped", *QUICK, "--steps", 1, "--target", "b", "--out"
    assert "never saw" in fas_command("train", manifest, *options, tmp_path / "apart").out
    manifest.write_text(manifest.read_text().replace(",b1,", ",a1,"))
    assert "never saw" not in fas_command("train", manifest, *options, tmp_path / "one person").out
    shutil.copy(tmp_path / "a-0-live-0.png", tmp_path / "b-0-live-0.png")
    assert "or as copies" in refused("train", manifest, *options, tmp_path / "copied")

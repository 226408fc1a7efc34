"""`evaluate` and `calibrate`: they score as `predict` does, and know what the run has seen."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance

import fas
from fas.errors import FasError
from fas.evaluation import read_scores
from fas.runs.checkpoint import Checkpoint
from fas.settings.crop import CropSettings, DecisionSettings
from tests.support import fas_command, pattern, portrait, refused, write_clip, write_dataset

WALL = Image.new("RGB", (256, 256), "beige")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files") / "live"
    pale = ImageEnhance.Color(portrait()).enhance(0.1)
    write_clip(folder / "mixed.mp4", [portrait(), pale, WALL, portrait().rotate(4)])
    write_clip(folder / "glimpse.mp4", [WALL, portrait(), WALL])
    for name, (large, small) in {"two.png": (portrait(), pale), "swapped.png": (pale, portrait())}.items():
        frame = Image.new("RGB", (640, 400), "grey")
        frame.paste(large.resize((384, 384)))
        frame.paste(small, (384, 60))
        frame.save(folder / name)
    portrait().crop((55, 45, 195, 185)).save(folder / "close.png")
    WALL.save(folder / "wall.png")
    return folder


@pytest.mark.parametrize(
    ("view", "decision"),
    [
        ("context", DecisionSettings(close_up=1.6, close_up_penalty=2)),
        ("face", DecisionSettings(faces="largest", clip="mean", least_room=1.6)),
    ],
)
def test_each_file_gets_the_score_that_predict_gives(trained, files, tmp_path, view, decision):
    start = Checkpoint.read(trained)
    settings = dataclasses.replace(start.settings, view=view, decision=decision)
    dataclasses.replace(start, settings=settings, crop=CropSettings(size=32)).write(tmp_path / "model.safetensors")
    found = fas.evaluate(tmp_path, files.parent, precision="fp32", resamples=0).scores
    names = [source or path for source, path in zip(found.column("source"), found.column("path"), strict=True)]
    assert sorted(names) == sorted(map(str, files.iterdir()))
    detector = fas.load(tmp_path, precision="fp32")
    expected = np.array([detector.predict(name).score for name in names], float)
    np.testing.assert_allclose(found.values, expected, atol=1e-5)
    assert np.isnan(expected).sum() == (3 if decision.least_room else 2)


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_moved_training_files_are_known_by_the_folder_and_by_the_model_file(trained, tmp_path, name):
    run = shutil.copy(trained / name, tmp_path) if name else trained
    manifest = write_dataset(tmp_path / "moved")
    options = run, manifest, "--cropped", "--domain"
    assert "was trained on" in fas_command("evaluate", *options, "a", "--resamples", 0).err
    assert "flatters" not in (notes := fas_command("evaluate", *options, "c", "--resamples", 0).err)
    assert "trained on" not in notes
    assert "Leaving out" in fas_command("calibrate", run, manifest, "--cropped").err


def test_copies_of_one_attack_are_one_recording(trained, tmp_path):
    for number in range(8):
        for label, seed in (("live", number), ("spoof", 0)):
            (tmp_path / label).mkdir(exist_ok=True)
            pattern(label == "spoof", seed).save(tmp_path / label / f"{number}.png")
    with pytest.raises(FasError, match="1 of attack"):
        fas.calibrate(trained, tmp_path, 0.4, cropped=True)


def test_a_saved_threshold_remembers_the_frames_that_chose_it(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    manifest = write_dataset(tmp_path / "new", "x")
    for _ in range(2):
        found = fas.calibrate(str(run), str(manifest), save=True, cropped=True)
        assert fas.load(run).threshold == found.threshold
    assert "threshold was chosen on 30 of" in fas_command("evaluate", run, manifest, "--cropped").err


def test_a_bpcer_needs_only_live_clips(trained, tmp_path):
    manifest = write_dataset(tmp_path, "x")
    manifest.write_text("".join(row for row in manifest.read_text().splitlines(True) if ",attack," not in row))
    found = fas_command("calibrate", trained, manifest, "--cropped", "--bpcer", 0.5, "--json").json
    assert found["apcer"] is None
    assert found["bpcer"] <= 0.5


def test_a_score_file_replaces_only_an_earlier_one(trained, crops, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (tmp_path / "mine.csv").write_text("mine")
    for path in (tmp_path / "mine.csv", run / "config.yaml", run / "scores-target.csv", crops):
        before = path.read_bytes()
        refused("evaluate", run, crops, "--scores", path)
        assert path.read_bytes() == before
    for domain in "bc":
        fas.evaluate(run, crops, domain=domain, scores=tmp_path / "scores.csv", resamples=0)
        assert set(read_scores(tmp_path / "scores.csv").column("domain")) == {domain}


def test_crops_of_another_detector_are_cut_again_while_their_sources_last(trained, files, tmp_path):
    run = tmp_path / "model.safetensors"
    dataclasses.replace(Checkpoint.read(trained), crop=CropSettings("mtcnn", size=32)).write(run)
    raw = shutil.copytree(files, tmp_path / "raw/live").parent
    data = fas.prepare(raw, out=tmp_path / "data", crop={"size": 32})
    from_raw, from_prepared = (fas.evaluate(run, each, resamples=0).scores.values for each in (raw, data))
    np.testing.assert_allclose(np.sort(from_prepared), np.sort(from_raw), atol=1e-5)
    WALL.save(raw / "live/two.png")
    assert "will differ a little" in fas_command("evaluate", run, data, "--resamples", 0).err


def test_a_format_1_run_repeats_over_its_old_score_file_and_admits_what_it_cannot_know(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures/format-1"
    scores = tmp_path / "scores.csv"
    scores.write_text(old := "path,label,domain,video,subject,attack_type,split,source,score\n")
    notes = fas_command("evaluate", fixtures / "s-adapter", fixtures / "data", "--scores", scores).err
    assert "does not record the content" in notes
    assert len(read_scores(scores).values) == 12
    assert (tmp_path / "scores.csv.old").read_text() == old

"""Which settings a command ends up with."""

import dataclasses
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import fas
from fas.data.samples import Sample
from fas.settings.crop import CropSettings
from fas.settings.recipes import read_config, resolve
from fas.settings.training import TrainSettings
from fas.training.plan import planned
from fas.training.views import close_up
from tests.support import FORMAT_1, TINY, TINY_FLAGS, fas_command, refused, stored, write_dataset


def config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_the_paper_recipe_is_that_of_format_1():
    paper = resolve({"recipe": "paper"})
    assert paper == TrainSettings()
    assert (paper.method, paper.backbone_name, paper.view) == ("s-adapter", "vit_base_patch16_224", "face")
    assert (paper.steps, paper.lr, paper.selection, paper.validation_share) == (4000, 1e-4, "validation", 0.2)


@pytest.mark.parametrize(
    ("given", "method", "backbone"),
    [
        ({}, "s-adapter", "vit_base_patch16_clip"),
        ({"recipe": "fast"}, "s-adapter", "vit_base_patch32_clip"),
        ({"backbone": "vit_tiny_patch16_224"}, "s-adapter", "vit_tiny_patch16_224"),
        ({"adapter": {"kind": "convpass"}}, "s-adapter", "vit_base_patch16_clip"),
        ({"style_weight": 0}, "s-adapter", "vit_base_patch16_clip"),
        ({"method": "s-adapter"}, "s-adapter", "vit_base_patch16_clip"),
        ({"method": "s-cptl", "recipe": "paper"}, "s-cptl", "vit_base_patch16_clip"),
    ],
)
def test_a_recipe_has_its_backbone_until_one_is_named(given, method, backbone):
    settings = resolve(given)
    assert settings.method == method and settings.backbone_name.startswith(backbone)


def test_flags_override_the_file_and_the_file_the_recipe(crops, tmp_path):
    (tmp_path / "c.yaml").write_text("recipe: fast\nlr: 1e-2\nsteps: 9\ndecision: {faces: largest}")
    flags = "--steps=1", "--no-flip", "--decision.clip", "mean", "--average", 0.0, "--min_crop", 0.85
    fas_command("train", crops, "--out", tmp_path / "run", *TINY_FLAGS, "--config", tmp_path / "c.yaml", *flags)
    found = config(tmp_path / "run")
    assert (found["recipe"], found["lr"], found["steps"], found["flip"]) == ("fast", 0.01, 1, False)
    assert (found["average"], found["selection"]) == (0, "last")
    assert (found["decision"]["faces"], found["decision"]["clip"]) == ("largest", "mean")
    with pytest.raises(fas.FasError, match="Did you mean 'fast'"):
        resolve({"recipe": "fsat"})


def test_the_default_recipe_trains_on_everything_and_fits_no_threshold(crops, tmp_path):
    notes = fas_command("train", crops, "--out", tmp_path, *TINY_FLAGS, "--steps", 3).err
    assert "30 bona fide and 60 attack frames" in notes and "show the face alone" in notes
    facts = stored(tmp_path)[1]
    assert (facts["step"], facts["threshold"], facts["settings"]["view"]) == (3, 0.5, "face")


def test_a_dev_split_is_watched_but_chooses_only_if_asked(tmp_path):
    header, *rows = (manifest := write_dataset(tmp_path, "a")).read_text().splitlines()
    manifest.write_text("\n".join([f"{header},split", *(f"{r},{'dev' if ',a4,' in r else 'train'}" for r in rows)]))
    for selection, source in (("last", "default"), ("validation", "validation EER")):
        run = fas.train(manifest, tmp_path / selection, **TINY, steps=2, cropped=True, selection=selection)
        assert run.checkpoint.threshold_source == source and (run / "scores-validation.csv").exists()


@pytest.mark.parametrize(
    ("frames", "people", "domains", "steps", "batch_size"),
    [
        (1700, 49, 5, 0, 10),
        (1700, 50, 5, 60, 10),
        (60_000, 500, 3, 417, 36),
        (600_000, 5000, 1, 4000, 32),
        (4000, 100, 20, 60, 40),
    ],
)
def test_the_length_follows_the_data(frames, people, domains, steps, batch_size):
    samples = [Sample(f"/{i}", i % 2, str(i // 2 % domains), subject=f"s{i // 2 % people}") for i in range(frames)]
    assert planned(resolve({"adapter": {"kind": "convpass"}}), samples, CropSettings()).steps == max(60, steps)
    found = planned(resolve({}), samples, CropSettings())
    assert (found.steps, found.batch_size) == (steps, batch_size)
    assert planned(paper := resolve({"recipe": "paper"}), samples, CropSettings()) == paper


def test_a_config_of_format_1_means_what_it_meant():
    settings = resolve(read_config(FORMAT_1 / "s-adapter/config.yaml"))
    assert (settings.recipe, settings.view, settings.average, settings.decision.clip) == ("paper", "face", 0, "mean")


def test_the_command_that_began_a_format_1_run_resumes_it(tmp_path):
    run = shutil.copytree(FORMAT_1 / "s-adapter", tmp_path / "run")
    command = "train", FORMAT_1 / "data", "--out", run, *TINY_FLAGS, "--batch-size", 12, "--lr", 1e-3
    for done, steps in ((10, 12), (12, 13)):
        assert f"Resuming at step {done}" in fas_command(*command, "--precision", "fp32", "--steps", steps).err
    assert (config(run)["recipe"], config(run)["decision"]["clip"]) == ("paper", "mean")
    assert "recipe is paper, not fast" in refused(*command, "--steps", 14, "--recipe", "fast")


def test_a_close_up_is_a_square_around_the_face_cut_to_the_crop():
    # A face of 80 x 100 pixels, whose context of 240 x 240 lost its top 60 rows to the frame's edge.
    face = SimpleNamespace(box_in_context=(80 / 240, 10 / 180, 160 / 240, 110 / 180), room=(240 * 180) ** 0.5 / 100)
    centre, reach = close_up(SimpleNamespace(faces=[face]), 1.4)
    corners = (np.array([centre - reach, centre + reach]) + 1) / 2 * (240, 180)
    np.testing.assert_allclose(corners, [[50, 0], [190, 130]], atol=1e-9)


def test_every_setting_survives_the_config_file(trained):
    settings = resolve(read_config(trained / "config.yaml"))
    assert dataclasses.asdict(settings) == stored(trained)[1]["settings"]


def test_a_tuning_flag_trains_adapters_even_over_an_untuned_runs_config(crops, tmp_path):
    untuned = fas.train(crops, tmp_path / "untuned", **TINY, device="cpu")
    tuned = fas.train(crops, tmp_path / "tuned", config=untuned / "config.yaml", weight_decay=0.1)
    assert (untuned.checkpoint.step, tuned.checkpoint.step) == (0, 60)
    fas_command("report", untuned)
    page = (untuned / "report.html").read_text()
    assert "a readout on test_vit" in page and "last step" not in page and "histogram bins" not in page


def test_a_zero_shot_model_with_a_readout_takes_no_step(crops, tmp_path):
    run = fas.train(crops, tmp_path, **TINY, method="s-cptl", prompts={"variant": "zero-shot"}, readout=True)
    assert run.checkpoint.step == 0 and run.checkpoint.weights["readout.weight"].any()

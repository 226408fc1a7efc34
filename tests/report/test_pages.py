"""fas report and fas compare."""

import csv
import shutil

import pytest
import torch

import fas
from fas.evaluation import Scores
from fas.methods import SAdapterModel
from fas.protocols.pairing import difference, outcomes
from fas.report.comparing import compare
from tests.support import FORMAT_1, QUICK, TINY, fas_command, refused, write_dataset

SETTINGS = {**TINY, "recipe": "paper", "batch_size": 12, "lr": 3e-3, "precision": "fp32", "device": "cpu", "steps": 2}


def table(folder):
    with (folder / "comparison.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def new_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    return fas.prepare(write_dataset(folder / "raw", "z", 2), folder / "data", {"size": 32}, cropped=True)


def test_a_report_on_new_data_says_whether_the_run_saw_it(trained, crops, new_data, tmp_path):
    fas_command("report", trained, new_data, "--out", page := tmp_path / "report.html")
    text = page.read_text()
    assert "never saw the given data" in text and "and chose the checkpoint" in text
    assert f"<td>given data, by video</td><td>{100 * fas.evaluate(trained, new_data, resamples=0).auc:.2f}%" in text
    fas_command("report", trained, crops, "--domain", "a", "--out", page)
    assert "never saw" not in page.read_text() and "Given data: The run was trained on" in page.read_text()


def test_a_report_on_an_adapted_run_of_another_method_claims_no_validation(crops, new_data, tmp_path, monkeypatch):
    class Pulled(SAdapterModel):
        def losses(self, batch):
            return {"_pull $\\x$": -torch.sigmoid(self(batch.images)).mean()}

    monkeypatch.setattr("fas.settings.methods.registered", {})
    fas.register_method("pulled", Pulled)
    start = fas.train(crops, tmp_path / "start", method="pulled", **SETTINGS)
    run = fas.adapt(start, new_data, tmp_path / "run", steps=2)
    fas_command("report", run)
    text = (run / "report.html").read_text().partition("<h2>Settings")[0]
    assert "adapted from another run" in text and "the last step, 2" in text and "no scores of test data" in text
    assert "alidation" not in text and "TSR" not in text


def test_a_report_replaces_only_a_report(tmp_path):
    run = shutil.copytree(FORMAT_1 / "s-adapter", tmp_path / "run")
    (run / "report.html").write_text("my notes")
    assert "no record of writing it" in refused("report", run)
    (run / "report.html").write_text("<title>fas run: run</title>")
    fas_command("report", run)
    assert "Settings" in (run / "report.html").read_text() and (run / "report.html.old").exists()


def test_seeds_are_one_entry_and_others_are_paired_with_the_first(trained, crops, tmp_path):
    seeds = [fas.train(crops, tmp_path / f"<b>{seed}", seed=seed, target="c", **SETTINGS) for seed in (0, 1)]
    for _ in range(2):
        fas_command("compare", trained, *seeds, "--out", out := tmp_path / "out")
    first, second = table(out)
    hters = [100 * run.on_target(resamples=0).hter for run in seeds]
    assert (first["seeds"], second["seeds"], second["paired"], second["same_population"]) == ("1", "2", "15", "True")
    assert float(second["hter"]) == pytest.approx(sum(hters) / 2)
    assert float(second["hter_deviation"]) == pytest.approx(abs(hters[0] - hters[1]) / 2**0.5)
    assert float(second["hter_difference"]) == pytest.approx(float(second["hter"]) - float(first["hter"]))
    page = (out / "comparison.html").read_text()
    assert "<b>" not in page and "steps is 2, not 30" in page and "populations differ" not in page
    assert r"\<b\>0" in (out / "comparison.md").read_text()
    assert r"\textless{}b\textgreater{}0" in (out / "comparison.tex").read_text()
    (out / "comparison.md").write_text("edited")
    assert "was changed after fas wrote it" in refused("compare", trained, "--out", out)


def test_it_says_when_the_populations_differ(trained, crops, new_data, tmp_path):
    fewer = shutil.copytree(trained, tmp_path / "fewer")
    lines = (fewer / "scores-target.csv").read_text().splitlines()
    (fewer / "scores-target.csv").write_text("\n".join(line for line in lines if ",c4," not in line))
    found = compare([trained, fewer], tmp_path / "out")
    assert "scored 12 videos and run 15, of which 12 are shared" in found.warnings[0]
    assert found.lines[1].difference.hter == 0
    (fewer / "scores-target.csv").unlink()
    assert "its validation figures" in compare([fewer], tmp_path / "out").warnings[0]
    (fewer / "scores-validation.csv").unlink()
    assert "--data" in refused("compare", trained, fewer, "--out", tmp_path / "out")
    found = compare([trained, fewer], tmp_path / "out", data=new_data)
    assert not found.warnings and found.lines[1].difference.pairs == 6


def test_protocols_are_compared_fold_by_fold(crops, tmp_path):
    for name, more in (("plain", ["--method", "s-adapter", "--adapter.kind", "convpass"]), ("full", ["--seeds", 2])):
        fas_command("protocol", "leave-one-domain-out", crops, "--out", tmp_path / name, *QUICK, "--steps", 1, *more)
    compare([tmp_path / "plain", tmp_path / "full"], tmp_path / "out", resamples=10)
    rows = table(tmp_path / "out")
    assert [(row["fold"], row["entry"]) for row in rows] == [
        (fold, entry) for fold in ("a", "b", "c", "Mean") for entry in ("plain", "full")
    ]
    with (tmp_path / "full/results.csv").open() as file:
        own = [float(row["Deployable AUC"]) for row in csv.DictReader(file)]
    assert float(rows[-1]["auc"]) == pytest.approx(sum(own) / 6)


def test_pairing_goes_by_name_and_sees_a_small_steady_gain():
    labels = [0] * 500 + [1] * 500
    wrong = [row % 5 < 2 for row in range(1000)]
    mended = [is_wrong and row % 20 > 0 for row, is_wrong in enumerate(wrong)]

    def judged(errors, order):
        values = [float(label != error) for label, error in zip(labels, errors, strict=True)]
        columns = {"video": [str(row) for row in range(1000)][::order]}
        return outcomes([Scores(labels[::order], values[::order], columns)], [0.5], "video")

    found = difference(judged(mended, -1), judged(wrong, 1), 200)
    assert (found.pairs, found.better, found.worse, found.hter) == (1000, 50, 0, pytest.approx(-0.05))
    assert -0.07 < found.interval[0] < -0.05 < found.interval[1] < -0.03
    low, high = difference(judged(wrong, 1), judged(wrong, 1), 20).interval
    assert low < 0 < high

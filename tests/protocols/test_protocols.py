import csv
from collections import Counter
from functools import partial

import pytest

from fas import FasError
from fas.data.dataset import Dataset
from fas.data.samples import Sample
from fas.protocols.folds import MICO, make_folds
from fas.protocols.results import FoldResult, Results
from fas.settings.crop import CropSettings
from tests.data import trees
from tests.support import QUICK, assert_same_run, fas_command, portrait, refused


def population(*domains, kinds=("", "", "print", "replay"), splits=("train",) * 4 + ("dev", "test", "test")):
    samples = [
        Sample(
            f"/{domain}/{subject}/{n}",
            int(bool(kind)),
            domain,
            f"{subject}-{n}",
            f"{domain}/{subject}",
            kind,
            split=split,
        )
        for domain in domains
        for subject, split in enumerate(splits)
        for n, kind in enumerate(kinds)
    ]
    return Dataset(samples, CropSettings())


def domains(data):
    return {sample.domain for sample in data.samples}


def test_mico_uses_train_and_test_splits_on_both_sides():
    folds = make_folds("mico", population(*MICO.values()))
    assert [(f.name, *domains(f.target)) for f in folds] == [
        ("OCI-to-M", "msu-mfsd"),
        ("OMI-to-C", "casia-fasd"),
        ("OCM-to-I", "replay-attack"),
        ("ICM-to-O", "oulu-npu"),
    ]
    assert all(domains(fold.source) == set(MICO.values()) - domains(fold.target) for fold in folds)
    assert Counter(s.split for s in folds[0].source.samples) == {"train": 72, "dev": 12}
    assert Counter(s.split for s in folds[0].target.samples) == {"train": 16, "test": 8}
    assert len({fold.fingerprint() for fold in folds}) == 4
    assert [domains(fold.source) for fold in make_folds("limited-source", population(*MICO.values()))] == [
        {"msu-mfsd", "replay-attack"}
    ] * 2


def test_extra_data_must_be_named():
    data = population(*MICO.values(), "celeba-spoof")
    with pytest.raises(FasError, match="name it with --extra"):
        make_folds("mico", data)
    assert all("celeba-spoof" in domains(fold.source) for fold in make_folds("mico", data, ["celeba-spoof"]))
    with pytest.raises(FasError, match="needs casia-fasd"):
        make_folds("mico", population("oulu-npu"))


def test_shots_show_no_one_who_is_tested():
    for fold in make_folds("few-shot", population(*MICO.values())):
        assert Counter(shot.label for shot in fold.shots) == {0: 5, 1: 5}
        assert {shot.domain for shot in fold.shots} == domains(fold.target)
        assert not {shot.subject for shot in fold.shots} & {sample.subject for sample in fold.target.samples}


def test_an_attack_is_left_out_by_its_whole_name():
    folds = make_folds("siw-m", population("siw-m", kinds=("", "Paper", "PaperMask")))
    assert [{s.attack_type for s in fold.source.samples} for fold in folds] == [{"", "PaperMask"}, {"", "Paper"}]
    assert Counter(s.attack_type for s in folds[0].target.samples) == {"": 2, "Paper": 7}
    fold = make_folds("leave-one-attack-out", population("mine", splits=[""] * 10))[0]
    live = {s.subject for s in fold.target.samples if not s.label}
    assert len(live) == 2 and not live & {s.subject for s in fold.source.samples}


def test_wcs_tests_no_masks():
    to_wmca, to_cefa, _ = make_folds("wcs", population("wmca", "cefa", "casia-surf", kinds=("", "print", "mask")))
    assert {s.attack_type for s in to_wmca.target.samples + to_cefa.target.samples} == {"", "print"}
    assert {s.split for s in to_cefa.target.samples} == {"dev"}


def run_mico(folder, make, *preparing):
    for name, tree in trees.MICO.items():
        tree(folder / name, make)
        fas_command(
            "prepare",
            folder / name,
            "--layout",
            name,
            "--out",
            folder / "data" / name,
            "--crop.size",
            32,
            "--crop.frames",
            2,
            *preparing,
        )
    return [
        "protocol",
        "mico",
        *(folder / "data").iterdir(),
        "--out",
        folder / "out",
        *QUICK,
        "--steps",
        6,
        "--validate-every",
        3,
    ]


def test_mico_from_downloads_to_tables(tmp_path, crops, monkeypatch):
    command = run_mico(tmp_path, trees.clip, "--cropped")
    table = fas_command(*command, "--seeds", 2).out
    assert all(
        text in table
        for text in (
            "Deployable HTER",
            "As in the literature",
            "S-Adapter, Table I",
            "| 3.43 | 99.50 |",
            "| 6.03 |",
            " ± ",
        )
    )
    assert "6 bona fide and 12 attack" in table
    rows = list(csv.DictReader((tmp_path / "out/results.csv").open()))
    assert len(rows) == 8
    assert all(float(row["As in the literature: EER"]) <= float(row["Deployable EER"]) for row in rows)
    header, *lines = (edited := tmp_path / "out/OCI-to-M/seed-0/scores-target.csv").read_text().splitlines()
    edited.write_text("\n".join([header, *reversed(lines)]))
    assert fas_command(*command, "--seeds", 2).out == table
    assert edited.read_text().splitlines() == [header, *reversed(lines)]  # neither believed nor replaced
    edited.unlink()
    assert fas_command(*command, "--seeds", 2).out == table
    monkeypatch.setattr("fas.runs.scoring.margins", lambda *_: pytest.fail("a finished run was scored again"))
    again = fas_command(*command, "--seeds", 2)
    assert (again.out, again.err.count("already at step 6")) == (table, 8)
    assert "holds another run" in refused(*command, "--adapter.kind", "convpass")
    assert "protocol is mico" in refused("protocol", "limited-source", *command[2:])


@pytest.mark.long
def test_mico_through_the_face_detector(tmp_path):
    assert "ICM-to-O" in fas_command(*run_mico(tmp_path, partial(trees.clip, picture=portrait()))).out


@pytest.mark.parametrize("method", [[], ["--method", "s-cptl", "--prompts.depth", 2]])
def test_the_targets_labels_change_neither_weights_nor_threshold(tmp_path, crops, method):
    swapped = [
        line.replace(",attack,", ",live,").replace(",bonafide,", ",attack,") if ",c," in line else line
        for line in crops.read_text().splitlines()
    ]
    (tmp_path / "swapped.csv").write_text("\n".join(swapped))
    tables = [
        fas_command(
            "protocol",
            "leave-one-domain-out",
            manifest,
            "--root",
            crops.parent,
            "--out",
            tmp_path / name,
            *QUICK,
            *method,
            "--steps",
            6,
            "--validate-every",
            2,
        ).out
        for name, manifest in (("true", crops), ("swapped", tmp_path / "swapped.csv"))
    ]
    assert tables[0] != tables[1]
    assert_same_run(tmp_path / "true/c/seed-0", tmp_path / "swapped/c/seed-0")


def test_tables_keep_names_as_text_and_undefined_as_undefined(tmp_path):
    folds = [FoldResult("=a|<b>_\\&", "", "", [{"HTER": 0.1}]), FoldResult("b", "", "", [{"HTER": None}])]
    Results("mico+celeba-spoof", "model", "video", folds, "", {}).write(tmp_path)
    markdown, latex, table = ((tmp_path / f"results.{suffix}").read_text() for suffix in ("md", "tex", "csv"))
    assert r"| =a\|\<b\>\_\\\& | 10.00 |" in markdown and "| Mean | undefined |" in markdown
    assert r"\_\textbackslash{}\& & 10.00" in latex
    assert ",'=a|" in table
    assert all("mico+celeba-spoof" in text for text in (markdown, latex, table))

"""Class folders, and YOLO exports."""

import pytest

from fas import FasError
from fas.data.layouts import read_source
from fas.settings import SourceSettings
from tests.data import trees


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level("INFO", "fas")

    def read(names, fields, layout=None, **settings):
        """The named fields of each file, in the order given."""
        for name in names.split():
            (trees.clip if name.endswith(".mp4") else trees.still)(tmp_path / name, False)
        samples = {sample.path: sample for sample in read_source(tmp_path, SourceSettings(**settings), layout)}
        found = [samples.get(f"{tmp_path}/{name}") for name in names.split()]
        return [sample and ",".join(str(getattr(sample, field)) for field in fields.split()) for sample in found]

    return read


@pytest.mark.parametrize(
    ("names", "fields", "expected"),
    [
        ("X_training/real/1.png X_evaluation/spoof/1.png", "domain split label", ["X,train,0", "X,test,1"]),
        ("cam1-train/live/1.png cam2Val/live/1.png", "domain split", ["cam1,train", "cam2,dev"]),
        ("test_set/live/1.png door/live/1.png", "domain split", [",test", "door,"]),
        ("my_test_data/live/1.png my_test_data/fake/1.png", "domain split", ["my_test_data,"] * 2),
        ("training_real/1.png testing_fake/1.png", "split label", ["train,0", "test,1"]),
        ("live/test/1.png live/test_2/1.png", "split video", ["test,", ",live/test_2"]),
        ("real_faces/images/1.png print_attack/1.png", "label attack_type video", ["0,,", "1,print,"]),
        (
            "spoof/cut_photo/1.png spoof/Mask/silicone/1.png",
            "attack_type instrument video",
            ["cut_photo,,", "mask,silicone,"],
        ),
        ("live/phone/1.png spoof/phone/1.png", "attack_type video", [",live/phone", ",spoof/phone"]),
        ("Subject01/live/1.png spoof/subject01/a.mp4", "domain subject", [",Subject01"] * 2),
        ("Door/live/1.png door/spoof/1.png", "domain", ["Door"] * 2),
        ("train/real/a_mp4-1_jpg.rf.0f.jpg train/real/b_jpg.rf.1e.jpg", "video", ["bonafide/a_mp4", ""]),
    ],
)
def test_a_level_is_told_from_its_name(read, names, fields, expected):
    assert read(names, fields) == expected


def test_it_says_how_each_level_was_read(read, caplog):
    read("door/train/live/ann/1.png door/train/spoof/ann/1.png door/train/spoof/monday/a.mp4", "label")
    assert "domain/split/label/video for 2 files, as in door/train/live/ann" in caplog.text
    assert "domain/split/label/unused for 1 files" in caplog.text
    assert "'ann' lie under both classes" in caplog.text


@pytest.mark.parametrize(
    ("names", "levels", "fields", "expected"),
    [
        ("live/ann/a.mp4 spoof/Ann/a.mp4", "label/subject", "subject", ["ann", "ann"]),
        ("door/live/1.png test_rig/live/1.png", "domain/label", "domain split", ["door,", "test_rig,"]),
        ("train/live/test/1.png", "split/label/unused", "split", ["train"]),
        ("1/a/1.png 0/b/1.png", "label/video", "label video", ["0,1/a", "1,0/b"]),
    ],
)
def test_it_asks_where_a_level_is_ambiguous(read, names, levels, fields, expected):
    with pytest.raises(FasError, match="--levels"):
        read(names, fields)
    assert read(names, fields, levels=levels, bonafide_label=1) == expected


@pytest.mark.parametrize(
    ("levels", "message"),
    [("subjct/label", "Did you mean 'subject'"), ("subject", "one level named label"), ("label", "'door' is neither")],
)
def test_wrong_levels_are_named(read, levels, message):
    with pytest.raises(FasError, match=message):
        read("door/live/1.png", "label", levels=levels)


@pytest.mark.parametrize(
    "config",
    [
        "path: ../Data\ntrain: ../train/images\nval: ../holdout/images\ntest: ../test/images\nnames: ['fake', 'real']",
        "path: C:\\faces\ntrain: train/images\nval: holdout/images\nnames:\n  0: Spoof-Face\n  1: Live",
        "train: /content/faces/train/images\nval: [val.txt]\nnames: [fake, real]",
    ],
)
def test_yolo(read, tmp_path, caplog, config):
    trees.text(tmp_path / "data.yaml", config)
    trees.text(tmp_path / "val.txt", "./holdout/images/c.jpg\n")
    boxes = {"train/labels/a.b": "1", "train/labels/b": "00", "holdout/labels/c": "0", "train/labels/d": "01"}
    for name, classes in boxes.items():
        trees.text(tmp_path / f"{name}.txt", "".join(f"{number} 0.5 0.5 0.2 0.3\r\n" for number in classes))
    names = "train/images/a.b.jpg train/images/b.jpg holdout/images/c.jpg train/images/d.jpg train/images/e.jpg"
    assert read(names, "label split") == ["0,train", "1,train", "1,dev", None, None]
    assert "have no labelled box" in caplog.text and "both a bona fide box and an attack's" in caplog.text


def test_yolo_classes_are_never_guessed(read, tmp_path):
    trees.text(tmp_path / "labels/val/a.txt", "0 0.5 0.5 0.2 0.3")
    trees.text(tmp_path / "data.yaml", "names: ['1', '0']")
    with pytest.raises(FasError, match=r"the class '1' is neither.*--bonafide-label"):
        read("images/val/a.jpg", "label")
    assert read("images/val/a.jpg", "label split", "roboflow", bonafide_label=1) == ["0,dev"]
    trees.text(tmp_path / "labels/val/a.txt", "2 0.5 0.5 0.2 0.3")
    with pytest.raises(FasError, match=r"a\.txt, line 1: data\.yaml has no class '2'"):
        read("images/val/a.jpg", "label", bonafide_label=1)

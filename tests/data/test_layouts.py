import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fas import FasError
from fas.data.layouts import LAYOUTS, read_source
from fas.data.layouts.download import Download
from fas.data.manifest import read_manifest
from fas.settings import SourceSettings
from tests.data import trees
from tests.support import fas_command, portrait, refused, write_clip


@pytest.fixture
def prepared(tmp_path):
    """Builds a layout's tree and prepares it. Returns a sample of each recording, all samples, and the notes."""

    def prepare(name, *options, source=None):
        if name in trees.TREES:
            trees.TREES[name](tmp_path / "tree")
        command = "prepare", source or tmp_path / "tree", "--layout", name, "--out", tmp_path / "out", "--crop.size", 32
        notes = fas_command(*command, "--cropped", "--workers", 1, *options).err
        samples = read_manifest(tmp_path / "out/manifest.csv")
        assert all(bool(s.attack_type) == s.label for s in samples) or name not in trees.TREES
        return list({sample.recording: sample for sample in samples}.values()), samples, notes

    return prepare


def tally(samples, field):
    return dict(Counter(getattr(sample, field) for sample in samples))


def test_every_official_layout_has_a_tree():
    assert set(trees.TREES) == {name for name, layout in LAYOUTS.items() if isinstance(layout.read, Download)}


def test_oulu(prepared, tmp_path):
    videos, samples, _ = prepared("oulu-npu")
    assert tally(videos, "split") == {"train": 10, "dev": 5, "test": 5} and len(samples) == 60
    assert tally(videos, "instrument") == {"": 4, "print1": 4, "print2": 4, "replay1": 4, "replay2": 4}
    assert {s.subject for s in videos if s.split == "test"} == {"oulu-npu/36"}
    assert (
        "oulu-npu has 4 bonafide items, and its release has 990" in fas_command("check", tmp_path / "out", status=1).out
    )


def test_casia_fasd(prepared):
    videos, _, _ = prepared("casia-fasd")
    assert len(videos) == 21 and len(tally(videos, "subject")) == 3
    kinds = {s.video.rpartition("/")[2]: s.instrument for s in videos}
    assert kinds == {
        "1": "",
        "2": "",
        "HR_1": "",
        "3": "warped-photo",
        "HR_2": "warped-photo",
        "6": "cut-photo",
        "HR_4": "video",
    }


def test_replay_attack(prepared):
    videos, _, _ = prepared("replay-attack")
    assert tally(videos, "attack_type") == {"": 3, "print": 6, "replay": 6}
    assert tally(videos, "split") == {"train": 5, "dev": 5, "test": 5}


def test_msu_mfsd(prepared, tmp_path):
    upright = portrait().resize((32, 32))
    write_clip(
        tmp_path / "tree/scene01/real/real_client005_android_SD_scene01.mp4", [upright.rotate(180)] * 3, rotation=180
    )
    videos, _, _ = prepared("msu-mfsd")
    assert tally(videos, "split") == {"train": 12, "test": 6, "": 1}
    assert tally(videos, "attack_type") == {"": 7, "print": 6, "replay": 6}
    turned = next(sample for sample in videos if sample.subject == "msu-mfsd/5")
    assert np.abs(np.asarray(Image.open(turned.path), float) - np.asarray(upright)).mean() < 8


def test_siw_m(prepared):
    videos, _, _ = prepared("siw-m")
    assert tally(videos, "attack_type") == {"": 4, "Replay": 2, "Print": 2, "PaperMask": 2, "PaperGlasses": 2}
    assert tally([s for s in videos if not s.label], "split") == {"train": 2, "test": 2}


def test_siw_mv2(prepared, tmp_path):
    videos, _, notes = prepared("siw-mv2", "--skip-bad")
    assert {s.video: (s.attack_type, s.split) for s in videos} == {
        "Live_1": ("", "train"),
        "Live_2": ("", "test"),
        "Paper_1": ("Print", "train"),
        "Paper_2": ("Print", ""),
        "Mask_Paper_1": ("Mask_PaperMask", "test"),
    }
    assert "Left out 1 bona fide and 0 attack" in notes
    assert "Live_9" in refused("prepare", tmp_path / "tree", "--layout", "siw-mv2", "--out", tmp_path / "strict")


def test_celeba_spoof(prepared):
    _, samples, notes = prepared("celeba-spoof")
    assert [(s.split, s.subject, s.attack_type) for s in samples[:2]] == [
        ("train", "celeba-spoof/3025", ""),
        ("train", "celeba-spoof/3025", "phone"),
    ]
    assert len(samples) == 4
    assert "1 images are in none of CelebA-Spoof's label files" in notes
    assert "boxes of 0 bona fide and 2 attack files were unusable" in notes


def test_casia_surf(prepared):
    _, samples, notes = prepared("casia-surf")
    assert tally(samples, "split") == {"train": 4, "dev": 2} and "not part of" not in notes
    assert {s.source[-16:]: s.label for s in samples if s.split == "dev"} == {
        "000000-color.jpg": 1,
        "000001-color.jpg": 0,
    }


def test_cefa(prepared):
    videos, samples, _ = prepared("cefa", "--crop.frames", 3)
    assert tally(videos, "attack_type") == {"": 5, "print": 3, "replay": 3, "mask": 1}
    assert {"cefa/1-120", "cefa/2-120"} < set(tally(videos, "subject"))
    assert tally(videos, "split") == {"train": 7, "dev": 4, "": 1}
    assert [s.source.rpartition("/")[2] for s in samples if s.video == "1_120_1_1_1"] == ["3.jpg", "7.jpg", "11.jpg"]


def test_wmca(prepared):
    videos, samples, _ = prepared("wmca", "--crop.frames", 3)
    assert [s.attack_type for s in videos] == ["", "", "print", "replay", "rigid-mask", "flexible-mask", "glasses"]
    assert [Image.open(s.path).getpixel((0, 0))[0] for s in samples[:3]] == [50, 130, 210]
    assert tally(videos, "split") == {"test": 1, "": 6}


@pytest.mark.parametrize("name", ["WMCA_Grandtest.txt", "WMCA_Grandtest.csv"])
def test_wmca_with_a_header_in_its_protocol(tmp_path, name):
    trees.text(tmp_path / "face-station/01.01.18/900_01_000_0_00.hdf5", "")
    trees.text(
        tmp_path / name, ",client_id,filepath,group,label\n0,900,face-station/01.01.18/900_01_000_0_00,eval,real"
    )
    assert [sample.split for sample in read_source(tmp_path, SourceSettings(), "wmca")] == ["test"]
    trees.text(tmp_path / name, "filepath,label\nface-station/01.01.18/900_01_000_0_00,real")
    with pytest.raises(FasError, match="no column of train, dev and eval"):
        read_source(tmp_path, SourceSettings(), "wmca")


def test_lcc_fasd_is_known_without_its_name(tmp_path):
    trees.lcc_fasd(tmp_path)
    samples = read_source(tmp_path, SourceSettings())
    assert tally(samples, "split") == {"train": 4, "dev": 4, "test": 4}
    assert tally(samples, "subject") == {"lcc-fasd/3": 4, "lcc-fasd/41": 4, "": 4}
    assert len({sample.recording for sample in samples}) == 8 and tally(samples, "label") == {0: 6, 1: 6}


def test_nuaa_takes_one_form_of_its_pictures(tmp_path):
    trees.nuaa(tmp_path)
    samples = read_source(tmp_path, SourceSettings())
    assert all("/raw/" in sample.path and not sample.box for sample in samples)
    assert tally(samples, "split") == {"train": 7, "test": 5}  # the list moves one frame
    assert tally(samples, "attack_type") == {"": 6, "print": 6} and tally(samples, "subject") == {"nuaa/0004": 12}
    assert len({sample.recording for sample in samples}) == 6
    assert tally(read_source(tmp_path / "Detectedface", SourceSettings()), "box") == {"whole": 12}


@pytest.mark.parametrize(
    ("name", "clip", "frames", "subject"),
    [
        ("wmca", "01.01.18_900_01_000_3_11", "_0{}.jpg", "wmca/900"),
        ("cefa", "2_931_3_2_2", "_0{}.jpg", "cefa/2-931"),
        ("surf", "Training_fake_part_CLKJ_CS0910_04_en_b.rssdk", "_color_{}1.jpg", "casia-surf/CLKJ_CS0910"),
        ("casia", "12_HR_4", "_frame{}.png", "casia-fasd/train-12"),
        ("oulu", "6_1_13_2", "_frame{}.png", "oulu-npu/13"),
        ("msu", "attack_client007_laptop_SD_printed_photo_scene01", "_frame{}.png", "msu-mfsd/7"),
    ],
)
def test_flip_lists_name_clips_and_subjects(tmp_path, name, clip, frames, subject):
    lines = [f"{name}/train/fake/{clip}{frames.format(number)}" for number in range(3)]
    trees.text(tmp_path / f"{name}_fake_train.txt", "\n".join(lines))
    samples = read_source(tmp_path, SourceSettings(), "flip-txt")
    assert [(s.video, s.subject) for s in samples] == [(f"{name}/train/fake/{clip}", subject)] * 3


def test_s_adapter_csv(prepared, tmp_path):
    for name in ("1.avi/7.png", "1.avi/8.png", "3.avi/7.png"):
        trees.still(tmp_path / name, False)
    trees.text(
        source := tmp_path / "list.csv",
        f"{tmp_path}/1.avi/7.png,0\n{tmp_path}/1.avi/8.png,0\n\n{tmp_path}/3.avi/7.png,3\n",
    )
    videos, _, _ = prepared("s-adapter-csv", source=source)
    assert [(s.label, s.attack_type) for s in videos] == [(0, ""), (1, "mask")]
    trees.text(source, "a.png,None\n")
    assert "line 1" in refused("prepare", source, "--layout", "s-adapter-csv", "--out", tmp_path / "bad")


@pytest.mark.parametrize(
    "text",
    [
        "v/1.png;0\nw/1.png;2\n",
        "v/1.png\t0.0\nw/1.png\t2.0\n",
        "v/1.png,0,\nw/1.png,2,\n",
        "My frames,\n\nv/1.png,0\nw/1.png,2\n",
        "Label,Path\n0,v/1.png\n2,w/1.png\n",
    ],
)
def test_an_s_adapter_csv_as_people_save_it(tmp_path, text):
    trees.text(source := tmp_path / "list.csv", text)
    assert [(s.path, s.label, s.attack_type) for s in read_source(source, SourceSettings(), "s-adapter-csv")] == [
        (f"{tmp_path}/v/1.png", 0, ""),
        (f"{tmp_path}/w/1.png", 1, "replay"),
    ]


def test_flip_lists_find_frame1(prepared, tmp_path):
    for name in ("train/real/1_1_frame0", "train/real/1_1_frame1", "test/fake/4_4_frame0"):
        trees.still(tmp_path / f"frames/casia/{name}.png", False)
    trees.text(tmp_path / "txt/casia_real_train.txt", "casia/train/real/1_1_frame0.png\n")
    for split in ("train", "test"):
        trees.text(tmp_path / f"txt/casia_fake_{split}.txt", "casia/test/fake/4_4_frame0.png\n")
    videos, _, notes = prepared("flip-txt", "--root", tmp_path / "frames", source=tmp_path / "txt")
    assert "Found 2 bona fide and 1 attack files, of 2 recordings" in notes
    assert {s.domain for s in videos} == {"casia-fasd"}


def test_ssdg_json_calls_bona_fide_1(prepared, tmp_path):
    rows = [
        {"photo_path": str(tmp_path / name), "photo_label": label}
        for name, label in (("a/0.png", 1), ("a/1.png", 1), ("b/0.png", 0))
    ]
    for row in rows:
        trees.still(tmp_path / row["photo_path"], False)
    trees.text(source := tmp_path / "msu/all_label.json", json.dumps(rows))
    assert [(s.label, s.domain) for s in prepared("ssdg-json", source=source)[0]] == [(0, "msu-mfsd"), (1, "msu-mfsd")]
    trees.text(source, json.dumps([rows[0] | {"photo_label": "1"}, rows[1] | {"photo_label": None}]))
    assert "entry 2" in refused("prepare", source, "--layout", "ssdg-json", "--out", tmp_path / "bad")


def test_class_folders(prepared, tmp_path):
    root = tmp_path / "Spoof data"
    for name in ("door/train/Real/visit 1/1.png", "door/train/Real/visit 1/2.png", "door/val/fake/replay/1.png"):
        trees.still(root / name, False)
    videos, _, _ = prepared("folders", source=root)
    assert [(s.domain, s.split, s.label, s.attack_type) for s in videos] == [
        ("door", "train", 0, ""),
        ("door", "dev", 1, "replay"),
    ]
    trees.still(root / "0/1.png", False)
    assert "not in a folder named for one class" in refused("prepare", root, "--out", tmp_path / "bad")


def test_a_wrong_layout_is_named(tmp_path):
    trees.siw_m(tmp_path)
    assert "has no file in the layout of oulu-npu" in refused(
        "prepare", tmp_path, "--layout", "oulu-npu", "--out", tmp_path / "out"
    )
    assert "Did you mean 'oulu-npu'" in refused("prepare", tmp_path, "--layout", "oulu", "--out", tmp_path / "out")


@given(
    st.integers(1, 6),
    st.integers(1, 3),
    st.integers(1, 55),
    st.integers(0, 9),
    st.sampled_from(["", "x/", "Dev_files/"]),
)
def test_the_oulu_grammar(phone, session, subject, kind, above):
    fields = LAYOUTS["oulu-npu"].read.describe(f"{above}Test_files/{phone}_{session}_{subject:02}_{kind}.avi")
    assert (fields is not None) == (1 <= kind <= 5)
    assert not fields or (int(fields["subject"]), fields["split"], not fields["attack_type"]) == (
        subject,
        "test",
        kind == 1,
    )


@given(st.integers(0, 4), st.integers(0, 99))
def test_only_type_0_is_bona_fide_in_wmca(kind, instrument):
    fields = LAYOUTS["wmca"].read.describe(f"01.02.18/001_01_002_{kind}_{instrument:02}.hdf5")
    assert (fields["attack_type"] == "") == (kind == 0)


@given(st.integers(1, 3), st.integers(0, 499), st.integers(1, 4))
def test_the_cefa_grammar(race, number, kind):
    fields = LAYOUTS["cefa"].read.describe(f"train/{race}_{number:03}_3_1_{kind}/profile/0001.jpg")
    assert (fields["subject"], not fields["attack_type"]) == (f"{race}-{number:03}", kind == 1)
    assert fields["split"] == ("train", "train", "dev", "test", "test")[number // 100]

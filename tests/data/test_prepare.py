import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from fas.data import cropping
from fas.data.manifest import read_manifest
from tests.support import QUICK, fas_command, pattern, portrait, refused, write_clip, write_dataset

WALL = Image.new("RGB", (256, 256), "beige")


@pytest.fixture
def recordings(tmp_path):
    folder = tmp_path / "recordings"
    write_clip(folder / "Live/turns away.mp4", [portrait(), WALL, portrait()])
    write_clip(folder / "spoof/print/wall.mp4", [WALL] * 2)
    portrait().save(folder / "spoof/print/photo.JPG")
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in [*folder.glob("crops/*/*"), *folder.glob("*.csv")]}


def test_faceless_frames_are_counted_and_listed(recordings, tmp_path):
    notes = fas_command("prepare", recordings, "--out", tmp_path / "out").err
    assert "No face in 1 bona fide and 2 attack frames" in notes
    found = read_manifest(tmp_path / "out/manifest.csv")
    assert [(s.label, s.frame, s.attack_type) for s in found] == [(0, "0", ""), (0, "2", ""), (1, "", "print")]
    assert Image.open(found[0].path).size == (224, 224)
    stored = json.loads((tmp_path / "out/crop.json").read_text())
    assert (stored["crop"]["detector"], stored["versions"]["facenet-pytorch"]) == ("mtcnn", "2.5.3")
    checked = fas_command("check", tmp_path / "out").out.splitlines()
    assert checked[2].split() == ["out", "attack", "1", "1", "2", "1", "0"]
    assert Image.open(tmp_path / "out/contact-sheet.png").width == 12 * 96


def test_any_number_of_workers_gives_the_same_files(recordings, tmp_path):
    for workers in (1, 2):
        fas_command("prepare", recordings, "--out", tmp_path / f"{workers}", "--workers", workers)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def test_repeating_redoes_only_what_is_missing_or_changed(tmp_path, monkeypatch):
    manifest, out, read = write_dataset(tmp_path / "raw", "a", 1), tmp_path / "out", []
    command = "prepare", manifest, "--out", out, "--cropped", "--workers", 1
    fas_command(*command)
    first = read_manifest(out / "manifest.csv")
    pattern(True, 99).save(first[0].source)
    Path(first[1].path).unlink()
    (out / "journal.jsonl").write_bytes((out / "journal.jsonl").read_bytes()[:-5])
    monkeypatch.setattr(cropping, "read_image", lambda path: read.append(path) or Image.open(path))
    fas_command(*command)
    assert read == [first[0].source, first[1].source, first[-1].source]
    assert read_manifest(out / "manifest.csv") == first


def test_bad_files_are_reported_at_once_and_skipped_only_if_asked(tmp_path):
    manifest = write_dataset(tmp_path / "raw", "a", 1)
    (tmp_path / "raw/a-0-live-0.png").write_text("broken")
    command = "prepare", manifest, "--out", tmp_path / "out", "--cropped"
    assert "1 unreadable" in refused(*command)
    manifest.write_text(manifest.read_text() + "gone.png,live\nlost.png,fake\na-0-print-0.png,attack\n")
    message = refused(*command)
    assert all(text in message for text in ("2 missing, 1 listed twice", "gone.png", "lost.png", "--skip-bad"))
    assert "Left out 2 bona fide and 2 attack files" in fas_command(*command, "--skip-bad").err
    assert fas_command("check", tmp_path / "out", status=1).out.count("missing: ") == 2


def test_nothing_of_the_users_is_overwritten(tmp_path, crops):
    manifest = write_dataset(tmp_path, "a", 1).rename(tmp_path / "manifest.csv")
    before = manifest.read_text()
    assert "that fas did not write" in refused("prepare", manifest, "--out", tmp_path, "--cropped")
    assert manifest.read_text() == before
    assert "margin is 0.0, not 0.2" in refused(
        "prepare", manifest, "--out", crops.parent, "--cropped", "--crop.margin", 0.2
    )
    assert "prepared already" in refused("prepare", crops, "--out", tmp_path / "again")


def test_another_source_does_not_replace_a_prepared_manifest(tmp_path):
    fas_command("prepare", write_dataset(tmp_path / "first", "a", 1), "--out", tmp_path / "out", "--cropped")
    assert "other files" in refused(
        "prepare", write_dataset(tmp_path / "second", "b", 1), "--out", tmp_path / "out", "--cropped"
    )


def test_crops_made_in_another_way_are_refused(tmp_path, crops, trained):
    fas_command(
        "prepare", write_dataset(tmp_path / "raw", "d", 1), "--out", tmp_path / "wide", "--cropped", "--crop.size", 48
    )
    assert "size is 48, not 32" in refused("train", crops, tmp_path / "wide", "--out", tmp_path / "run", *QUICK)
    assert "cropped in another way" in refused("evaluate", trained, tmp_path / "wide")
    assert "pass --cropped" in refused("evaluate", trained, tmp_path / "raw/list.csv")
    assert fas_command("evaluate", trained, tmp_path / "raw/list.csv", "--cropped", "--json").json["attacks"] == 2


def test_a_prepared_folder_can_be_moved_and_its_manifest_filtered(tmp_path, crops, trained):
    moved = shutil.copytree(crops.parent, tmp_path / "moved")
    (moved / "few.csv").write_text("".join(crops.read_text().splitlines(keepends=True)[:7]))
    assert fas_command("evaluate", trained, moved / "few.csv", "--level", "frame", "--json").json["attacks"] == 4


def test_check_finds_people_on_both_sides_of_a_split(tmp_path):
    write_dataset(tmp_path, "a", 1)
    (tmp_path / "m.csv").write_text(
        "path,label,subject,split\na-0-live-0.png,live,7,train\na-0-print-0.png,fake,7,test\n"
    )
    assert "subject 7 is in test and train" in fas_command("check", tmp_path / "m.csv", "--cropped", status=1).out


def test_a_folder_may_hold_its_own_crops_and_strangers_are_named(tmp_path):
    (tmp_path / "live").mkdir()
    pattern(False, 0).save(tmp_path / "live/a.png")
    (tmp_path / "live/b.xcf").touch()
    command = "prepare", tmp_path, "--out", tmp_path / "prepared", "--cropped"
    for _ in range(2):
        assert "left out: 1 .xcf" in fas_command(*command).err
    pattern(False, 0).save(tmp_path / "live/jos\udce9.png")
    assert "is not UTF-8" in refused(*command)

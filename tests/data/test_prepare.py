import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from fas.data import cropping
from fas.data.dataset import open_dataset
from fas.data.manifest import read_manifest
from fas.data.prepare import prepare
from fas.errors import FasError
from fas.faces.finding import look_at
from fas.media.opening import open_media
from fas.settings.crop import CropSettings
from fas.settings.source import SourceSettings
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
    assert (stored["format"], stored["crop"]["detector"]) == (2, CropSettings().detector)
    assert stored["versions"]["facenet-pytorch"] == "2.5.3"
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
    (out / "index.jsonl").write_bytes((out / "index.jsonl").read_bytes()[:-5])
    monkeypatch.setattr(cropping, "open_media", lambda path, threads: read.append(path) or open_media(path))
    fas_command(*command)
    assert read == [first[0].source, first[1].source, first[-1].source]
    changed, *rest = read_manifest(out / "manifest.csv")
    assert rest == first[1:]
    assert changed == replace(first[0], path=changed.path)
    assert not Path(first[0].path).exists()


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
    assert "No problem found" in fas_command("check", tmp_path / "out", "--skip-bad").out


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


def test_a_name_that_gets_other_content_and_its_own_back_has_the_right_crop_each_time(tmp_path):
    (tmp_path / "raw/live").mkdir(parents=True)
    file = tmp_path / "raw/live/a.bmp"
    for seed in (0, 1, 0):
        pattern(False, seed).save(file)
        os.utime(file, ns=(0, 0))  # its size is the same too
        prepared = read_manifest(prepare(tmp_path / "raw", tmp_path / "out", {"size": 32}, cropped=True))
        cached = open_dataset([tmp_path / "raw"], SourceSettings(cropped=True), CropSettings("none", size=32))
        for sample in (*prepared, *cached.samples):
            assert Image.open(sample.path).tobytes() == pattern(False, seed).tobytes()
        assert len(list(tmp_path.glob("out/crops/*/*"))) == 1


def test_one_folder_gives_both_views_of_every_face(tmp_path):
    frame = Image.new("RGB", (640, 400), "grey")
    frame.paste(portrait().resize((384, 384)))
    frame.paste(portrait(), (384, 60))
    (tmp_path / "raw/live").mkdir(parents=True)
    frame.save(tmp_path / "raw/live/two.png")
    data = open_dataset([prepare(tmp_path / "raw", tmp_path / "out")])
    (sample,) = data.samples
    expected = look_at(frame, data.crop).faces
    assert len(expected) == 2
    assert [(f.room, f.box_in_context) for f in sample.faces] == [(f.room, f.box_in_context) for f in expected]
    for number, face in enumerate(expected):
        for view, crop in face.crops.items():
            assert Image.open(sample.crop_path(view, number)).tobytes() == crop.tobytes()

    tight = open_dataset([tmp_path / "out"], crop=replace(data.crop, context=0.0))
    assert tight.samples[0].crop_path("context") == sample.path
    wider = replace(data.crop, context=3.0)
    assert open_dataset([tmp_path / "out"], crop=wider, view="face").samples
    with pytest.raises(FasError, match=r"context is 2\.4, not 3\.0"):
        open_dataset([tmp_path / "out"], crop=wider, view="context")
    with pytest.raises(FasError, match="only tight face crops"):
        open_dataset([tmp_path / "raw"], SourceSettings(cropped=True), data.crop, "context")


def test_a_raw_row_among_prepared_ones_is_the_only_one_cropped(recordings, tmp_path):
    manifest = prepare(recordings, tmp_path / "out", workers=1)
    before = open_dataset([manifest])
    portrait().rotate(5).save(tmp_path / "out/new.png")
    manifest.write_text(manifest.read_text() + "new.png,live\n")
    *old, new = open_dataset([manifest]).samples
    assert old == before.samples
    assert (new.source, new.faces[0].has_context) == (str(tmp_path / "out/new.png"), True)


def test_faceless_frames_follow_their_video_through_edits_and_filters(recordings, tmp_path):
    manifest = prepare(recordings, tmp_path / "out", workers=1)
    manifest.write_text(manifest.read_text().replace("away.mp4,,", "away.mp4,ann,"))
    shutil.copy(manifest, tmp_path / "out/few.csv")
    assert sorted(s.subject for s in open_dataset([manifest]).faceless) == ["", "", "ann"]
    few = open_dataset([tmp_path / "out/few.csv"])
    assert [sample.recording for sample in few.faceless] == [few.samples[0].recording]


def test_the_sheet_replaces_nothing_but_an_earlier_sheet(tmp_path):
    manifest = prepare(write_dataset(tmp_path / "raw", "a", 1), tmp_path / "out", {"size": 32}, cropped=True)
    (tmp_path / "out/contact-sheet.png").write_text("mine")
    taken = [manifest, tmp_path / "out/skipped.csv", tmp_path / "raw/a-0-live-0.png"]
    before = [path.read_bytes() for path in taken]
    for path in taken:
        refused("check", tmp_path / "out", "--sheet", path)
    assert "no record of writing it" in refused("check", tmp_path / "out")
    assert [path.read_bytes() for path in taken] == before
    for _ in range(2):
        fas_command("check", tmp_path / "out", "--sheet", tmp_path / "sheet.png")

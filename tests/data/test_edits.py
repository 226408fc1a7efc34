"""Repeating `prepare` over a manifest that the user has edited."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from fas.data.dataset import open_dataset
from fas.data.prepare import prepare
from tests.support import pattern


def add(folder, *numbers):
    for number in numbers:
        path = folder / "raw" / ("spoof" if number % 2 else "live") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pattern(number % 2, number).save(path)


def repeat(folder):
    return prepare(folder / "raw", folder / "data", {"size": 32}, cropped=True, workers=1)


def rows(folder):
    with (folder / "data/manifest.csv").open() as file:
        return {int(Path(row["source"]).stem): row for row in csv.DictReader(file)}


def save(folder, table, **form):
    with (folder / "data/manifest.csv").open("w") as file:
        writer = csv.DictWriter(file, list(table[0]), **form)
        writer.writeheader()
        writer.writerows(table.values())


def as_format_1(folder):
    """Names the crops after their sources' paths, with the journal that went with that."""
    data, table, journal = folder / "data", rows(folder), []
    for row in table.values():
        name = hashlib.sha256(row["source"].encode()).hexdigest()[:20]
        crop = data / f"crops/{name[:2]}/{name}-0.png"
        crop.parent.mkdir(exist_ok=True)
        row["path"] = (data / row["path"]).rename(crop).relative_to(data)
        status = Path(row["source"]).stat()
        journal.append(json.dumps([f"{row['source']} {status.st_size} {status.st_mtime_ns} ", [0], [], 0]) + "\n")
    save(folder, table, lineterminator="\n")
    (data / "journal.jsonl").write_text("".join(journal))
    crop = {"detector": "none", "margin": 0.0, "size": 32, "min_face": 0.075, "frames": 10}
    (data / "crop.json").write_text(json.dumps({"format": 1, "crop": crop}))
    for name in ("index.jsonl", "manifest.unedited", ".fas-written", ".digests"):
        (data / name).unlink()


@pytest.fixture(params=[1, 2], ids=["format 1", "format 2"])
def project(request, tmp_path):
    add(tmp_path / "my project", *range(6))
    repeat(tmp_path / "my project")
    if request.param == 1:
        as_format_1(tmp_path / "my project")
    return tmp_path / "my project"


def edit(folder):
    table = {number: row | {"My Notes": ""} for number, row in rows(folder).items()}
    table[0] |= {"subject": "ann", "My Notes": "blurred, a bit"}
    table[2]["label"] = "attack"
    del table[3]
    save(folder, table)


def assert_edited(folder, numbers):
    table = rows(folder)
    assert sorted(table) == numbers
    assert (table[0]["subject"], table[0]["My Notes"], table[2]["label"]) == ("ann", "blurred, a bit", "attack")
    for sample in open_dataset([folder / "data"]).samples:
        assert Path(sample.source).is_relative_to(folder)
        assert Image.open(sample.path).tobytes() == Image.open(sample.source).tobytes()


def test_with_nothing_new_nothing_is_touched(project):
    for change in (lambda: None, lambda: save(project, rows(project), delimiter=";")):
        change()
        before = {path: path.read_bytes() for path in [*project.glob("data/*.csv"), *project.glob("data/crops/*/*")]}
        repeat(project)
        assert before == {
            path: path.read_bytes() for path in [*project.glob("data/*.csv*"), *project.glob("data/crops/*/*")]
        }


def test_edits_survive_new_changed_and_removed_files(project):
    edit(project)
    add(project, 6)
    pattern(False, 99).save(project / "raw/live/0.png")
    repeat(project)
    assert_edited(project, [0, 1, 2, 4, 5, 6])
    add(project, 7)
    (project / "raw/spoof/5.png").unlink()
    repeat(project)
    assert_edited(project, [0, 1, 2, 4, 6, 7])


def test_edits_survive_moving_the_project(project, tmp_path):
    edit(project)
    moved = shutil.copytree(project, tmp_path / "elsewhere", copy_function=shutil.copy)
    shutil.rmtree(project)
    for _ in range(2):
        repeat(moved)
        assert_edited(moved, [0, 1, 2, 4, 5])


def test_the_source_still_decides_what_the_user_left_alone(project):
    repeat(project)
    edit(project)
    (project / "raw/live/4.png").rename(project / "raw/spoof/4.png")
    (project / "raw/live/0.png").unlink()
    repeat(project)
    table = rows(project)
    assert (table[4]["label"], table[0]["subject"]) == ("attack", "ann")
    (project / "data/manifest.csv").unlink()
    repeat(project)
    assert sorted(rows(project)) == [1, 2, 3, 4, 5]

"""What fas will and will not overwrite."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fas.errors import FasError
from fas.files import LEDGER, adopt, locked, remove_file, replacing, require_replaceable, write_file

ACTIONS = [lambda path: write_file(path, "new"), remove_file, require_replaceable]


@pytest.mark.parametrize("action", ACTIONS)
def test_a_file_of_the_users_stays(tmp_path, action):
    write_file(tmp_path / "other", "ours")
    (tmp_path / "file").write_text("mine")
    with pytest.raises(FasError, match="no record of writing it"):
        action(tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("action", ACTIONS)
def test_edits_stay(tmp_path, action):
    write_file(tmp_path / "file", "ours")
    (tmp_path / "file").write_text("edited")
    with pytest.raises(FasError, match="changed after fas wrote it"):
        action(tmp_path / "file")
    write_file(tmp_path / "file", "ours")  # a repeat with nothing new succeeds
    assert (tmp_path / "file").read_text() == "edited"


def test_one_kind_of_output_does_not_replace_another(tmp_path):
    write_file(tmp_path / "manifest.csv", "rows")
    with pytest.raises(FasError, match="another output of fas"):
        write_file(tmp_path / "manifest.csv", "picture", "contact sheet")


def test_a_write_can_be_repeated_in_a_copy_of_the_folder_and_after_a_torn_ledger(tmp_path):
    write_file(tmp_path / "a/né\tme", "first")
    with (tmp_path / "a" / LEDGER).open("a") as ledger:
        ledger.write('\n"torn')
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for content in ("second", "first", "third"):
        write_file(tmp_path / "b/né\tme", content)
        assert (tmp_path / "b/né\tme").read_text() == content
    remove_file(tmp_path / "b/né\tme")
    assert [path.name for path in (tmp_path / "b").iterdir()] == [LEDGER]


def test_a_link_stays_and_leads_to_the_new_content(tmp_path):
    write_file(tmp_path / "file", "first")
    (tmp_path / "link").symlink_to("file")
    write_file(tmp_path / "link", "second")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_text() == "second"


def test_an_adopted_file_is_kept_beside_what_replaces_it(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("released")
    for content in ("second", "third"):
        adopt(path)
        write_file(path, content, "report")
    assert {file.name: file.read_text() for file in tmp_path.glob("report*")} == {
        "report.html": "third",
        "report.html.old": "released",
    }
    path.write_text("edited")
    adopt(path)
    with pytest.raises(FasError, match="changed after"):
        write_file(path, "fourth", "report")


def test_two_writers_never_mix(tmp_path):
    together = threading.Barrier(2)

    def write(letter):
        with replacing(tmp_path / "file") as partial, partial.open("w") as file:
            for _ in range(3):
                print(letter, end="", file=file, flush=True)
                together.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, "ab"))
    assert (tmp_path / "file").read_text() in ("aaa", "bbb")


def test_a_lock_holds_between_threads_and_clears_what_a_killed_writer_left(tmp_path):
    def enter():
        with locked(tmp_path):
            pass

    (tmp_path / ".partial-9999999-0123abcd-state").touch()
    with locked(tmp_path), ThreadPoolExecutor(1) as pool, pytest.raises(FasError, match="another process"):
        pool.submit(enter).result()
    enter()
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]

"""The manifest: one row for each image or video, with its label and where it belongs."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from fas.data.samples import FIELDS, Sample
from fas.tables import Table, read_table

SPLITS = {"": "", "train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
SPLITS |= dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation"), "dev")


def _split(text: str) -> str:
    if text.lower() not in SPLITS:
        raise ValueError(f"the split {text!r} is none of train, dev (val) and test")
    return SPLITS[text.lower()]


def _name(text: str) -> str:
    """One form for accents, and for whole numbers that a data frame wrote as 12.0."""
    return unicodedata.normalize("NFC", re.sub(r"^(\d+)\.0$", r"\1", text))


def locate(text: str, root: str) -> str:
    """An absolute path, from one that may have Windows separators or another system's form of accents."""
    path = os.path.abspath(os.path.join(root, os.path.expanduser(text.replace("\\", "/"))))  # noqa: PTH100, PTH111, PTH118
    if path.isascii():
        return path
    forms = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((form for form in forms if Path(form).exists()), path)


def located(table: Table, root: Path | None) -> list[str]:
    """The table's paths, which are absolute, or relative to `root` or else to the table's folder."""
    folder, paths = str((root or table.path.parent).resolve()), table.column("path")
    if "" in paths:
        raise table.error(paths.index(""), "the path is empty")
    return [locate(text, folder) for text in paths]


def read_manifest(path: Path, root: Path | None = None, bonafide_label: int | None = None) -> list[Sample]:
    table = read_table(path, ("path", "label"))
    columns: dict[str, list[Any]] = {name: table.column(name) for name in FIELDS}
    columns["path"] = located(table, root)
    columns["label"] = table.labels(bonafide_label)
    columns["split"] = table.translate("split", _split)
    for name in ("domain", "video", "subject", "attack_type", "instrument"):
        columns[name] = table.translate(name, _name)
    columns["attack_type"] = table.attack_types(columns["attack_type"])
    samples = list(map(Sample, *columns.values()))
    if (row := _first_conflict(samples)) is not None:
        raise table.error(row, f"video {samples[row].video!r} has both labels. Give each recording a name of its own")
    for name in ("domain", "attack_type"):
        spellings: dict[str, str] = {}
        for value in dict.fromkeys(columns[name]):
            if (other := spellings.setdefault(value.casefold(), value)) != value:
                raise table.error(columns[name].index(value), f"the {name} {value!r} is spelled {other!r} further up")
    return samples


def _first_conflict(samples: list[Sample]) -> int | None:
    labels: dict[tuple[str, ...], int] = {}
    return next(
        (i for i, s in enumerate(samples) if s.video and labels.setdefault(s.recording, s.label) != s.label), None
    )

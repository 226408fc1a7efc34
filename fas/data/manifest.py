"""The manifest: one row for each image or video, with its label and where it belongs."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fas.data.samples import FIELDS, Sample
from fas.labels import is_whole_number, one_spelling, parse_split, word_label
from fas.media.folders import has_media_suffix
from fas.tables import Table, read_table

NAME_FIELDS = ("domain", "video", "subject", "attack_type", "instrument")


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


def is_list_row(cells: list[str]) -> bool:
    """Either cell is enough, so that a row with a fault is reported, and not taken for a title."""
    path, label = cells
    return has_media_suffix(path) or word_label(label) is not None or is_whole_number(label)


def _is_foreign(name: str, table: Table) -> bool:
    """Users have columns named source and box too, for a camera or for coordinates."""
    cells = table.columns.get(name, ())
    if name == "source":
        return any(cells) and not any(cell.startswith("/") for cell in cells)
    if name == "box":
        return any(cells) and not any(cell in ("whole", "trim") or cell.endswith(".txt") for cell in cells)
    return False


def read_manifest(
    path: Path, root: Path | None = None, bonafide_label: int | None = None, explain: bool = False
) -> list[Sample]:
    """A table with a header, or a list of `path label` lines. `explain` logs how its columns were understood."""
    table = read_table(path, ("path", "label"), is_row=is_list_row)
    used = [name for name in FIELDS if not _is_foreign(name, table)]
    if explain:
        table.explain(used)
    empty = [""] * len(table.lines)
    columns: dict[str, Sequence[Any]] = {name: table.column(name) if name in used else empty for name in FIELDS}
    columns["path"] = located(table, root)
    columns["label"] = table.labels(bonafide_label)
    columns["split"] = table.translate("split", parse_split)
    for name in NAME_FIELDS:
        names = table.translate(name, _name)
        columns[name] = one_spelling(table.attack_types(names) if name == "attack_type" else names)
    samples = list(map(Sample, *columns.values()))
    labels: dict[tuple[str, ...], int] = {}
    for row, sample in enumerate(samples):
        if sample.video and labels.setdefault(sample.recording, sample.label) != sample.label:
            raise table.error(row, f"video {sample.video!r} has both labels. Give each recording a name of its own")
    return samples


def one_spelling_each(samples: Sequence[Sample]) -> list[Sample]:
    """The samples, with each domain, video, subject and attack type as it was first spelled among them."""
    found = list(samples)
    for field in NAME_FIELDS:
        names = [getattr(sample, field) for sample in found]
        spelled = one_spelling(names)
        if spelled is not names:
            changes: list[dict[str, Any]] = [{field: name} for name in spelled]
            found = [replace(sample, **change) for sample, change in zip(found, changes, strict=True)]
    return found

"""Writes a prepared manifest again, and keeps what the user has changed in it since the last time."""

import filecmp
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path

from fas.data.store import crop_name
from fas.files import keep_copy
from fas.progress import log
from fas.tables import read_table, write_table

MANIFEST = "manifest.csv"
UNEDITED = "manifest.unedited"  # the same table without the user's edits, which is how those are told

Row = dict[str, str]
Columns = Mapping[str, Sequence[str]]

_PLACE = ("path", "source", "frame")  # these follow the files, whatever was typed over them
_SAME_ROW: tuple[Callable[[Row], Hashable], ...] = (
    lambda row: (crop_name(row["path"]), row.get("source")),
    lambda row: crop_name(row["path"]),  # the source was moved
    lambda row: (row.get("source") or row["path"], row.get("frame", "")),  # the source was changed
)


def write_manifest(folder: Path, columns: Columns, old_crops: Collection[str] = ()) -> None:
    """`old_crops` are of format 1, which kept no unedited table. Where one has no row, the user deleted it."""
    manifest, unedited = folder / MANIFEST, folder / UNEDITED
    if not manifest.exists() or (unedited.exists() and filecmp.cmp(manifest, unedited, shallow=False)):
        write_table(manifest, columns, force=True)
        write_table(unedited, columns, force=True)
        return
    table = read_table(manifest, ("path", "label"))
    edited = _rows(table.columns)
    if unedited.exists():
        before = _rows(read_table(unedited, ("path", "label")).columns)
    else:
        before = _presumed(edited, _rows(columns), old_crops)
    merged, remembered = _merge(before, edited, _rows(columns))
    names = [*table.columns]
    names += [name for name in columns if name not in names and any(row.get(name) for row in merged)]
    merged_columns = _columns(merged, names)
    if merged_columns != table.columns:
        keep_copy(manifest)
        as_typed = {table.headers.get(name, name): cells for name, cells in merged_columns.items()}
        write_table(manifest, as_typed, force=True)
    all_names = dict.fromkeys(name for row in remembered for name in row)
    write_table(unedited, _columns(remembered, list(all_names)), force=True)
    if merged_columns != columns:
        log.info(f"{manifest} keeps its edits, and so differs from the source. Delete it to have it written afresh")


def _merge(before: list[Row], edited: list[Row], fresh: list[Row]) -> tuple[list[Row], list[Row]]:
    """The fresh rows with the edits applied, in the user's order; and the rows to compare with next time."""
    origins = _pair(edited, before)
    successors = _pair(before, fresh)
    unclaimed = set(range(len(fresh))) - set(successors.values())
    merged, remembered = [], list(fresh)
    own_rows = {place: row for place, row in enumerate(edited) if place not in origins}
    # A row that is new both to the user's table and to the source is there once.
    arrivals = sorted(unclaimed)
    for index in _pair(list(own_rows.values()), [fresh[index] for index in arrivals]).values():
        unclaimed.remove(arrivals[index])
    for place, row in enumerate(edited):
        if place in own_rows:
            merged.append(row)
        elif origins[place] in successors:
            merged.append(_merge_cells(before[origins[place]], row, fresh[successors[origins[place]]]))
        elif any(cell != before[origins[place]].get(name, "") for name, cell in row.items()):
            merged.append(row)  # its source is gone, but its crop and its edits are not
            remembered.append(before[origins[place]])
    kept = set(origins.values())
    deleted_and_gone = [row for index, row in enumerate(before) if index not in kept and index not in successors]
    return merged + [fresh[index] for index in sorted(unclaimed)], remembered + deleted_and_gone


def _merge_cells(before: Row, edited: Row, fresh: Row) -> Row:
    merged = {}
    for name in edited | fresh:
        was, typed, now = before.get(name, ""), edited.get(name, ""), fresh.get(name, "")
        follows_file = name in _PLACE and name in edited and now != was
        merged[name] = now if typed == was or follows_file else typed
    return merged


def _presumed(edited: list[Row], fresh: list[Row], old_crops: Collection[str]) -> list[Row]:
    """Without the unedited table, every filled cell may have been typed, and an empty one was not."""
    paired = _pair(edited, fresh)
    rows = [{name: edited[place].get(name, "") for name in _PLACE} for place in paired]
    listed = set(paired.values())
    return rows + [row for index, row in enumerate(fresh) if index not in listed and row["path"] in old_crops]


def _pair(first: Sequence[Row], second: Sequence[Row]) -> dict[int, int]:
    """For each row of the first table that has one, the place of the same row in the second."""
    pairs: dict[int, int] = {}
    for key in _SAME_ROW:
        taken = set(pairs.values())
        free: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, row in enumerate(second):
            if index not in taken:
                free[key(row)].append(index)
        for index, row in enumerate(first):
            if index not in pairs and (candidates := free.get(key(row))):
                pairs[index] = candidates.popleft()
    return pairs


def _rows(columns: Columns) -> list[Row]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _columns(rows: Sequence[Row], names: Sequence[str]) -> dict[str, list[str]]:
    return {name: [row.get(name, "") for row in rows] for name in names}

"""CSV files as people save them, in and out. Manifests and score files are both read here."""

import csv
import io
import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fas.errors import FasError
from fas.files import PART, read_text, replacing
from fas.labels import ATTACK_TYPES, BONAFIDE, parse_label

MAX_BYTES = 2 << 30
MAX_ROWS = 10_000_000
HEADER_LINES = 30  # how far down a header may be
CELLS_AT_ONCE = 10_000  # few enough to stay in cache
SEPARATORS = ",;\t|"

KNOWN_COLUMNS = ("path", "label", "score", "domain", "video", "subject", "attack_type", "instrument", "split")
ALIASES = {
    **dict.fromkeys(("file", "filename", "file_name", "filepath", "file_path", "image", "image_path"), "path"),
    **{"class": "label", "video_id": "video", "subject_id": "subject", "attacktype": "attack_type"},
}

# A spreadsheet runs a cell that starts so as a formula. A leading apostrophe keeps it text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, list[str]]  # by lower-case name, with cells stripped
    lines: Sequence[int]

    def column(self, name: str) -> list[str]:
        return self.columns.get(name) or [""] * len(self.lines)

    def error(self, row: int, problem: str) -> FasError:
        return FasError(f"{self.path}, line {self.lines[row]}: {problem}")

    def translate(self, name: str, meaning: Any) -> list[Any]:
        """The column through `meaning`, which runs once for each distinct cell and raises ValueError on a bad one."""
        cells, known = self.column(name), {}
        for cell in dict.fromkeys(cells):
            try:
                known[cell] = meaning(cell)
            except ValueError as error:
                raise self.error(cells.index(cell), str(error)) from None
        return [known[cell] for cell in cells]

    def labels(self, bonafide_label: int | None) -> list[int]:
        labels = self.translate("label", lambda text: parse_label(text, bonafide_label))
        if bonafide_label is not None and BONAFIDE not in labels and len(numbers := set(self.column("label"))) > 1:
            raise FasError(f"{self.path}: no label is {bonafide_label}. There are {', '.join(sorted(numbers)[:9])}")
        return labels

    def attack_types(self, given: list[str]) -> list[str]:
        """A label such as "print" is an attack type too, where none is given."""
        words = self.translate("label", lambda text: text.lower() if text.lower() in ATTACK_TYPES else "")
        return [kind or word for kind, word in zip(given, words, strict=True)] if any(words) else given


def _names(cells: list[str]) -> list[str]:
    names = [re.sub(r"[\s-]+", "_", cell.strip().lstrip("#\ufeff ").lower()) for cell in cells]
    return [name if ALIASES.get(name, name) in names else ALIASES[name] for name in names]


def read_table(path: Path, *layouts: Sequence[str], is_row: Callable[[list[str]], bool] | None = None) -> Table:
    """Reads from the first line that names all the columns of one of `layouts`. Empty rows are passed over.

    With `is_row`, which tells a row from a title, the header is optional, and stands for the first layout.
    """
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise FasError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB")
    content = read_text(path).encode()  # a StringIO would take four bytes a character
    if content.count(b"\n") > MAX_ROWS + HEADER_LINES:
        raise FasError(f"{path} has more rows than the limit of {MAX_ROWS:,}")
    stream = map(bytes.decode, io.BytesIO(content))
    for number, line in enumerate(itertools.islice(stream, HEADER_LINES), 1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            names = _names(cells)
            if any(set(layout) <= set(names) for layout in layouts):
                return _read_rows(path, stream, names, separator, number)
            if is_row and len(cells) >= len(layouts[0]) and is_row([cell.strip() for cell in cells]):
                return _read_rows(path, itertools.chain([line], stream), list(layouts[0]), separator, number - 1)
    raise FasError(f"{path} has no {'row' if is_row else 'header line'} with the columns {' and '.join(layouts[0])}")


def _read_rows(path: Path, stream: Iterable[str], names: list[str], separator: str, header_line: int) -> Table:
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise FasError(f"{path}, line {header_line}: two columns are named {repeated[0]!r}")
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
    width, cells, lines = len(names), list[str](), array("L")
    columns: dict[str, list[str]] = {name: [] for name in names if name}

    def sort_into_columns() -> None:
        """Equal cells nearby become one object, since most columns hold few distinct values."""
        for name, column in columns.items():
            values = list(map(str.strip, cells[names.index(name) :: width]))
            column += map(dict[str, str]().setdefault, values, values)
        cells.clear()

    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise csv.Error(
                        f"{len(row)} cells in {width} columns. Put quotes around a cell that holds {separator!r}"
                    )
                row = (row + [""] * width)[:width]
            cells += row
            lines.append(header_line + reader.line_num)
            if len(cells) > CELLS_AT_ONCE:
                sort_into_columns()
    except csv.Error as error:
        raise FasError(f"{path}, line {header_line + reader.line_num}: {error}") from None
    sort_into_columns()
    if not lines:
        raise FasError(f"{path} has a header but no rows")
    table = Table(path, columns, lines)
    for name, column in columns.items():
        joined = "".join(column)
        if "'" in joined:
            column[:] = [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in column]
        if "\n" in joined and name in KNOWN_COLUMNS:
            place = next(i for i, cell in enumerate(column) if "\n" in cell)
            raise table.error(place, f"a {name} runs over several lines up to here. Is a quote left open?")
    return table


def write_table(path: Path, columns: Mapping[str, Iterable[Any]], kind: str = PART, force: bool = False) -> None:
    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    with replacing(path, kind, force=force) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*(map(cell, column) for column in columns.values()), strict=True))

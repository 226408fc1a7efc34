"""CSV files and lists as people save them, in and out. Manifests and score files are both read here."""

import csv
import io
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fas.columns import SYNONYMS, meaning_of, meanings, plain_name
from fas.errors import FasError
from fas.files import PART, read_text, replacing
from fas.labels import ATTACK_TYPES, BONAFIDE, parse_label, word_label
from fas.progress import log

MAX_BYTES = 2 << 30
MAX_ROWS = 10_000_000
MAX_COLUMNS = 10_000
HEADER_LINES = 30  # how far down a header may be
CELLS_AT_ONCE = 10_000  # few enough to stay in cache
SEPARATORS = ",;\t|"
BLANKS = " "  # as a separator: any run of white space

_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls
# A spreadsheet runs a cell that starts so as a formula. A leading apostrophe keeps it text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_TOTALS = ("total", "totals", "subtotal", "grand total")
_SUMMARIES = (*_TOTALS, "sum", "mean", "average", "avg", "median", "overall", "count")
_SUMMARY_CELLS = {form + end for word in _SUMMARIES for form in (word, word.title(), word.upper()) for end in ("", ":")}

RowTest = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, list[str]]  # by our name, or else by their own in lower case; the cells are stripped
    lines: Sequence[int]
    headers: dict[str, str]  # each column's name, as the file has it

    def column(self, name: str) -> list[str]:
        return self.columns.get(name) or [""] * len(self.lines)

    def error(self, row: int, problem: str) -> FasError:
        return FasError(f"{self.path}, line {self.lines[row]}: {problem}")

    def explain(self, used: Collection[str]) -> None:
        """Says which columns were taken for ours, and which are not used."""
        synonyms = {ours: theirs for ours, theirs in self.headers.items() if plain_name(theirs) != ours}
        if renamed := [f"{theirs!r} as the {ours}" for ours, theirs in synonyms.items() if ours in used]:
            log.info(f"{self.path}: reading the column {', '.join(renamed)}")
        if unused := [repr(theirs) for ours, theirs in self.headers.items() if ours not in used]:
            known = ", ".join(name for name in SYNONYMS if name in used)
            log.warning(f"{self.path}: these columns are not used: {_few(unused)}. Those with a meaning are {known}")

    def translate(self, name: str, meaning: Callable[[str], Any]) -> list[Any]:
        """The column through `meaning`, which runs once for each distinct cell and raises ValueError on a bad one."""
        cells = self.column(name)
        known = {}
        for cell in dict.fromkeys(cells):
            try:
                known[cell] = meaning(cell)
            except ValueError as error:
                raise self.error(cells.index(cell), str(error)) from None
        return [known[cell] for cell in cells]

    def labels(self, bonafide_label: int | None) -> list[int]:
        labels = self.translate("label", lambda text: parse_label(text, bonafide_label))
        if bonafide_label is not None and BONAFIDE not in labels:
            numbers = sorted(set(self.column("label")))
            if len(numbers) > 1:
                raise FasError(f"{self.path}: no label is {bonafide_label}. There are {_few(numbers)}")
        return labels

    def attack_types(self, given: list[str]) -> list[str]:
        """A label such as "print" is an attack type too, where none is given."""
        words = self.translate("label", lambda text: text.lower() if text.lower() in ATTACK_TYPES else "")
        return [kind or word for kind, word in zip(given, words, strict=True)] if any(words) else given


@dataclass(frozen=True)
class _Start:
    """How a file's rows are to be read."""

    headers: list[str]
    separator: str
    skipped: int  # lines above the first row

    @property
    def names(self) -> list[str]:
        return list(map(plain_name, self.headers))


def read_table(path: Path, *layouts: Sequence[str], is_row: RowTest | None = None) -> Table:
    """Reads from the first line that names all the columns of one of `layouts`. Empty rows are passed over.

    With `is_row`, which tells a row from a title, a file may lack a header, and then has the last layout's columns.
    """
    stream = _lines(path)
    head = list(itertools.islice(stream, HEADER_LINES))
    start = _find_header(head, layouts)
    if start is None and is_row:
        start = _find_first_row(head, list(layouts[-1]), is_row)
    if start is None:
        found = max((_cells(line, separator) for line in head for separator in SEPARATORS), key=_filled, default=[])
        raise FasError(
            f"{path} has no header line with the columns {' and '.join(layouts[0])}. "
            + (f"It has {_few([repr(cell[:60]) for cell in found if cell])}" if any(found) else "It is empty")
        )
    columns, lines = _read_columns(path, itertools.chain(head[start.skipped :], stream), start)
    _drop_summaries(path, columns, lines)
    if not lines:
        raise FasError(f"{path} has a header but no rows")
    try:
        names = meanings(columns)
    except ValueError as error:
        raise FasError(f"{path}: {error}") from None
    typed = dict(zip(start.names, start.headers, strict=True))
    headers = {ours: typed.get(name, name) for name, ours in names.items()}
    table = Table(path, {names[name]: cells for name, cells in columns.items()}, lines, headers)
    for name, cells in table.columns.items():
        joined = "".join(cells)
        if "'" in joined:
            cells[:] = [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in cells]
        if "\n" in joined and name in SYNONYMS:
            row = next(row for row, cell in enumerate(cells) if "\n" in cell)
            raise table.error(row, f"a {name} runs over several lines up to here. Is a quote left open?")
    return table


def write_table(path: Path, columns: Mapping[str, Iterable[Any]], kind: str = PART, force: bool = False) -> None:
    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    with replacing(path, kind, force=force) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(cell, columns))
        writer.writerows(zip(*(map(cell, column) for column in columns.values()), strict=True))


def _few(items: Sequence[str], most: int = 30) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def _lines(path: Path) -> Iterator[str]:
    if path.is_file():
        if path.stat().st_size > MAX_BYTES:
            raise FasError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB")
        with path.open("rb") as file:
            if file.read(4) in _WORKBOOK_MARKS:
                raise FasError(f"{path} is a workbook or another archive, not text. Save its sheet as 'CSV UTF-8'")
    content = read_text(path).encode()  # a StringIO would take four bytes a character
    if content.count(b"\n") > MAX_ROWS + HEADER_LINES:
        raise FasError(f"{path} has more rows than the limit of {MAX_ROWS:,}")
    return map(bytes.decode, io.BytesIO(content))


def _cells(line: str, separator: str) -> list[str]:
    """Of one of the first lines, which may be anything."""
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _between_blanks(line: str, names: list[str]) -> list[str]:
    """Only the path may hold blanks itself."""
    if "path" not in names:
        return line.split()
    before = names.index("path")
    cells = line.split(None, before)
    if len(cells) > before:
        cells[before:] = cells[before].rsplit(None, len(names) - before - 1)
        cells[before] = cells[before].strip('"')
    return cells


def _find_header(head: list[str], layouts: Sequence[Sequence[str]]) -> _Start | None:
    def fits(names: list[str]) -> bool:
        found = set(map(meaning_of, names))
        return any(found.issuperset(layout) for layout in layouts)

    for number, line in enumerate(head, 1):
        for separator in SEPARATORS:
            start = _Start(_cells(line, separator), separator, number)
            if fits(start.names):
                return start
    for number, line in enumerate(head, 1):
        names = [meaning_of(plain_name(cell)) for cell in line.lstrip("# ").split()]
        if fits(names) and all(name in SYNONYMS for name in names):  # so that a title is not taken for one
            return _Start(names, BLANKS, number)
    return None


def _find_first_row(head: list[str], names: list[str], is_row: RowTest) -> _Start | None:
    width = len(names)
    for number, line in enumerate(head):
        if line.startswith("#"):
            continue
        readings = {separator: _cells(line, separator) for separator in SEPARATORS}
        for separator, cells in readings.items():
            if len(cells) >= width and not any(cells[width:]) and is_row(cells[:width]):
                return _Start(names, separator, number)
        if any(_filled(cells) >= width for cells in readings.values()):  # a header that is none of ours
            return None
        cells = _between_blanks(line, names)
        if len(cells) == width and is_row(cells):
            return _Start(names, BLANKS, number)
    return None


class _BlankReader:
    """As csv.reader, for lists whose cells lie between blanks, and whose comments start with #."""

    def __init__(self, lines: Iterable[str], names: list[str]) -> None:
        self.lines = lines
        self.names = names
        self.line_num = 0

    def __iter__(self) -> Iterator[list[str]]:
        for line in self.lines:
            self.line_num += 1
            cells = [] if line.startswith("#") else _between_blanks(line, self.names)
            if cells and len(cells) != len(self.names):
                raise csv.Error(f"this is not the {len(self.names)} values {' '.join(self.names)}")
            yield cells


def _read_columns(path: Path, stream: Iterable[str], start: _Start) -> tuple[dict[str, list[str]], "array[int]"]:
    """Each column's cells, and each row's line."""
    names = start.names
    width = len(names)
    if width > MAX_COLUMNS:
        raise FasError(f"{path} has more columns than the limit of {MAX_COLUMNS:,}")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise FasError(f"{path}, line {start.skipped}: two columns are named {repeated[0]!r}")
    reader: Any = _BlankReader(stream, names)
    if start.separator != BLANKS:
        reader = csv.reader(stream, delimiter=start.separator, skipinitialspace=True)
    columns: list[list[str]] = [[] for _ in names]
    pending: list[str] = []
    lines = array("L")

    def sort_into_columns() -> None:
        for place, column in enumerate(columns):
            cells = list(map(str.strip, pending[place::width]))
            shared: dict[str, str] = {}  # equal cells become one object, since most columns hold few distinct ones
            column.extend(map(shared.setdefault, cells, cells))
        pending.clear()

    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise csv.Error(
                        f"{len(row)} cells in {width} columns. Put quotes around a cell that holds {start.separator!r}"
                    )
                row = (row + [""] * width)[:width]
            pending += row
            lines.append(start.skipped + reader.line_num)
            if len(pending) > CELLS_AT_ONCE:
                sort_into_columns()
    except csv.Error as error:
        raise FasError(f"{path}, line {start.skipped + reader.line_num}: {error}") from None
    sort_into_columns()
    named = {}
    for place, (name, column) in enumerate(zip(names, columns, strict=True)):
        if name or (place > 0 and any(column)):  # a first column with no name is a data frame's index
            named[name or f"column_{place + 1}"] = column
    return named, lines


def _drop_summaries(path: Path, columns: dict[str, list[str]], lines: "array[int]") -> None:
    """Takes out the rows that a spreadsheet adds up, such as "Total". A subject named Sum has a label, and stays."""
    labels = next((cells for name, cells in columns.items() if meaning_of(name) == "label"), None)

    def is_summary(row: int) -> bool:
        texts = (cells[row].lower() for cells in columns.values() if not cells[row].isdigit())
        word = re.split(r"\s*[:(]", next(filter(None, texts), ""))[0]
        return word in _TOTALS or (word in _SUMMARIES and (labels is None or word_label(labels[row]) is None))

    suspects = set(range(len(lines))[-1:])
    for place, (name, cells) in enumerate(columns.items()):
        may_name_it = place == 0 or meaning_of(name) in ("path", "label")
        if may_name_it and not _SUMMARY_CELLS.isdisjoint(cells):
            suspects.update(row for row, cell in enumerate(cells) if cell in _SUMMARY_CELLS)
    dropped = set(filter(is_summary, suspects))
    if not dropped:
        return
    log.info(f"{path}: passing over the summary in line {_few([str(lines[row]) for row in sorted(dropped)])}")
    kept = [row not in dropped for row in range(len(lines))]
    lines[:] = array("L", itertools.compress(lines, kept))
    for cells in columns.values():
        cells[:] = itertools.compress(cells, kept)

"""Reads a CSV file, as spreadsheets save it, into a header and rows of cells."""

import csv
import io
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from charset_normalizer import from_bytes

from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.types import Array
from icosa.serving.csv_numbers import CellError, is_number, values_of

LABEL_NAMES = ("label", "labels", "target", "class")
_DELIMITERS = "\t;|, "  # the last two also occur inside numbers
_ONE_COLUMN = "\0"  # a delimiter that splits nothing
_SAMPLED_ROWS = 100
type _Lines = dict[int, list[str]]  # the cells of each row, under its line number


@dataclass(frozen=True)
class Table:
    path: files.PathLike
    delimiter: str
    header: list[str] | None
    rows: _Lines
    columns: list[int]  # those that hold data

    def title(self, column: int) -> str:
        return self.header[column] if self.header else str(column + 1)

    def numbers(self, columns: Sequence[int]) -> Array:
        """The values `[rows, columns]`."""
        cells = [row[column] for row in self.rows.values() for column in columns]
        try:
            values = values_of(dict.fromkeys(cells), self.delimiter in (",", _ONE_COLUMN))
        except CellError as fault:
            row, place = divmod(cells.index(fault.cell), len(columns))
            where = f"line {list(self.rows)[row]}, column {self.title(columns[place])}"
            raise IcosaError(f"{self.path}, {where}: {fault.cell[:40]!r} {fault}") from None
        return np.fromiter(map(values.__getitem__, cells), np.float64, len(cells)).reshape(len(self.rows), -1)


def _lines(text: str, delimiter: str, most: int | None = None) -> _Lines:
    """The rows that are not blank, without the blanks at their ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines: _Lines = {}
    for cells in reader:
        row = [cell.strip() for cell in cells]
        while row and not row[-1]:
            row.pop()
        if row:
            lines[reader.line_num] = row
        if len(lines) == most:
            break
    return lines


def _delimiter(text: str) -> str:
    """The first that splits most rows."""
    for delimiter in _DELIMITERS:
        widths = list(map(len, _lines(text, delimiter, _SAMPLED_ROWS).values()))
        if widths and statistics.median_low(widths) > 1:
            return delimiter
    return _ONE_COLUMN


def _counts_columns(cells: Sequence[str]) -> bool:
    """Whether the cells are 0, 1, 2 and so on, which pandas writes for columns that have no names."""
    return len(cells) > 1 and list(cells) == list(map(str, range(len(cells))))


def _is_heading(row: Sequence[str]) -> bool:
    """Whether it is a title or a header. Numbered columns show that only beside an index or a label."""
    others = [cell for cell in row if cell and cell.lower() not in LABEL_NAMES]
    return not any(map(is_number, row)) or (len(others) < len(row) and _counts_columns(others))


def _refuse_numbered_header(path: files.PathLike, rows: _Lines) -> None:
    line, first = next(iter(rows.items()))
    if _counts_columns(first) and (len(first) > 2 or not all(cell.isdigit() for row in rows.values() for cell in row)):
        raise IcosaError(f"{path}, line {line}: 0, 1 and so on may be data or a header: start with a row of names")


def read_table(path: files.PathLike, has_strings: bool) -> Table:
    """Titles, blank rows, blank columns and the unnamed index of pandas are left out."""
    decoded = from_bytes(files.read_bytes(path)).best()
    if decoded is None:
        raise IcosaError(f"{path} is not text: save it as CSV")
    try:
        delimiter = _delimiter(str(decoded))
        lines = _lines(str(decoded), delimiter)
    except csv.Error as error:
        raise IcosaError(f"{path} is not a CSV file: {first_line(error)}") from None
    headings = list(itertools.takewhile(_is_heading, lines.values()))
    if has_strings and len(headings) == len(lines):  # with no number anywhere, the first row is the header
        headings = headings[:1]
    rows = dict(itertools.islice(lines.items(), len(headings), None))
    if not rows:
        raise IcosaError(f"{path} has no row of numbers")
    usual = statistics.median_low(map(len, rows.values()))
    header = next((row for row in headings if len(row) >= usual), None)
    width = len(header) if header else max(map(len, rows.values()))
    if line := next((line for line, row in rows.items() if len(row) > width), None):
        raise IcosaError(f"{path}, line {line} has {len(rows[line])} cells, and the header has {width}")
    if header is None:
        _refuse_numbered_header(path, rows)
    for row in rows.values():
        row += [""] * (width - len(row))
    needed = {i for i, title in enumerate(header or ()) if title and title.lower() not in LABEL_NAMES}
    columns = [i for i in range(width) if i in needed or any(row[i] for row in rows.values())]
    if header and not header[columns[0]] and all(header[i] for i in columns[1:]):
        del columns[0]
    return Table(path, delimiter, header, rows, columns)

"""The numbers in a table's cells. One file has one decimal mark, a point or a comma, and its cells show which."""

import re
from collections.abc import Collection

_GROUPING = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}'"
_WORDS = {"true": 1.0, "false": 0.0, "inf": float("inf"), "+inf": float("inf"), "-inf": float("-inf")}


class CellError(Exception):
    """A cell that cannot be read. The message completes a sentence about it."""

    def __init__(self, cell: str, fault: str) -> None:
        super().__init__(fault)
        self.cell = cell


class _Notation:
    def __init__(self, decimal: str, thousands: str) -> None:
        marks = _GROUPING + thousands
        whole, point = rf"[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+|\d+", re.escape(decimal)
        pattern = rf"[-+\N{{MINUS SIGN}}]?(?:(?:{whole})(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"
        self._pattern = re.compile(pattern, re.ASCII)
        self._plain = str.maketrans(decimal + "\N{MINUS SIGN}", ".-", marks)

    def value(self, cell: str) -> float | None:
        return float(cell.translate(self._plain)) if self._pattern.fullmatch(cell) else _WORDS.get(cell.lower())


_POINT, _COMMA = _Notation(".", ","), _Notation(",", ".")


def is_number(cell: str) -> bool:
    return _POINT.value(cell) is not None or _COMMA.value(cell) is not None


def _read(cells: Collection[str], notation: _Notation) -> dict[str, float]:
    """The value of each cell, up to the first that is no number in that notation."""
    values = {}
    for cell in cells:
        if (value := notation.value(cell)) is None:
            break
        values[cell] = value
    return values


def values_of(cells: Collection[str], presume_point: bool) -> dict[str, float]:
    """The value of each of these distinct cells. With `presume_point`, only a comma in one brings doubt."""
    with_point = _read(cells, _POINT)
    is_plain = presume_point and not any("," in cell for cell in cells)
    with_comma = {} if is_plain else _read(cells, _COMMA)
    longest = max(with_point, with_comma, key=len)
    if len(longest) < len(cells):
        cell = next(cell for cell in cells if cell not in longest)
        if is_number(cell):
            raise CellError(cell, "has another decimal mark than the numbers before it: use one throughout")
        is_missing = cell.lower() in ("", "nan", "na", "n/a", "#n/a", "null")
        raise CellError(cell, "is a missing value: fill it in, or drop the row" if is_missing else "is not a number")
    if len(with_point) == len(with_comma) and with_point != with_comma:
        cell = next(cell for cell in cells if with_point[cell] != with_comma[cell])
        either = f"{with_point[cell]:g} or {with_comma[cell]:g}"
        raise CellError(cell, f"may be {either}, and no cell shows which: save numbers with four decimals or more")
    return longest

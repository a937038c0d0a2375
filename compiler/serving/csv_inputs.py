"""Gives the columns of a CSV file to a model's inputs, and finds the labels among them."""

import math
import re
from collections.abc import Container, Mapping, Sequence

import numpy as np

from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError
from icosa.ir.types import Array, Shape
from icosa.serving.arrays import LABELS, Declared, shape_text
from icosa.serving.csv_table import LABEL_NAMES, Table, read_table


def _row_shape(declared: Declared, width: int) -> Shape | None:
    """The shape of a line of that many values, if it fits: one row of the batch, or else a whole call."""
    has_batch = not declared or declared[0] in (None, 1)
    for sizes in [declared[1:]] if has_batch else [declared, declared[1:]]:
        known, dynamic = math.prod(n or 1 for n in sizes), list(sizes).count(None)
        if width and (width == known if not dynamic else dynamic == 1 and width % known == 0):
            return tuple(n or width // known for n in sizes)
    return None


def _titled(table: Table, name: str) -> list[int]:
    """The column of that name, or those numbered as `x0`, `x_1` or `x[2]` are, in the order of the numbers."""
    pattern = re.compile(rf"{re.escape(name)}(?:[_.\[]?(\d+)\]?)?")
    matches = {i: match for i in table.columns if table.header and (match := pattern.fullmatch(table.title(i)))}
    exact = [i for i in matches if table.title(i) == name]
    return exact or sorted(matches, key=lambda i: int(matches[i][1]))


def _label_column(table: Table, free: Sequence[int]) -> int | None:
    """A column `y` holds labels too, unless it looks like a coordinate."""
    titles = [table.title(i).lower() for i in free]
    names = LABEL_NAMES if {"x", "z"} & {*titles} else (*LABEL_NAMES, "y")
    found = [i for i, title in zip(free, titles, strict=True) if title in names]
    if len(found) > 1:
        raise IcosaError(f"{table.path}: column {' or '.join(map(table.title, found))} may hold the labels: keep one")
    return found[0] if found else None


def _misfit(table: Table, name: str, declared: Declared, columns: Sequence[int]) -> IcosaError:
    fault = f"{table.path} has {len(columns)} columns for input {name}, which is {shape_text(declared)}"
    if not _row_shape(declared, len(columns) - 1):
        return IcosaError(fault)
    if table.header:
        return IcosaError(f"{fault}. If one holds the labels, name it `label`, and otherwise remove it")
    return IcosaError(f"{fault}. The first or the last may hold labels: add a header that names that one `label`")


def _columns(table: Table, inputs: Mapping[str, Declared]) -> dict[str, list[int]]:
    """The columns of each input, by their titles. A lone input may also take all but the labels, in order."""
    titled = {name: _titled(table, name) for name in inputs}
    if len(inputs) == 1:
        ((name, declared),) = inputs.items()
        label = _label_column(table, [i for i in table.columns if table.title(i) != name])
        others = [i for i in table.columns if i != label]
        if _row_shape(declared, len(others)) or not _row_shape(declared, len(titled[name])):
            return {name: titled[name] if len(titled[name]) == len(others) else others}
    if missing := next((name for name in inputs if not titled[name]), None):
        raise IcosaError(
            f"{table.path} has no column for input {missing}: "
            f"a header must name it {missing}, or several {missing}_0, {missing}_1 and so on"
        )
    return titled


def read_csv(
    path: files.PathLike, inputs: Mapping[str, Declared], with_labels: bool, as_text: Container[str]
) -> dict[str, Array]:
    """Each line is one row of every input. The arrays named in `as_text` keep their cells as strings."""
    table = read_table(path, has_strings=any(name in as_text for name in inputs))
    columns = _columns(table, inputs)
    shapes = {}
    for name, own in columns.items():
        if (shape := _row_shape(inputs[name], len(own))) is None:
            raise _misfit(table, name, inputs[name], own)
        shapes[name] = shape
    used = {i for own in columns.values() for i in own}
    label = _label_column(table, [i for i in table.columns if i not in used]) if with_labels else None
    if label is not None:
        columns[LABELS], shapes[LABELS] = [label], ()
    numeric = [i for name, own in columns.items() if name not in as_text for i in own]
    values, arrays = table.numbers(numeric), {}  # read together, since they share a decimal mark
    for name, own in columns.items():
        if name in as_text:
            found = np.array([[row[i] for i in own] for row in table.rows.values()])
        else:
            found, values = values[:, : len(own)], values[:, len(own) :]
        arrays[name] = found.reshape(-1, *shapes[name])
    return arrays

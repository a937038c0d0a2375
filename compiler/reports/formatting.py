"""Text helpers that the reports share: counts, module paths, labelled lines and tables."""

import io
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from icosa.ir.errors import printable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def common_path(paths: list[str]) -> str:
    """Merges module paths into one, with `*` where they differ."""
    parts = [re.split(r"([./]|\d+)", path) for path in paths]
    if len({len(path) for path in parts}) > 1:
        return paths[0]
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in zip(*parts, strict=True))


def weights_text(weights: Mapping[str, Any]) -> str:
    return f"{weights['read']:,} of {weights['stored']:,} stored ({weights['share']:.1%})"


def labelled(label: str, *lines: str) -> Iterator[str]:
    """Indents the lines, with the label in the margin of the first."""
    for number, line in enumerate(lines):
        margin = "" if number else label
        yield f"{margin:<17}{line}"


def table_lines(rows: Sequence[Sequence[str]], numeric: Container[int]) -> Iterator[str]:
    """A table and a blank line, or nothing if `rows` holds only the headings. `numeric` columns align right."""
    if len(rows) < 2:
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(head, justify="right" if i in numeric else "left") for i, head in enumerate(rows[0]))
    table = Table(*columns, box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    text = io.StringIO()
    Console(file=text, width=1000, markup=False, emoji=False, color_system=None).print(table)
    yield from map(str.rstrip, text.getvalue().splitlines())
    yield ""

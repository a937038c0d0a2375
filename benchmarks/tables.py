"""Results as Markdown tables, and the places in a page that hold them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from peers import best_settings
from timing import Times

COLUMNS = ("Work", "At equal", "icosa", "Fastest peer", "Its speed", "Ratio", "Target", "Other peers")
type Cells = dict[str, str]


@dataclass(frozen=True)
class Row:
    """Times are microseconds. They are shown as a rate if the unit is `tokens`."""

    work: str
    equal: str
    ours: float
    peers: Times
    target: float | None = None
    tokens: bool = False

    def _shown(self, time: float) -> str:
        figure = float(f"{1e6 / time if self.tokens else time:.3g}")
        return f"{figure:,.10g} {'tokens/s' if self.tokens else 'us'}"

    def cells(self) -> Cells:
        (name, time), *others = best_settings(self.peers).items()
        ratio = round(time / self.ours, 2)
        target = f"{self.target:g}x, {'met' if ratio >= self.target else '**missed**'}" if self.target else ""
        rest = "; ".join(f"{peer.split(':')[0]} {self._shown(slower).split()[0]}" for peer, slower in others)
        texts = (self.work, self.equal, self._shown(self.ours), name, self._shown(time), f"{ratio:.2f}x", target, rest)
        return dict(zip(COLUMNS, texts, strict=True))


def factor(cell: str) -> float | None:
    """The number in a Ratio or Target cell."""
    return float(cell.split("x")[0]) if cell else None


def table(rows: Iterable[Cells], columns: tuple[str, ...] = COLUMNS) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (columns, *([row[name] for name in columns] for row in rows))]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def _place(page: str, section: str) -> re.Match[str] | None:
    return re.search(rf"<!-- bench:{section} -->\n(.*?)<!-- /bench:{section} -->", page, re.DOTALL)


def has_place(page: str, section: str) -> bool:
    return _place(page, section) is not None


def rewritten(page: str, section: str, text: str) -> str:
    """The page with `text` between the section's markers, or as it was if it has none."""
    place = _place(page, section)
    return f"{page[: place.start(1)]}\n{text}\n\n{page[place.end(1) :]}" if place else page


def read(page: str, section: str) -> list[Cells]:
    place = _place(page, section)
    lines = place[1].strip().splitlines()[2:] if place else []
    return [dict(zip(COLUMNS, map(str.strip, line.split("|")[1:-1]), strict=True)) for line in lines]

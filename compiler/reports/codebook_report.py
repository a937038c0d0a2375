"""The codebook report: as a table in a terminal, as JSON, and as a drawing in SVG."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np

from icosa.geometry.codebooks import uniformity
from icosa.ir.errors import printable
from icosa.ir.types import Array
from icosa.reports.formatting import counted, table_lines
from icosa.reports.report import Report
from icosa.rules.findings import Finding

_INK, _PAIRED, _UNPAIRED, _GREY = "#1c2330", "#2a6fbb", "#e08a1e", "#8a8f99"
_DRAWN, _BINS = 2000, 18


def _count(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"


def _text(x: float, y: float, text: str, colour: str = _INK, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" text-anchor="{anchor}">{escape(printable(text))}</text>'


def _disc(axes: Array, pairs: int) -> Iterator[str]:
    """Plots the axes on a disc: projected on their three principal directions, then by an equal-area map."""
    principal = np.linalg.svd(axes, full_matrices=False)[2][:3]
    shadows = np.pad(axes @ principal.T, ((0, 0), (0, 3 - len(principal))))
    shadows /= np.linalg.norm(shadows, axis=1, keepdims=True).clip(1e-12) * np.where(shadows[:, 2:] < 0, -1, 1)
    points = (200, 260) + 160 * shadows[:, :2] / np.sqrt(1 + shadows[:, 2:])
    yield f'<circle cx="200" cy="260" r="160" fill="none" stroke="{_GREY}"/>'
    drawn = range(0, len(axes), -(-len(axes) // _DRAWN))
    for i in drawn:
        colour, radius = _PAIRED if i < pairs else _UNPAIRED, 4 if len(axes) < 200 else 1.5
        yield f'<circle cx="{points[i, 0]:.1f}" cy="{points[i, 1]:.1f}" r="{radius}" fill="{colour}"/>'
    shown = f"{len(drawn):,} of the axes" if len(drawn) < len(axes) else "The axes"
    yield _text(40, 85, f"{shown}, in their three widest directions")
    yield _text(40, 450, "\u25cf from a pair", _PAIRED) + _text(160, 450, "\u25cf from one row", _UNPAIRED)


def _histogram(axes: Array) -> Iterator[str]:
    counts = np.histogram(uniformity.pair_angles(axes), _BINS, (0, np.pi / 2))[0]
    density = np.sin((np.arange(10 * _BINS) + 0.5) * np.pi / (20 * _BINS)) ** (axes.shape[1] - 2)
    shares, density = counts / max(int(counts.sum()), 1), 10 * density / density.sum()
    scale, width = 300 / max(shares.max(), density.max()), 360 / _BINS
    for i, height in enumerate(shares * scale):
        yield f'<path d="M{420 + i * width} 405v-{height:.1f}h{width - 1}V405" fill="{_GREY}"/>'
    curve = " ".join(f"{420 + (i + 0.5) * width / 10},{405 - y * scale:.1f}" for i, y in enumerate(density))
    yield f'<polyline points="{curve}" fill="none" stroke="{_INK}" stroke-width="2"/>'
    yield from (_text(420 + 4 * degrees, 422, f"{degrees}\u00b0", anchor="middle") for degrees in (0, 30, 60, 90))
    yield _text(420, 85, "Angles between axes")
    yield _text(420, 450, "\u25a0 these axes", _GREY) + _text(540, 450, "\u2014 uniform lines")


@dataclass
class CodebookReport(Report):
    """A codebook's statistics beside a random control's. No rule judges them, so the report is always `ok`."""

    name: str
    axes: Array  # [axes, D]
    measured: dict[str, Any]
    findings: list[Finding] = field(default_factory=list)

    def facts(self) -> dict[str, Any]:
        return self.measured

    def _title(self) -> str:
        own = self.measured
        zeros = f", and {counted(own['zero_rows'], 'zero row')} left out" * bool(own["zero_rows"])
        return (
            f"{self.name}: " * bool(self.name)
            + f"{counted(own['rows'], 'row')} in {own['dimension']} dimensions{zeros}"
        )

    def _verdict(self) -> str:
        own, chance = self.measured, self.measured["chance"]
        passed = f"{round(chance['clean'] * chance['trials'])} of {counted(chance['trials'], 'draw')}"
        return f"{'Projective-clean' if own['clean'] else 'Not projective-clean'}. Random rows are clean in {passed}."

    def _table(self) -> list[list[str]]:
        own = self.measured
        columns = {
            "codebook": own,
            "chance": own["chance"],
            "icosians" + " (D=4)" * (own["dimension"] != 4): own["icosians"],
        }
        forms: dict[str, tuple[str, Callable[[Any], str]]] = {
            "pairs": ("pairs", _count),
            "axes": ("axes", _count),
            "deviation": (f"deviation (within {uniformity.MAX_DEVIATION})", "{:+.4f}".format),
            "utilisation": (f"utilisation (over {uniformity.MIN_UTILISATION})", "{:.3f}".format),
            "secondary_pairs": (f"secondary pairs (up to {uniformity.MAX_SECONDARY_PAIRS})", _count),
            "clean": ("clean", lambda x: ("no", "yes")[x] if isinstance(x, bool) else f"{x:.1%}"),
            "snap_error": ("snap error, degrees", "{:.1f}".format),
            "random_axes_snap_error": ("  of as many random axes", "{:.1f}".format),
        }
        return [["", *columns]] + [
            [label, *("" if x.get(key) is None else form(x[key]) for x in columns.values())]
            for key, (label, form) in forms.items()
        ]

    def summary(self) -> Iterator[str]:
        yield from (self._title(), "")
        yield from table_lines(self._table(), range(1, 4))
        yield self._verdict()
        yield "Chance is the result for as many random rows. Rank codebooks by snap error."
        if (spread := self.measured["pentachoron_cv"]) is not None:
            yield f"Pentachoron CV: {spread:.3f}."
        if alike := self.measured["similarity"]:
            yield f"Similarity after alignment: {alike['value']:.4f}, where random axes reach {alike['chance']:.4f}."

    def to_svg(self) -> str:
        own, title = self.measured, self._title()
        snap = f"Snap error {own['snap_error']:.1f}\u00b0, by chance {own['chance']['snap_error']:.1f}\u00b0."
        shapes = [
            '<rect width="820" height="470" fill="#fff"/>',
            _text(40, 28, title if len(title) <= 100 else "..." + title[-97:]),
            _text(40, 48, f"{self._verdict()} {snap}"),
            *_disc(self.axes, own["pairs"]),
            *_histogram(self.axes),
        ]
        head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 470" font-family="sans-serif" font-size="13">'
        return "\n".join([head, *shapes, "</svg>\n"])

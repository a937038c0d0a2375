"""Plots as plain SVG text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

COLOURS = ("#1f6fb5", "#c8501e", "#2e8b57", "#7b4fa3")
_INK, _GRID = "#222", "#ddd"
_WIDTH, _LINE = 820, 16


@dataclass(frozen=True)
class _Axis:
    """Spans `values` with a margin, from pixel `start` to pixel `end`."""

    values: Sequence[float]
    start: float
    end: float
    log: bool

    def _range(self) -> tuple[float, float]:
        low, high = (math.log10(x) if self.log else x for x in (min(self.values), max(self.values)))
        margin = (high - low or 1) * 0.08
        return low - margin, high + margin

    def __call__(self, value: float) -> float:
        low, high = self._range()
        return self.start + ((math.log10(value) if self.log else value) - low) / (high - low) * (self.end - self.start)

    def ticks(self) -> list[float]:
        low, high = self._range()
        if self.log:
            decades, digits = range(math.floor(low), math.ceil(high)), (1, 2, 5) if high - low > 1 else range(1, 10)
            return [x for n in decades for digit in digits if low <= math.log10(x := digit * 10.0**n) <= high]
        unit = 10.0 ** math.floor(math.log10((high - low) / 8))
        step = next(n * unit for n in (1, 2, 5, 10) if (high - low) / (n * unit) <= 8)
        return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _tag(name: str, content: str = "", **attributes: float | str) -> str:
    texts = {key.replace("_", "-"): x if isinstance(x, str) else f"{x:.5g}" for key, x in attributes.items()}
    return f"<{name}" + "".join(f' {key}="{x}"' for key, x in texts.items()) + f">{content}</{name}>"


def _text(x: float, y: float, text: str, anchor: str = "start", fill: str = _INK, **style: str) -> str:
    return _tag("text", escape(text), x=x, y=y + 4, text_anchor=anchor, fill=fill, **style)


def _line(x1: float, y1: float, x2: float, y2: float, stroke: str = _GRID, width: float = 1) -> str:
    return _tag("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=stroke, stroke_width=width)


def _document(title: str, height: float, parts: Iterable[str]) -> str:
    frame = [_tag("rect", width=_WIDTH, height=height, fill="white"), _text(12, 18, title, font_weight="bold")]
    body = "\n".join(["", _tag("title", escape(title)), *frame, *parts, ""])
    style = {"font_family": "sans-serif", "font_size": 12, "viewBox": f"0 0 {_WIDTH} {height}"}
    return _tag("svg", body, xmlns="http://www.w3.org/2000/svg", width=_WIDTH, height=height, **style) + "\n"


def ratio_bars(title: str, groups: Mapping[str, Sequence[tuple[str, float, float | None]]]) -> str:
    """A bar from 1x for each `(label, ratio, target)`, on a log scale, with a tick at the target."""
    values = [value for bars in groups.values() for _, *pair in bars for value in pair if value]
    x, y, parts = _Axis([1, *values], 400, _WIDTH - 60, log=True), 40, []
    for heading, bars in groups.items():
        parts.append(_text(12, y := y + 1.5 * _LINE, heading, font_weight="bold"))
        for label, ratio, target in bars:
            parts += [
                _text(24, y := y + _LINE, label),
                _line(x(1), y, x(ratio), y, COLOURS[ratio < (target or 1)], 10),
                _text(_WIDTH - 12, y, f"{ratio:.2f}x", "end"),
                *([_line(x(target), y - 7, x(target), y + 7, _INK, 2)] if target else []),
            ]
    grid = [_line(x(at), 54, x(at), y + 10) + _text(x(at), 44, f"{at:g}x", "middle") for at in x.ticks()]
    return _document(title, y + 24, [*grid, *parts])


def scatter(
    title: str, series: Mapping[str, Sequence[tuple[str, float, float]]], x_name: str, y_name: str, log_x: bool = True
) -> str:
    """A labelled point for each `(label, x, y)`, and a colour for each series."""
    _, xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    x, y = _Axis(xs, 70, _WIDTH - 90, log_x), _Axis(ys, 430, 60, log=False)
    parts = [_text(_WIDTH / 2, 466, x_name, "middle"), _text(12, 44, y_name)]
    parts += [_line(x(at), y.start, x(at), y.end) + _text(x(at), 444, f"{at:,.10g}", "middle") for at in x.ticks()]
    parts += [_line(x.start, y(at), x.end, y(at)) + _text(62, y(at), f"{at:,.10g}", "end") for at in y.ticks()]
    for number, (name, points) in enumerate(series.items()):
        colour = COLOURS[number % len(COLOURS)]
        parts.append(_text(_WIDTH - 12, 18 + number * _LINE, f"● {name}", "end", colour))
        for label, across, up in points:
            others = zip(map(x, xs), map(y, ys), strict=True)
            crowded = any(0 < right - x(across) < 7 * len(label) and abs(level - y(up)) < 12 for right, level in others)
            parts.append(_tag("circle", cx=x(across), cy=y(up), r=4, fill=colour))
            parts.append(_text(x(across) + (-8 if crowded else 8), y(up), label, "end" if crowded else "start"))
    return _document(title, 484, parts)

"""The parity report: as tables in a terminal, as JSON, and as one HTML page that loads nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from icosa.ir.errors import printable
from icosa.reports.formatting import table_lines
from icosa.reports.gap_text import agreement_text, comparator_lines, divergence_text, is_understated
from icosa.reports.report import Report
from icosa.rules.findings import Finding

PARTS = ("weight_rounding", "kernel", "end_to_end")
_STYLE = """body{font:15px/1.5 system-ui,sans-serif;color:#1c2330;background:#fff;
max-width:60rem;margin:2rem auto;padding:0 1rem}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}th,td{padding:.25rem .7rem;text-align:right;
border-bottom:1px solid #d8dce3}th:first-child,td:first-child{text-align:left;overflow-wrap:anywhere}
svg{max-width:100%;font-size:12px}.fail{color:#b3261e}.scroll{overflow-x:auto}h2{margin-top:2rem}"""
_COLOURS = ("#2a6fbb", "#e08a1e", "#8a8f99")


def _bars(labels: Sequence[str], series: dict[str, list[float]], form: str, errors: Sequence[float] = ()) -> str:
    """Horizontal bars, a group for each label, with whiskers of one standard error if there are any."""
    ends = [
        x + sign * error
        for values in series.values()
        for x, error in zip(values, errors or [0] * len(labels), strict=True)
        for sign in (-1, 1)
    ]
    low, span = min(0, *ends), (max(0, *ends) - min(0, *ends)) or 1
    pitch, top = 13 * len(series) + 10, 26 * (len(series) > 1)

    def at(value: float) -> float:
        return round(230 + 560 * (value - low) / span, 1)

    shapes = []
    for column, (name, values) in enumerate(series.items()):
        if top:
            shapes.append(f'<rect x="{230 + 210 * column}" y="3" width="11" height="11" fill="{_COLOURS[column]}"/>')
            shapes.append(f'<text x="{247 + 210 * column}" y="13">{name}</text>')
        for row, value in enumerate(values):
            y, error = top + pitch * row + 13 * column, errors[row] if errors else 0
            left, width = at(min(value, 0)), round(abs(at(value) - at(0)), 1)
            shapes.append(f'<rect x="{left}" y="{y}" width="{width}" height="11" fill="{_COLOURS[column]}"/>')
            shapes.append(f'<path d="M{at(value - error)} {y + 5.5}H{at(value + error)}" stroke="#1c2330"/>')
            shapes.append(f'<text x="{at(max(value + error, 0)) + 5}" y="{y + 10}">{value:{form}}</text>')
    for row, label in enumerate(labels):
        text = escape(printable(label if len(label) <= 32 else "..." + label[-29:]))
        shapes.append(f'<text x="220" y="{top + pitch * row + 6.5 * len(series) + 3}" text-anchor="end">{text}</text>')
    height = top + pitch * len(labels)
    axis = f'<path d="M{at(0)} {top}V{height - 10}" stroke="#1c2330"/>'
    return f'<svg viewBox="0 0 880 {height}" role="img">{"".join(shapes)}{axis}</svg>'


def _html_table(rows: list[list[str]]) -> str:
    cells = (
        "".join(f"<{tag}>{escape(printable(cell))}</{tag}>" for cell in row)
        for row, tag in zip(rows, ["th"] + ["td"] * len(rows), strict=False)
    )
    return f'<div class="scroll"><table>{"".join(f"<tr>{row}</tr>" for row in cells)}</table></div>'


@dataclass
class ParityReport(Report):
    measured: dict[str, Any]
    findings: list[Finding]

    def facts(self) -> dict[str, Any]:
        return self.measured

    def _totals(self) -> list[list[str]]:
        parts, rows = [self.measured[name] for name in PARTS], [["", *(name.replace("_", " ") for name in PARTS)]]

        def add(label: str, key: str, form: Any) -> None:
            if parts[0].get(key) is not None:
                rows.append([label, *(form(part[key]) for part in parts)])

        unit = parts[0].get("loss", {}).get("unit")
        add(f"loss, {unit}", "loss", lambda x: f"{x['before']:.4f} -> {x['after']:.4f}")
        add("  gap", "loss", lambda x: f"{x['gap']:+.4f} +- {x['standard_error']:.4f}")
        add("top-1 accuracy", "top1", lambda x: f"{x['before']:.2%} -> {x['after']:.2%}")
        add("  rows lost, gained", "top1", lambda x: f"{x['lost']:,}, {x['gained']:,}")
        add("cosine", "cosine", divergence_text)
        add("KL, nats", "kl", divergence_text)
        add("  median, 99th percentile", "kl", lambda x: f"{x['median']:.5f}, {x['p99']:.4f}")
        if "top1_agreement" in parts[0]:
            rows.append(["top-1 agreement", *map(agreement_text, parts)])
        add("  near ties, changed", "near_ties", lambda x: f"{x['rows']:,}, {x['changed']:,}")
        for name in self.measured["end_to_end"].get("agreement", ()):
            shares = (part.get("agreement", {}).get(name) for part in parts)
            rows.append([f"agreement of {name}", *("" if x is None else f"{x:.2%}" for x in shares)])
        add("score error, RMS", "relative_rms", "{:.2%}".format)
        for name, figures in self.measured["end_to_end"]["outputs"].items():
            if is_understated(figures):
                rows.append(
                    [f"  of {name}, balanced", *(f"{x['outputs'][name].get('balanced_rms', 0):.2%}" for x in parts)]
                )
        add("rows", "rows", "{:,}".format)
        return rows

    def _layers(self) -> list[list[str]]:
        heads = ["map", "added", "rounding", "kernel", "drift", "flips", "clamped", "degrees", "precision"]
        shares = ("added", "rounding", "kernel", "drift", "route_flips")
        return [heads] + [
            [
                x["place"],
                *(f"{x[name]:.2%}" for name in shares),
                f"{x['saturations']:,}",
                f"{x['angle_degrees']:.2f}",
                x["precision"],
            ]
            for x in self.measured["layers"]
        ]

    def _codebooks(self) -> list[list[str]]:
        heads = ["codebook agreement", "codewords", "choices", *(name.replace("_", " ") for name in PARTS)]
        return [heads] + [
            [x["place"], f"{x['codewords']:,}", f"{x['choices']:,}", *(f"{x[name]:.2%}" for name in PARTS)]
            for x in self.measured["codebooks"]
        ]

    def _divergence(self) -> Iterator[str]:
        if (found := self.measured["divergence"]) and found["token"] is None:
            yield f"Greedy generation matches the float model for all {found['of']} tokens."
        elif found:
            layer = f" The error there first grows large in map {found['layer']}." if found["layer"] else ""
            choice = f"token {found['served']} in place of {found['float']}"
            yield f"Greedy generation diverges from the float model after {found['token']} tokens ({choice}).{layer}"

    def summary(self) -> Iterator[str]:
        yield from table_lines(self._totals(), range(1, 4))
        yield from table_lines(self._layers(), range(1, 8))
        yield from table_lines(self._codebooks(), range(1, 6))
        yield from self._divergence()
        yield from comparator_lines(self.measured)

    def to_html(self) -> str:
        layers, names = self.measured["layers"], [name.replace("_", " ") for name in PARTS]
        if "loss" in self.measured["kernel"]:
            losses = [self.measured[name]["loss"] for name in PARTS]
            title = f"Loss gap in {losses[0]['unit']}, with one standard error"
            causes = _bars(names, {"gap": [x["gap"] for x in losses]}, "+.4f", [x["standard_error"] for x in losses])
        else:
            title = "Relative RMS error of the outputs"
            causes = _bars(names, {"error": [self.measured[name]["relative_rms"] or 0 for name in PARTS]}, ".2%")
        series = {"added by weight rounding": "rounding", "added by the kernel": "kernel", "inherited drift": "drift"}
        body = [
            "<h1>Parity report</h1>",
            f"<p>{'Within the bar.' if self.ok else '<strong class=fail>Over the bar.</strong>'}</p>",
            *(f"<p class=fail>{x.severity}: {escape(printable(x.message))}</p>" for x in self.findings),
            _html_table(self._totals()),
            *(f"<p>{escape(printable(line))}</p>" for line in (*self._divergence(), *comparator_lines(self.measured))),
            f"<h2>{title}</h2>{causes}",
        ]
        if layers:
            plot = _bars(
                [x["place"] for x in layers], {name: [x[key] for x in layers] for name, key in series.items()}, ".2%"
            )
            body += [f"<h2>Relative RMS error at each map</h2>{plot}", _html_table(self._layers())]
        if self.measured["codebooks"]:
            body += ["<h2>Codebooks</h2>", _html_table(self._codebooks())]
        head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Parity report</title>'
        return "\n".join(['<!doctype html><html lang="en">', head, f"<style>{_STYLE}</style>", *body, "</html>"])

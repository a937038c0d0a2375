"""An artifact's manifest as text: the summary that `compile` prints, and the whole for `inspect`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from textwrap import shorten
from typing import Any

from icosa.ir.errors import printable
from icosa.reports.formatting import counted, labelled, weights_text
from icosa.reports.gap_text import gap_lines, unmeasured_lines
from icosa.reports.precision_text import is_plain, precision_summary, precision_table
from icosa.reports.report import Report, tally_recorded
from icosa.rules.findings import Finding

_GAP_MEASURES = {"snap": "RMS weight error", "table": "error at most", "clamp": ""}
_MAPS_IN_A_SUMMARY = 12


def _bytes_a_step(weights: Mapping[str, Any]) -> str:
    if "bytes_by_target" not in weights:  # a manifest of format 1
        return f"{weights['bytes_read']:,} as the file stores them; `icosa bench` counts what a target reads"
    names: dict[int, list[str]] = {}
    for name, count in weights["bytes_by_target"].items():
        names.setdefault(count, []).append(name)
    return "; ".join(f"{count:,} on {', '.join(targets)}" for count, targets in names.items())


def _summary_lines(manifest: Mapping[str, Any]) -> Iterator[str]:
    findings, maps, weights = manifest["findings"], manifest["maps"], manifest["weights"]
    broken = {x["decision"] for x in findings if x["waiver"] or x["severity"] == "error"}
    passed = ", ".join(decision for decision in manifest["decisions"] if decision not in broken) or "none"
    yield from labelled("status", f"{manifest['status']} ({tally_recorded(findings)})")
    yield from labelled("rules passed", f"{passed} (policy {manifest['policy']})")
    blocks = f"{counted(maps['blocks'], 'block')} at {maps['bits_per_block']} bits"
    yield from labelled("size", f"{manifest['bytes']:,} bytes: {counted(maps['count'], 'map')}, {blocks}")
    yield from labelled("precision", *precision_summary(maps))
    yield from labelled("weights read", weights_text(weights))
    yield from labelled("bytes a step", _bytes_a_step(weights))
    if strings := (manifest.get("labels") or {}).get("strings"):
        yield from labelled("labels", printable(f"served as their positions in: {shorten(', '.join(strings), 200)}"))
    gap, fresh = manifest["export_gap"], manifest["fresh_gap"]
    if gap or not fresh:
        yield from labelled("export gap", *(gap_lines(gap) if gap else unmeasured_lines(manifest.get("made_up_check"))))
    if fresh:
        yield from labelled("on fresh data", *gap_lines(fresh))
    if calibration := manifest["calibration"]:
        outcome = "" if calibration.get("kept", True) else "; dropped, since it did not help on held-out rows"
        yield from labelled(
            "calibration", f"{counted(calibration['rows'], 'row')}, not used to measure the gap{outcome}"
        )
    if gap and gap["saturated"]:
        yield from labelled("saturation", f"{counted(gap['saturated'], 'value')} clamped on the held-out rows")


@dataclass
class CompileReport(Report):
    findings: list[Finding]
    manifest: dict[str, Any]

    def facts(self) -> dict[str, Any]:
        return self.manifest

    def summary(self) -> Iterator[str]:
        yield from _summary_lines(self.manifest)
        if not is_plain(maps := self.manifest["maps"]):
            yield from precision_table(maps, _MAPS_IN_A_SUMMARY)


def _recorded_finding(finding: Mapping[str, Any]) -> str:
    text = f"{finding['decision']} {finding['rule']}: {finding['message']}"
    return f"{text} (waived: {finding['waiver']})" if finding["waiver"] else text


def _approximation(gap: Mapping[str, Any]) -> str:
    """One line for a snap, table or clamp: what it is, the error that it adds, and where."""
    parts = [gap["what"]]
    if "error" in gap:
        parts.append(f"{_GAP_MEASURES[gap['kind']]} {gap['error']:.2%}")
    if "output_error" in gap:
        parts.append(f"adding {gap['output_error']:.2%} to its output")
    if "clamped" in gap:
        parts.append(f"{gap['clamped']:,} values clamped")
    return f"{', '.join(parts)}  ({gap['where']})"


def manifest_text(manifest: Mapping[str, Any]) -> str:
    """All that an artifact records, for `icosa inspect`."""
    lines = [
        *labelled("format", f"{manifest['format']}, written by icosa {manifest['icosa']}"),
        *_summary_lines(manifest),
    ]
    lines += labelled("source SHA-256", manifest["source_sha256"])
    for kind in ("inputs", "outputs", "states"):
        lines += labelled(kind, *(f"{name}: {x['type']} {x['shape']}" for name, x in manifest[kind].items()))
    if sheet := manifest["sheet"]:
        lines += labelled("sheet", *(f"{name}: {value}" for name, value in sheet.items() if value))
    lines += labelled("findings", *map(_recorded_finding, manifest["findings"]))
    lines += precision_table(manifest["maps"])
    for kind in _GAP_MEASURES:
        lines += labelled(f"{kind}s", *(_approximation(gap) for gap in manifest["gaps"] if gap["kind"] == kind))
    return "\n".join(map(printable, lines))

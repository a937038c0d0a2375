"""What the verbs return. A report prints as text, and gives the same facts as JSON."""

import io
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from icosa.ir import usage
from icosa.ir.errors import IcosaError, printable
from icosa.ir.graph import Node, Program
from icosa.ir.ops import MAPS
from icosa.rules.catalogue import RULES
from icosa.rules.findings import Finding
from icosa.rules.policy import refuses
from icosa.rules.policy_file import load_policy
from icosa.rules.sarif import to_sarif
from icosa.rules.sums.density import counts_blocks

if TYPE_CHECKING:
    from icosa.backends.audit.opcodes import Audit


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _common_path(paths: list[str]) -> str:
    """Module paths as one, with `*` where they differ."""
    parts = [re.split(r"([./]|\d+)", path) for path in paths]
    if len({len(path) for path in parts}) > 1:
        return paths[0]
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in zip(*parts, strict=True))


def _finding_lines(finding: Finding) -> Iterator[str]:
    yield f"{'waived' if finding.waiver else finding.severity}[{finding.decision} {finding.rule}]: {finding.message}"
    if places := finding.places:
        place = replace(places[0], scope=_common_path([place.scope for place in places]))
        yield f"  --> {place}" + f"  ({len(places)} places)" * (len(places) > 1)
        if place.code:
            yield f"   |  {place.code}"
    if finding.note:
        yield f"   = {finding.note}"
    if finding.waiver:
        yield f"   = waived: {finding.waiver}"
    else:
        yield f"   = help: {RULES[finding.rule].help}; see `icosa explain {finding.rule}`"
    yield ""


def _tally(findings: list[dict[str, Any]]) -> str:
    kinds = Counter("waiver" if finding["waiver"] else finding["severity"] for finding in findings)
    return ", ".join(counted(count, kind) for kind, count in sorted(kinds.items())) or "no findings"


def tally(findings: list[Finding]) -> str:
    return _tally([finding.to_json() for finding in findings])


def _weights(weights: Mapping[str, Any]) -> str:
    return f"{weights['read']:,} of {weights['stored']:,} stored ({weights['share']:.1%})"


def is_understated(figures: Mapping[str, float]) -> bool:
    """Whether an output's plain RMS error hides a much larger one in its smaller values."""
    return figures.get("balanced_rms", 0) > 2 * figures.get("relative_rms", 0) + 0.001


def comparator_lines(measured: Mapping[str, Any]) -> Iterator[str]:
    """Nothing if ONNX Runtime ran the float model."""
    if measured.get("comparator") == "NumPy":
        yield "the float side is icosa's own import, in NumPy, so a fault in importing would not show"
        yield f"ONNX Runtime was not used: {measured.get('comparator_reason', 'it could not run the model')}"


def _unmeasured_lines(check: Mapping[str, Any] | None) -> Iterator[str]:
    yield "not measured: there was no data"
    if check and check["rows"]:
        errors = f"{check['error_with_snapping']:.4f}, and {check['error']:.4f} apart from snapped weights"
        yield f"on {counted(check['rows'], 'made-up row')}, the error is {errors}"
        yield from comparator_lines(check)
    elif check:
        yield "not checked either: no input could be made up that the model takes"


def _gap_lines(gap: Mapping[str, Any]) -> Iterator[str]:
    if loss := gap.get("loss"):
        change = f"{loss['gap']:+.4f} +- {loss['standard_error']:.4f}"
        yield f"{change} {loss['unit']} ({loss['before']:.4f} -> {loss['after']:.4f})"
    if top1 := gap.get("top1"):
        change = f"{100 * top1['gap']:+.2f} +- {100 * top1['standard_error']:.2f}"
        yield f"{change} points of top-1 accuracy ({top1['before']:.2%} -> {top1['after']:.2%})"
    for name, share in gap.get("agreement", {}).items():
        yield f"{share:.2%} of {name} is the float model's"
    agreement = f", top-1 agreement {gap['top1_agreement']:.2%}" if "top1_agreement" in gap else ""
    error = "measured" if gap["relative_rms"] is None else f"relative RMS error {gap['relative_rms']:.4f}{agreement},"
    yield f"{error} on {counted(gap['rows'], 'row')}"
    for name, figures in gap.get("outputs", {}).items():
        if is_understated(figures):
            yield f"{figures['balanced_rms']:.4f} in {name}, once its largest values hide nothing"
    yield from comparator_lines(gap)


def _rows(label: str, *lines: str) -> Iterator[str]:
    return (f"{'' if number else label:<17}{line}" for number, line in enumerate(lines))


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
    yield from _rows("status", f"{manifest['status']} ({_tally(findings)})")
    yield from _rows("rules passed", f"{passed} (policy {manifest['policy']})")
    blocks = f"{counted(maps['blocks'], 'block')} at {maps['bits_per_block']} bits"
    yield from _rows("size", f"{manifest['bytes']:,} bytes: {counted(maps['count'], 'map')}, {blocks}")
    yield from _rows("weights read", _weights(weights))
    yield from _rows("bytes a step", _bytes_a_step(weights))
    gap, fresh = manifest["export_gap"], manifest["fresh_gap"]
    if gap or not fresh:
        yield from _rows("export gap", *(_gap_lines(gap) if gap else _unmeasured_lines(manifest.get("made_up_check"))))
    if fresh:
        yield from _rows("on fresh data", *_gap_lines(fresh))
    if calibration := manifest["calibration"]:
        yield from _rows("calibration", f"{counted(calibration['rows'], 'row')}, kept apart from those")
    if gap and gap["saturated"]:
        yield from _rows("saturation", f"{counted(gap['saturated'], 'value')} clamped on those rows")


class Report(ABC):
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not refuses(self.findings)

    @abstractmethod
    def summary(self) -> Iterator[str]: ...

    @abstractmethod
    def facts(self) -> dict[str, Any]: ...

    def to_json(self) -> dict[str, Any]:
        return self.facts() | {"findings": [finding.to_json() for finding in self.findings]}

    def to_sarif(self) -> dict[str, Any]:
        return to_sarif(self.findings)

    def __str__(self) -> str:
        lines = [line for finding in self.findings for line in _finding_lines(finding)]
        return "\n".join(map(printable, [*lines, *self.summary()]))


class RuleError(IcosaError):
    """A rule or a bar failed. `report` holds every finding."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report


def table_lines(rows: Sequence[Sequence[str]], numeric: Container[int]) -> Iterator[str]:
    """A table under the headings in its first row, and a blank line. With no other row it gives nothing."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(head, justify="right" if i in numeric else "left") for i, head in enumerate(rows[0]))
    table = Table(*columns, box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    text = io.StringIO()
    Console(file=text, width=1000, markup=False, emoji=False, color_system=None).print(table)
    yield from [*map(str.rstrip, text.getvalue().splitlines()), ""] if rows[1:] else []


def _describe_map(node: Node) -> dict[str, Any]:
    weights, attributes = node.inputs[1], node.attributes
    return {
        "place": node.location.scope or weights.name,
        "kind": "quaternion" if attributes["components"] == 4 else "real",
        "route": attributes["route"],
        "fan_in": f"{attributes['fan_in']} {'blocks' if counts_blocks(node) else 'channels'}",
        "weights_read": usage.elements_read(node, weights) * usage.scalars(weights),
    }


def _map_table(maps: list[dict[str, Any]]) -> Iterator[str]:
    """One row for maps that are alike and whose paths differ only in numbers."""
    groups: dict[tuple[Any, ...], list[str]] = {}
    for place, *facts in map(dict.values, maps):
        groups.setdefault((re.sub(r"\d+", "", place), *facts), []).append(place)
    rows: list[tuple[str, ...]] = [("map", "count", "kind", "route", "fan-in", "weights read")]
    rows += [(_common_path(places), str(len(places)), *key[1:-1], f"{key[-1]:,}") for key, places in groups.items()]
    return table_lines(rows, (1, 5))


class LintReport(Report):
    def __init__(self, policy: str, findings: list[Finding], program: Program) -> None:
        self.policy, self.findings, self.weights = policy, findings, usage.weight_counts(program)
        self.maps = [_describe_map(node) for node in program.nodes if node.op in MAPS]

    def facts(self) -> dict[str, Any]:
        return {"policy": self.policy, "weights": self.weights, "maps": self.maps}

    def summary(self) -> Iterator[str]:
        yield from _map_table(self.maps)
        yield f"{tally(self.findings)} under policy {self.policy}"
        if self.weights["stored"]:
            yield f"weights read per step: {_weights(self.weights)}"


@dataclass
class TrainingReport(Report):
    policy: str
    findings: list[Finding]
    ops: int
    forward: int  # multiply-adds
    backward: int

    def facts(self) -> dict[str, Any]:
        return {
            "policy": self.policy,
            "ops": self.ops,
            "multiply_adds": {"forward": self.forward, "backward": self.backward},
        }

    def summary(self) -> Iterator[str]:
        yield f"{tally(self.findings)} under policy {self.policy}, in {counted(self.ops, 'op')} of training;"
        yield f"multiply-adds in matrix products: {self.forward:,} forward, {self.backward:,} backward"


@dataclass
class CompileReport(Report):
    findings: list[Finding]
    manifest: dict[str, Any]

    def facts(self) -> dict[str, Any]:
        return self.manifest

    def summary(self) -> Iterator[str]:
        return _summary_lines(self.manifest)


class AuditReport(Report):
    def __init__(self, target: str, audits: list[Audit]) -> None:
        self.target, self.audits = target, audits
        self.findings = load_policy().judge(
            Finding(rule, f"the {audit.form} for {target} has {count} of {opcode}")
            for audit in audits
            for (rule, opcode), count in audit.violations.items()
        )

    def facts(self) -> dict[str, Any]:
        forms = {x.form: {"instructions": x.instructions, "counted": dict(x.counted)} for x in self.audits}
        return {"target": self.target, "code": forms}

    def summary(self) -> Iterator[str]:
        for audit in self.audits:
            verdict = "FAILED" if audit.violations else "no float, multiply, divide or library call"
            if audit.multiplies and not audit.violations:
                verdict = f"no float, divide or library call; {audit.multiplies:,} multiply, as the policy allows"
            yield f"{self.target} {audit.form}: {counted(audit.instructions, 'instruction')}, {verdict}"
            if audit.counted:
                yield "  only moving or shifting bits: " + ", ".join(
                    f"{n} {op}" for op, n in audit.counted.most_common()
                )


def manifest_text(manifest: Mapping[str, Any]) -> str:
    """All that an artifact records, for `icosa inspect`."""
    lines = [*_rows("format", f"{manifest['format']}, written by icosa {manifest['icosa']}"), *_summary_lines(manifest)]
    lines += _rows("source SHA-256", manifest["source_sha256"])
    for kind in ("inputs", "outputs", "states"):
        lines += _rows(kind, *(f"{name}: {x['type']} {x['shape']}" for name, x in manifest[kind].items()))
    if sheet := manifest["sheet"]:
        lines += _rows("sheet", *(f"{name}: {value}" for name, value in sheet.items() if value))
    waivers = [f" (waived: {x['waiver']})" * bool(x["waiver"]) for x in manifest["findings"]]
    findings = zip(manifest["findings"], waivers, strict=True)
    lines += _rows("findings", *(f"{x['decision']} {x['rule']}: {x['message']}{waiver}" for x, waiver in findings))
    for kind, measure in (("snap", "RMS weight error"), ("table", "error at most"), ("clamp", "")):
        gaps = [x for x in manifest["gaps"] if x["kind"] == kind]
        errors = [f", {measure} {x['error']:.2%}" if "error" in x else "" for x in gaps]
        errors = [
            error
            + (f", adding {x['output_error']:.2%} to its output" if "output_error" in x else "")
            + (f", {x['clamped']:,} values clamped" if "clamped" in x else "")
            for x, error in zip(gaps, errors, strict=True)
        ]
        lines += _rows(f"{kind}s", *(f"{x['what']}{e}  ({x['where']})" for x, e in zip(gaps, errors, strict=True)))
    return "\n".join(map(printable, lines))

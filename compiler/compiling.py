"""The verbs that compile a float model, or measure it against its artifact."""

import os
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from icosa.frontend.source import open_source
from icosa.geometry import alphabet
from icosa.ir import files, usage
from icosa.ir.artifact import Artifact, is_artifact
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Program
from icosa.ir.ports import Interface, Port
from icosa.linting import MODEL_RULES, listed
from icosa.measure import comparators, gap
from icosa.measure.rows import Data, Rows
from icosa.pipeline import Pipeline
from icosa.reports import CompileReport, LintReport, ParityReport, RuleError
from icosa.rules import sheet as sheets
from icosa.rules.catalogue import RULES
from icosa.rules.findings import Finding
from icosa.rules.policy import refuses, status
from icosa.rules.policy_file import load_policy
from icosa.session import Session, describe

DataLike = files.PathLike | Mapping[str, Any]


def _run_float(pipeline: Pipeline, served: Program, rows: Rows | None) -> tuple[comparators.Arrays, str]:
    """With no rows, it only checks that the model's samples are independent."""
    ranges = {x.name: x.bounds for x in served.inputs}
    batched = comparators.takes_batches(pipeline.source, pipeline.simplified, pipeline.shapes or {}, ranges)
    return comparators.run_source(pipeline.source, pipeline.simplified, batched, rows.inputs) if rows else ({}, "")


def _ports(ports: Mapping[str, Port]) -> dict[str, Any]:
    return {
        name: {"shape": list(x.node.shape), "type": "float" if x.is_float else "integer"} for name, x in ports.items()
    }


def _check_output(output: files.PathLike) -> None:
    path = Path(output)
    if not path.parent.is_dir():
        raise IcosaError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not (path.is_file() and (path.suffix.lower() == ".icosa" or is_artifact(path))):
        raise IcosaError(f"{path} exists and is not an artifact: it will not be overwritten")


def compile(
    model: Any,
    output: files.PathLike,
    example_inputs: Any = None,
    *,
    data: DataLike | None = None,
    sheet: files.PathLike | None = None,
    policy: files.PathLike = "lawful",
    strict: bool = False,
    waive: str | Iterable[str] = (),
    snap: str = "nearest",
    factory: str | None = None,
    progress: Callable[[str], object] = lambda _: None,
) -> CompileReport:
    """Writes the artifact, or raises `RuleError` with every finding and leaves `output` as it was.

    The export gap is measured on `data`, or else on the file that the sheet names.
    """
    rules = load_policy(policy, strict, listed(waive))
    _check_output(output)
    registered = sheets.Sheet.load(sheet) if sheet else None
    data = registered.evaluation if data is None and registered else data
    held_out = Data.load(data) if data is not None else None

    progress("importing the model")
    pipeline = Pipeline(open_source(model, example_inputs, factory), held_out.shapes if held_out else {})
    progress("checking the rules")
    pipeline.require_weights()
    findings = list(pipeline.findings(rules))
    model_hash, weights = sheets.weights_hash(pipeline.recognised), usage.weight_counts(pipeline.recognised)
    if not registered:
        findings.append(Finding("no-sheet", "no sheet registers this experiment"))
    else:
        findings += registered.findings(model_hash, held_out.sha256() if held_out else None)
        findings += (
            [] if held_out else [Finding("sheet-incomplete", "there is no data, so the export gap is not measured")]
        )
    if refuses(rules.judge(findings)):
        raise RuleError(LintReport(rules.name, rules.judge(findings, MODEL_RULES), pipeline.judged))

    progress("snapping and lowering")
    lowered = pipeline.lowered(snap)
    interface = Interface.of(lowered.program)
    rows = held_out.rows(interface) if held_out else None
    progress("building and auditing the machine code")
    session = Session(Artifact(lowered.program, {}))
    progress("measuring the export gap")
    served = session.advance(rows.inputs, rows.steps, rows.streams) if rows else {}
    trained, comparator = _run_float(pipeline, lowered.program, rows)
    measured, bar = None, registered.bar if registered else rules.bar
    if rows:
        measured = gap.compare(interface, rows, trained, served)
        findings += gap.over_the_bar(measured, bar)
        measured |= {"comparator": comparator, "saturated": session.saturated}

    judged = rules.judge(findings, RULES)
    maps = [node for node in lowered.program.nodes if node.op == "icosian_map"]
    manifest = {
        "icosa": version("icosa"),
        "status": status(judged),
        "source_sha256": model_hash,
        "policy": rules.name,
        "decisions": rules.decisions,
        "findings": [finding.to_json() for finding in judged],
        "sheet": registered.record() if registered else None,
        "inputs": _ports(interface.inputs),
        "outputs": _ports(interface.outputs),
        "states": _ports(interface.states),
        "maps": {
            "count": len(maps),
            "blocks": sum(node.inputs[1].size for node in maps),
            "bits_per_block": alphabet.BITS,
            "snap": snap,
        },
        "weights": weights | {"bytes_read": usage.byte_counts(lowered.program)[0]},
        "settings": rules.settings,
        "bar": bar,
        "export_gap": measured,
        "gaps": lowered.gaps,
    }
    artifact = Artifact(lowered.program, manifest)
    content = artifact.to_bytes()
    report = CompileReport(judged, describe(artifact, len(content)))
    if not report.ok:
        raise RuleError(report)
    files.write_atomically(output, content)
    return report


def parity(
    artifact: files.PathLike, model: Any, example_inputs: Any = None, *, data: DataLike, factory: str | None = None
) -> ParityReport:
    """Splits the export gap by a second float comparator: the model with the artifact's snapped weights."""
    stored, held_out = Artifact.load(artifact), Data.load(data)
    pipeline = Pipeline(open_source(model, example_inputs, factory), held_out.shapes)
    if sheets.weights_hash(pipeline.recognised) != stored.manifest["source_sha256"]:
        raise IcosaError(f"{artifact} was compiled from other weights than those of {pipeline.source.name}")
    session = Session(stored)
    rows = held_out.rows(session.interface)
    served = session.advance(rows.inputs, rows.steps, rows.streams)
    trained, _ = _run_float(pipeline, stored.program, rows)
    rounded = pipeline.with_snapped_weights(pipeline.lowered(stored.manifest["maps"]["snap"]))
    snapped = comparators.run_program(rounded, rows.inputs)
    pairs = {"weight_rounding": (trained, snapped), "kernel": (snapped, served), "end_to_end": (trained, served)}
    parts = {name: gap.compare(session.interface, rows, *pair) for name, pair in pairs.items()}
    return ParityReport(parts, load_policy().judge(gap.over_the_bar(parts["end_to_end"], stored.manifest["bar"])))


def draft_sheet(
    model: Any,
    output: files.PathLike,
    example_inputs: Any = None,
    *,
    data: DataLike | None = None,
    factory: str | None = None,
) -> None:
    """Writes a sheet that `compile` accepts as it stands, as a candidate. It never overwrites one."""
    if Path(output).exists():
        raise IcosaError(f"{output} exists and will not be overwritten")
    held_out = Data.load(data) if data is not None else None
    pipeline = Pipeline(open_source(model, example_inputs, factory), (held_out and held_out.shapes) or None)
    fields = {"model.sha256": sheets.weights_hash(pipeline.recognised)}
    if held_out:
        fields["data.evaluation_sha256"] = held_out.sha256()
    if isinstance(data, str | os.PathLike):
        fields["data.evaluation"] = Path(
            os.path.relpath(Path(data).resolve(), Path(output).resolve().parent)
        ).as_posix()
    files.write_atomically(output, sheets.draft(fields).encode(errors="replace"))

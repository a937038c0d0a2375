"""`icosa compile`: checks the rules, snaps and lowers, measures the export gap, and writes the artifact."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from icosa.backends.targets.traffic import bytes_read_by_target
from icosa.commands import outputs
from icosa.commands.compile_options import Datasets, Options, choose_snap, load_datasets, load_tokenizer
from icosa.commands.lint import MODEL_RULES, listed
from icosa.frontend.source import Hints, open_source
from icosa.geometry.icosian.snap import SnappedMap
from icosa.ir import usage
from icosa.ir.artifact import files
from icosa.ir.artifact.container import TOKENIZER, Artifact
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program
from icosa.ir.ports import Interface
from icosa.ir.types import Array
from icosa.lowering.lower import Lowered
from icosa.measure import comparators, gap, made_up
from icosa.measure.kinds import output_kinds
from icosa.measure.layers import Probed
from icosa.measure.rows import Data, DataLike
from icosa.pipeline import Pipeline
from icosa.quantise import calibration as snapping
from icosa.reports.compile_report import CompileReport
from icosa.reports.lint_report import LintReport
from icosa.reports.manifest import artifact_status, describe_interface, describe_maps
from icosa.reports.report import RuleError
from icosa.rules import sheet as sheets
from icosa.rules.catalogue import ERROR, RULES
from icosa.rules.findings import Finding
from icosa.rules.policy import refuses
from icosa.rules.policy_file import load_policy
from icosa.serving.machine_code import check_backend
from icosa.serving.session import Session, describe


@dataclass(frozen=True)
class _Quantised:
    """The integer program, and the snapped weights that it was lowered from."""

    snaps: dict[Node, SnappedMap]
    lowered: Lowered
    held_out: Data | None  # the rows that calibration left for measuring
    calibration: dict[str, Any] | None = None  # the manifest's record of it


@dataclass(frozen=True)
class _Measured:
    """How far the machine code is from the float model, as the manifest records it."""

    export_gap: dict[str, Any] | None
    fresh_gap: dict[str, Any] | None
    made_up_check: made_up.Check | None  # stands in for both when there is no data
    gaps: list[dict[str, Any]]  # each approximation, with its cost if there are held-out rows
    findings: list[Finding]


def compile(
    model: Any,
    output: files.PathLike,
    example_inputs: Any = None,
    *,
    data: DataLike | None = None,
    calibration: DataLike | None = None,
    fresh: DataLike | None = None,
    tokenizer: files.PathLike | None = None,
    sheet: files.PathLike | None = None,
    policy: files.PathLike = "lawful",
    strict: bool = False,
    waive: str | Iterable[str] = (),
    precision: str = "auto",
    snap: str = "nearest",
    mantissa_bits: int = 2,
    activations: str = "integer",
    factory: str | None = None,
    trust: bool = False,
    shape: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    max_length: int | None = None,
    force: bool = False,
    backend: str = "cpu",
    progress: Callable[[str], object] = lambda _: None,
) -> CompileReport:
    """Writes the artifact, or raises `RuleError` with every finding and leaves `output` as it was.

    `data`, `calibration` and `fresh` default to the files that the sheet names. `calibration` may also be "none", or
    "split", the default for the nearest snap, which sets a quarter of `data` aside for it. `trust` allows a `.pt2`
    file, which can run code. `force` lets the artifact replace a file that is not one.
    """
    rules = load_policy(policy, strict, listed(waive))
    method = choose_snap(snap, mantissa_bits, activations)
    _check_output(output, [model, data, calibration, fresh, tokenizer, sheet, policy], force)
    check_backend(backend)
    options = Options(
        policy=rules,
        strict=strict,
        sheet=sheets.Sheet.load(sheet) if sheet else None,
        text=load_tokenizer(model, tokenizer),
        snap=method,
        activations=activations,
        backend=backend,
    )
    datasets = load_datasets(options, data, calibration, fresh)

    progress("importing the model")
    source = open_source(model, example_inputs, factory, trust, Hints(shape, state, max_length))
    pipeline = Pipeline(source, datasets.shapes)
    pipeline.require_weights()

    progress("checking the rules")
    model_hash = sheets.weights_hash(pipeline.recognised)
    findings = _check_rules(pipeline, model_hash, datasets, options)

    progress("snapping and lowering")
    quantised = _quantise(pipeline, datasets, options)
    quantised = _calibrate(pipeline, quantised, datasets, options, progress)

    progress("building the machine code, and measuring the export gap")
    measured = _measure(pipeline, quantised, datasets.fresh, options)

    findings = rules.judge([*findings, *measured.findings], RULES)
    manifest = _manifest(pipeline, model_hash, quantised, measured, findings, options)
    artifact = Artifact(quantised.lowered.program, manifest, _extra_arrays(quantised, options))
    return _write(artifact, findings, output, force)


def _check_output(output: files.PathLike, inputs: list[Any], force: bool) -> None:
    """Refuses a wrong path before the work starts. An existing `.icosa` file is checked later, by `_write`."""
    outputs.check_place(output, inputs)
    if Path(output).suffix.lower() != ".icosa":
        outputs.check_kind(output, outputs.ARTIFACT, force)


def _sheet_findings(sheet: sheets.Sheet | None, model_hash: str, data: Data | None) -> Iterator[Finding]:
    if not sheet:
        yield Finding("no-sheet", "no sheet registers this experiment")
        return
    yield from sheet.findings(model_hash, data.sha256() if data else None)
    if not data:
        yield Finding("sheet-incomplete", "there is no data, so the export gap is not measured")


def _check_rules(pipeline: Pipeline, model_hash: str, datasets: Datasets, options: Options) -> list[Finding]:
    """Raises if the model can be refused before any lowering. Otherwise returns its findings, not yet judged."""
    policy = options.policy
    findings = [*pipeline.findings(policy), *_sheet_findings(options.sheet, model_hash, datasets.held_out)]
    if refuses(policy.judge(findings)):
        raise RuleError(LintReport(policy.name, policy.judge(findings, MODEL_RULES), pipeline.judged))
    if options.strict and not datasets.can_measure:
        message = "there is no data, so the artifact would be unmeasured, which --strict refuses"
        raise RuleError(LintReport(policy.name, [Finding("few-rows", message, severity=ERROR)], pipeline.judged))
    return findings


def _quantise(pipeline: Pipeline, datasets: Datasets, options: Options) -> _Quantised:
    """Snaps each block of weights by itself, lowers to integers, and checks the import against the source."""
    snaps = pipeline.snaps(options.snap)
    lowered = pipeline.lowered(snaps, options.activations)
    comparators.takes_batches(pipeline, lowered.program)
    comparators.check_import(pipeline)
    return _Quantised(snaps, lowered, datasets.held_out)


def _calibrate(
    pipeline: Pipeline, plain: _Quantised, datasets: Datasets, options: Options, progress: Callable[[str], object]
) -> _Quantised:
    """Fits the snap to data and lowers again, unless there is no data, or the snap changed no weight."""
    inexact = snapping.off_the_lattice(plain.snaps)
    source = datasets.calibration or (datasets.held_out if datasets.may_split else None)
    if not inexact or not source:
        return plain

    interface = Interface.of(plain.lowered.program)
    is_split = source is not datasets.calibration
    seen, held_out = source.split(interface) if is_split else (source, datasets.held_out)
    if not seen:  # too few rows to spare any
        return _Quantised(plain.snaps, plain.lowered, held_out)

    progress("calibrating the snap")
    fitted, row_count = snapping.calibrated_snaps(pipeline.recognised, options.snap, seen.rows(interface), inexact)
    snaps = plain.snaps | fitted
    lowered = pipeline.lowered(snaps, options.activations)
    if not is_split and any(seen.overlaps(part, interface) for part in (held_out, datasets.fresh) if part):
        raise IcosaError("calibration rows are among the held-out rows: keep them apart, or give only --data")
    return _Quantised(snaps, lowered, held_out, {"rows": row_count, "sha256": source.sha256(), "split": is_split})


def _measure_gap(pipeline: Pipeline, program: Program, session: Session, data: Data) -> dict[str, Any]:
    """Runs the machine code and the float model on the same rows, and compares their outputs."""
    rows = data.rows(session.interface)
    saturated_before = session.saturated
    served = session.advance(rows.inputs, rows.steps, rows.streams)
    trained, comparator = comparators.run_source(pipeline, program, rows)
    figures = gap.compare(session.interface, rows, trained, served, output_kinds(pipeline.recognised))
    return figures | comparator | {"saturated": session.saturated - saturated_before}


def _measure(pipeline: Pipeline, quantised: _Quantised, fresh: Data | None, options: Options) -> _Measured:
    """Builds and audits the machine code, and holds its gap to the bar."""
    program, held_out = quantised.lowered.program, quantised.held_out
    session = Session(Artifact(program, {"multiplier": options.allows_multiplier}), options.backend)
    gaps = quantised.lowered.gaps
    if not held_out and not fresh:
        check = made_up.check(pipeline, quantised.snaps, options.activations, session)
        return _Measured(None, None, check, gaps, check.findings)

    export_gap = _measure_gap(pipeline, program, session, held_out) if held_out else None
    fresh_gap = _measure_gap(pipeline, program, session, fresh) if fresh else None
    findings: list[Finding] = []
    for figures in filter(None, (export_gap, fresh_gap)):
        findings += gap.findings(figures, options.bar)
    if held_out and gaps:
        probed = Probed(pipeline.recognised, quantised.snaps, options.activations, options.backend)
        sample = probed.sample(held_out.rows(session.interface))
        gaps = probed.costed_gaps(probed.run(sample))
    return _Measured(export_gap, fresh_gap, None, gaps, findings)


def _manifest(
    pipeline: Pipeline,
    model_hash: str,
    quantised: _Quantised,
    measured: _Measured,
    findings: list[Finding],
    options: Options,
) -> dict[str, Any]:
    program, check = quantised.lowered.program, measured.made_up_check
    return {
        "icosa": version("icosa"),
        "status": artifact_status(findings, is_measured=check is None),
        "source_sha256": model_hash,
        "policy": options.policy.name,
        "decisions": options.policy.decisions,
        "settings": options.policy.settings,
        "multiplier": options.allows_multiplier,
        "findings": [finding.to_json() for finding in findings],
        "sheet": options.sheet.record() if options.sheet else None,
        **describe_interface(Interface.of(program)),
        "maps": describe_maps(program, quantised.snaps, options.snap, options.activations),
        "weights": usage.weight_counts(pipeline.recognised) | {"bytes_by_target": bytes_read_by_target(program)},
        "calibration": quantised.calibration,
        "bar": options.bar,
        "export_gap": measured.export_gap,
        "fresh_gap": measured.fresh_gap,
        "made_up_check": check.record if check else None,
        "gaps": measured.gaps,
    }


def _extra_arrays(quantised: _Quantised, options: Options) -> dict[str, Array]:
    """What the artifact carries beside its program: each map's scales, under its weights' hash, and the tokenizer."""
    arrays: dict[str, Array] = {
        sheets.array_hash(weights.array): np.stack([snapped.exponents, snapped.gains]).astype(np.int16)
        for weights, snapped in quantised.snaps.items()
    }
    if options.text.stored is not None:
        arrays[TOKENIZER] = options.text.stored
    return arrays


def _write(artifact: Artifact, findings: list[Finding], output: files.PathLike, force: bool) -> CompileReport:
    """Writes the artifact, unless a finding refuses it."""
    content = artifact.to_bytes()
    report = CompileReport(findings, describe(artifact, len(content)))
    if not report.ok:
        raise RuleError(report)
    outputs.check_kind(output, outputs.ARTIFACT, force)
    files.write_atomically(output, content)
    return report

"""`icosa compile`: checks the rules, snaps and lowers, measures the export gap, and writes the artifact."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from icosa.backends.runtime.outline import keep_outline
from icosa.backends.targets.traffic import bytes_read_by_target
from icosa.commands import outputs
from icosa.commands.compile_options import Datasets, Options, choose_method, load_datasets
from icosa.commands.lint import MODEL_RULES, listed
from icosa.frontend.onnx_plain import labels_of
from icosa.frontend.source import Hints, open_source
from icosa.frontend.text_files import gather_text
from icosa.ir import usage
from icosa.ir.artifact import files
from icosa.ir.artifact.container import Artifact
from icosa.ir.graph import Node
from icosa.ir.ports import Interface
from icosa.ir.types import Array
from icosa.lowering.lower import Lowered
from icosa.measure import comparators, gap, made_up
from icosa.measure.kinds import output_kinds
from icosa.measure.layers import Probed
from icosa.measure.rows import Data, DataLike
from icosa.pipeline import Pipeline, byte_limit_findings
from icosa.progress import reporting, say, tracked
from icosa.quantise.choice import Choice, Chooser, without_data
from icosa.quantise.quantiser import Quantiser
from icosa.quantise.record import describe_maps, scale_arrays
from icosa.quantise.trials import FloatModel
from icosa.quantise.weights import EXACT, PAIR, Quantised
from icosa.reports.compile_report import CompileReport
from icosa.reports.lint_report import LintReport
from icosa.reports.manifest import artifact_status, describe_interface
from icosa.reports.report import RuleError
from icosa.rules import sheet as sheets
from icosa.rules.catalogue import ERROR, RULES
from icosa.rules.findings import Finding
from icosa.rules.policy import Policy, refuses
from icosa.rules.policy_file import load_policy
from icosa.serving.machine_code import check_backend
from icosa.serving.session import Session, describe


@dataclass(frozen=True)
class _Candidate:
    """The integer program, and the weights that it was lowered from."""

    choice: Choice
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
    misses_bar: bool = False  # on the held-out rows. Fresh ones must play no part in any choice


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

    `precision` is "pair", "triple", "full" or "auto", which gives each map the fewest bytes that meet the bar.
    `data`, `calibration` and `fresh` default to the files that the sheet names. `calibration` may also be "none", or
    "split", the default for the nearest snap, which sets a quarter of `data` aside for it. `trust` allows a `.pt2`
    file, which can run code. `force` lets the artifact replace a file that is not one.
    """
    rules = load_policy(policy, strict, listed(waive))
    method = choose_method(precision, snap, mantissa_bits, activations)
    _check_output(output, [model, data, calibration, fresh, tokenizer, sheet, policy], force)
    check_backend(backend)
    options = Options(
        policy=rules,
        strict=strict,
        sheet=sheets.Sheet.load(sheet) if sheet else None,
        text=gather_text(model, tokenizer),
        method=method,
        backend=backend,
    )

    with reporting(progress):
        say("importing the model")
        source = open_source(model, example_inputs, factory, trust, Hints(shape, state, max_length))
        datasets = load_datasets(options, source, data, calibration, fresh)
        artifact, findings = _build(Pipeline(source, datasets.shapes), datasets, options)
        del source  # its weights make room for the file's content
        say("writing the artifact")
        return _write(artifact, findings, output, force)


def _build(pipeline: Pipeline, datasets: Datasets, options: Options) -> tuple[Artifact, list[Finding]]:
    """Lowers and measures each choice of weights in turn, until one meets the bar or none is left."""
    pipeline.require_weights()
    say("checking the rules")
    model_hash = sheets.weights_hash(pipeline.recognised)
    findings = _check_rules(pipeline, model_hash, datasets, options)
    datasets = datasets.laid_out(pipeline.batching.layout)

    for candidate in _candidates(pipeline, datasets, options):
        say("building the machine code")
        measured = _measure(pipeline, candidate, datasets.fresh, options)
        if not measured.misses_bar:
            break
    findings += _byte_limit_findings(candidate, findings, options.policy)

    findings = options.policy.judge([*findings, *measured.findings], RULES)
    manifest = _manifest(pipeline, model_hash, candidate, measured, findings, options)
    return Artifact(candidate.lowered.program, manifest, _extra_arrays(candidate, options)), findings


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


def _byte_limit_findings(candidate: _Candidate, earlier: list[Finding], policy: Policy) -> list[Finding]:
    """The rules counted every map as pairs, so the limits on bytes are checked again if any is finer."""
    is_all_pairs = all(x.level is PAIR for x in candidate.choice.snaps.values())
    if is_all_pairs or any(x.rule == "over-limit" and "bytes" in x.message for x in earlier):
        return []
    note = "some maps are finer than pairs. With --data they get only what the bar needs; --precision pair is smallest"
    return [replace(x, note=note) for x in byte_limit_findings(candidate.lowered.program, policy)]


def _first_lowering(pipeline: Pipeline, snaps: Mapping[Node, Quantised], options: Options) -> Lowered:
    """Lowers to integers, and checks the import against the source."""
    say("lowering to integers")
    lowered = pipeline.lowered(snaps, options.method.activations)
    comparators.check_import(pipeline)
    return lowered


def _candidates(pipeline: Pipeline, datasets: Datasets, options: Options) -> Iterator[_Candidate]:
    """The integer programs to try, from the smallest. There is only one unless the data can guide a choice."""
    sites, method = pipeline.sites(options.method), options.method
    has_data = datasets.held_out or datasets.calibration
    if not has_data or all(site.is_on_alphabet or method.fixed_level(site) is EXACT for site in sites):
        choice = without_data(pipeline.recognised, sites, method)
        yield _Candidate(choice, _first_lowering(pipeline, choice.snaps, options), datasets.held_out)
        return

    plain = Quantiser(method)
    interface = Interface.of(_first_lowering(pipeline, plain(method.coarsest_plan(sites)), options).program)
    seen, held_out, record = datasets.divided(interface)
    model = FloatModel(pipeline.recognised, interface, options.allows_softmax)
    chooser = Chooser(model, sites, plain, held_out.rows(interface) if held_out else None)
    if seen:
        chooser.calibrate(seen.rows(interface))
    for choice in chooser.choices(options.bar):
        say("lowering to integers")
        calibration = record and record | {"rows": choice.calibration_rows, "kept": choice.is_calibrated}
        yield _Candidate(choice, pipeline.lowered(choice.snaps, method.activations), held_out, calibration)


def _measure_gap(pipeline: Pipeline, session: Session, data: Data, options: Options) -> dict[str, Any]:
    """Runs the machine code and the float model on the same rows, and compares their outputs."""
    interface, saturated_before = session.interface, session.saturated
    comparison = gap.Comparison(interface, output_kinds(pipeline.recognised), options.allows_softmax)
    for part in tracked(list(gap.parts(interface, data.rows(interface))), "measuring the export gap"):
        served = session.advance(part.inputs, part.steps, part.streams)
        trained, comparator = comparators.run_source(pipeline, part)
        comparison.add(part, trained, served)
    return comparison.figures() | comparator | {"saturated": session.saturated - saturated_before}


def _measure(pipeline: Pipeline, candidate: _Candidate, fresh: Data | None, options: Options) -> _Measured:
    """Builds and audits the machine code, and holds its gap to the bar."""
    program, held_out = candidate.lowered.program, candidate.held_out
    start = partial(Session, Artifact(program, {"multiplier": options.allows_multiplier}), options.backend)
    gaps, snaps, activations = candidate.lowered.gaps, candidate.choice.snaps, options.method.activations
    if not held_out and not fresh:
        check = made_up.check(pipeline, snaps, activations, start)
        return _Measured(None, None, check, gaps, check.findings)

    session = start()
    export_gap = _measure_gap(pipeline, session, held_out, options) if held_out else None
    fresh_gap = _measure_gap(pipeline, session, fresh, options) if fresh else None
    findings = list(gap.findings(export_gap, options.bar)) if export_gap else []
    misses_bar = any(x.rule == "export-gap" for x in findings)
    if fresh_gap:
        findings += gap.findings(fresh_gap, options.bar)
    if held_out and gaps:
        probed = Probed(pipeline.recognised, snaps, activations, options.backend)
        sample = probed.sample(held_out.rows(session.interface))
        gaps = probed.costed_gaps(probed.run(sample))
    return _Measured(export_gap, fresh_gap, None, gaps, findings, misses_bar)


def _manifest(
    pipeline: Pipeline,
    model_hash: str,
    candidate: _Candidate,
    measured: _Measured,
    findings: list[Finding],
    options: Options,
) -> dict[str, Any]:
    program, check = candidate.lowered.program, measured.made_up_check
    tied = sum(site.table.size for site in candidate.choice.sites if site.table and site.maps)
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
        "layout": pipeline.batching.layout.to_json(),
        "labels": labels_of(pipeline.source.model),
        "hints": pipeline.source.hints.to_json(),
        "maps": describe_maps(candidate.choice, options.method),
        "weights": usage.weight_counts(pipeline.recognised, tied) | {"bytes_by_target": bytes_read_by_target(program)},
        "calibration": candidate.calibration,
        "bar": options.bar,
        "export_gap": measured.export_gap,
        "fresh_gap": measured.fresh_gap,
        "made_up_check": check.record if check else None,
        "gaps": measured.gaps,
    }


def _extra_arrays(candidate: _Candidate, options: Options) -> dict[str, Array]:
    """What the artifact carries beside its program: each map's scales, under its weights' hash, and the tokenizer."""
    return scale_arrays(candidate.choice) | options.text.extras()


def _write(artifact: Artifact, findings: list[Finding], output: files.PathLike, force: bool) -> CompileReport:
    """Writes the artifact, unless a finding refuses it."""
    content = artifact.to_bytes()
    report = CompileReport(findings, describe(artifact, len(content)))
    if not report.ok:
        raise RuleError(report)
    outputs.check_kind(output, outputs.ARTIFACT, force)
    files.write_atomically(output, content)
    keep_outline(artifact, content)
    return report

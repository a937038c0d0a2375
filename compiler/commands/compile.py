"""The verbs that compile a float model, and draft the sheet for that."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from icosa.backends.targets.traffic import bytes_read_by_target
from icosa.commands import outputs
from icosa.commands.lint import MODEL_RULES, listed
from icosa.frontend.source import open_source
from icosa.geometry.icosian.snap import Snap, SnappedMap
from icosa.ir import encodings, usage
from icosa.ir.artifact import files
from icosa.ir.artifact.container import TOKENIZER, Artifact
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.ports import Interface, Port
from icosa.lowering.maps import ACTIVATIONS
from icosa.measure import comparators, gap, made_up
from icosa.measure.kinds import output_kinds
from icosa.measure.layers import Probed
from icosa.measure.rows import Data, DataLike
from icosa.pipeline import Pipeline
from icosa.quantise import calibration as snapping
from icosa.reports.verdicts import CompileReport, LintReport, RuleError
from icosa.rules import sheet as sheets
from icosa.rules.catalogue import ERROR, RULES
from icosa.rules.findings import Finding
from icosa.rules.policy import refuses, status
from icosa.rules.policy_file import load_policy
from icosa.serving.machine_code import check_backend
from icosa.serving.session import Session, describe
from icosa.serving.text import Text


def _check_output(output: files.PathLike, inputs: list[Any], force: bool) -> None:
    """Refuses a wrong path before the work starts. A file named as an artifact is judged when it is to be replaced."""
    outputs.check_place(output, inputs)
    if Path(output).suffix.lower() != ".icosa":
        outputs.check_kind(output, outputs.ARTIFACT, force)


def _chosen_snap(method: str, mantissa_bits: int, activations: str) -> Snap:
    if activations not in ACTIVATIONS:
        raise IcosaError(f"activations are {' or '.join(ACTIVATIONS)}, not {activations!r}")
    try:
        return Snap(method, mantissa_bits)
    except ValueError as error:
        raise IcosaError(str(error)) from None


def _load(given: DataLike | None, sheet: sheets.Sheet | None, role: str, text: Text) -> Data | None:
    """The data given, or else the file that the sheet names for that role."""
    source = sheet.data_file(role) if given is None and sheet else given
    return (
        None
        if source is None or (isinstance(source, str) and source in (sheets.SPLIT, sheets.NONE))
        else Data.load(source, text)
    )


def _tokenizer(model: Any, path: files.PathLike | None) -> Text:
    """The file given, or else one in the model's folder."""
    if path is None and isinstance(model, str | os.PathLike) and Path(model, TOKENIZER).is_file():
        path = Path(model, TOKENIZER)
    text = Text(np.frombuffer(files.read_text(path).encode(), np.uint8) if path else None)
    _ = text.tokenizer  # a file that is no tokenizer is refused now, and not at serving
    return text


def _sheet_findings(sheet: sheets.Sheet | None, model_hash: str, data: Data | None) -> Iterator[Finding]:
    if not sheet:
        yield Finding("no-sheet", "no sheet registers this experiment")
        return
    yield from sheet.findings(model_hash, data.sha256() if data else None)
    if not data:
        yield Finding("sheet-incomplete", "there is no data, so the export gap is not measured")


def _measure(pipeline: Pipeline, program: Program, session: Session, data: Data) -> dict[str, Any]:
    """The gap of the real machine code."""
    rows, earlier = data.rows(session.interface), session.saturated
    served = session.advance(rows.inputs, rows.steps, rows.streams)
    trained, comparator = comparators.run_source(pipeline, program, rows)
    figures = gap.compare(session.interface, rows, trained, served, output_kinds(pipeline.recognised))
    return figures | comparator | {"saturated": session.saturated - earlier}


def _status(judged: list[Finding], is_measured: bool) -> str:
    """An artifact with no measured gap is never `released` or a `candidate`."""
    found = status(judged)
    return found if is_measured or found in ("refused", "waived") else "unmeasured"


def _describe_program(program: Program, snaps: Mapping[Node, SnappedMap], options: dict[str, Any]) -> dict[str, Any]:
    def ports(group: Mapping[str, Port]) -> dict[str, Any]:
        return {
            name: {"shape": list(x.node.shape), "type": "float" if x.is_float else "integer"}
            for name, x in group.items()
        }

    interface = Interface.of(program)
    snapped = [
        {"weights": sheets.array_hash(x.array), "codes": sheets.array_hash(snap.codes)} for x, snap in snaps.items()
    ]
    sizes = {
        "count": sum(node.op in MAPS for node in program.nodes),
        "blocks": sum(x.codes.size for x in snaps.values()),
    }
    return {
        "inputs": ports(interface.inputs),
        "outputs": ports(interface.outputs),
        "states": ports(interface.states),
        "maps": sizes | {"bits_per_block": encodings.DEFAULT.bits, **options, "snapped": snapped},
    }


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
    snap: str = "nearest",
    mantissa_bits: int = 2,
    activations: str = "integer",
    factory: str | None = None,
    trust: bool = False,
    force: bool = False,
    backend: str = "cpu",
    progress: Callable[[str], object] = lambda _: None,
) -> CompileReport:
    """Writes the artifact, or raises `RuleError` with every finding and leaves `output` as it was.

    `data`, `calibration` and `fresh` default to the files that the sheet names. `calibration` may also be "none", or
    "split", the default for the nearest snap, which sets a quarter of `data` aside for it. `trust` allows a `.pt2`
    file, which can run code. `force` lets the artifact replace a file that is not one.
    """
    rules, method = load_policy(policy, strict, listed(waive)), _chosen_snap(snap, mantissa_bits, activations)
    _check_output(output, [model, data, calibration, fresh, tokenizer, sheet, policy], force)
    check_backend(backend)
    registered = sheets.Sheet.load(sheet) if sheet else None
    text = _tokenizer(model, tokenizer)
    roles = {"evaluation": data, "calibration": calibration, "fresh": fresh}
    held_out, seen, unseen = (_load(given, registered, role, text) for role, given in roles.items())
    if calibration is None:
        splits = snap == "nearest" and not (registered and registered.fields["data.calibration"] == sheets.NONE)
    else:
        splits = isinstance(calibration, str) and calibration == sheets.SPLIT

    progress("importing the model")
    shapes = next((part.shapes for part in (held_out, seen, unseen) if part), {})
    pipeline = Pipeline(open_source(model, example_inputs, factory, trust), shapes)
    pipeline.require_weights()
    progress("checking the rules")
    model_hash = sheets.weights_hash(pipeline.recognised)
    findings = [*pipeline.findings(rules), *_sheet_findings(registered, model_hash, held_out)]
    if refuses(rules.judge(findings)):
        raise RuleError(LintReport(rules.name, rules.judge(findings, MODEL_RULES), pipeline.judged))
    if strict and not (held_out or unseen):
        message = "there is no data, so the artifact would be unmeasured, which --strict refuses"
        raise RuleError(LintReport(rules.name, [Finding("few-rows", message, severity=ERROR)], pipeline.judged))

    progress("snapping and lowering")
    snaps = pipeline.snaps(method)
    lowered = pipeline.lowered(snaps, activations)
    interface, inexact, calibrated = Interface.of(lowered.program), snapping.off_the_lattice(snaps), None
    comparators.takes_batches(pipeline, lowered.program)
    comparators.check_import(pipeline)
    if inexact and (whole := seen or (held_out if splits else None)):
        seen, held_out = (seen, held_out) if seen else whole.split(interface)
        if seen:
            progress("calibrating the snap")
            fitted, count = snapping.calibrated_snaps(pipeline.recognised, method, seen.rows(interface), inexact)
            snaps |= fitted
            lowered = pipeline.lowered(snaps, activations)
            calibrated = {"rows": count, "sha256": whole.sha256(), "split": seen is not whole}
            if seen is whole and any(seen.overlaps(part, interface) for part in (held_out, unseen) if part):
                raise IcosaError("calibration rows are among the held-out rows: keep them apart, or give only --data")

    progress("building the machine code, and measuring the export gap")
    multiplier = {"multiplier": "multiplier-at-serving" not in rules.severities}
    session = Session(Artifact(lowered.program, multiplier), backend)  # it is audited as it is built
    bar, gaps = registered.bar if registered else rules.bar, lowered.gaps
    measured = {
        name: part and _measure(pipeline, lowered.program, session, part)
        for name, part in (("export_gap", held_out), ("fresh_gap", unseen))
    }
    findings += [finding for part in measured.values() if part for finding in gap.findings(part, bar)]
    check = None if held_out or unseen else made_up.check(pipeline, snaps, activations, session)
    findings += check.findings if check else []
    if held_out and gaps:
        probed = Probed(pipeline.recognised, snaps, activations, backend)
        gaps = probed.costed_gaps(probed.run(probed.sample(held_out.rows(interface))))

    judged = rules.judge(findings, RULES)
    manifest = {
        "icosa": version("icosa"),
        "status": _status(judged, is_measured=check is None),
        "source_sha256": model_hash,
        "policy": rules.name,
        "decisions": rules.decisions,
        "settings": rules.settings,
        **multiplier,
        "findings": [finding.to_json() for finding in judged],
        "sheet": registered.record() if registered else None,
        **_describe_program(lowered.program, snaps, {"snap": asdict(method), "activations": activations}),
        "weights": usage.weight_counts(pipeline.recognised)
        | {"bytes_by_target": bytes_read_by_target(lowered.program)},
        "calibration": calibrated,
        "bar": bar,
        **measured,
        "made_up_check": check and check.record,
        "gaps": gaps,
    }
    scales = {
        sheets.array_hash(x.array): np.stack([snap.exponents, snap.gains]).astype(np.int16) for x, snap in snaps.items()
    }
    artifact = Artifact(lowered.program, manifest, scales | ({} if text.stored is None else {TOKENIZER: text.stored}))
    content = artifact.to_bytes()
    report = CompileReport(judged, describe(artifact, len(content)))
    if not report.ok:
        raise RuleError(report)
    outputs.check_kind(output, outputs.ARTIFACT, force)
    files.write_atomically(output, content)
    return report


def draft_sheet(
    model: Any,
    output: files.PathLike,
    example_inputs: Any = None,
    *,
    data: DataLike | None = None,
    factory: str | None = None,
    trust: bool = False,
    force: bool = False,
) -> None:
    """Writes a sheet that `compile` accepts as it stands, as a candidate. It replaces a file only with `force`."""
    outputs.check_place(output, [model, data])
    outputs.check_kind(output, outputs.DRAFT, force)
    held_out = Data.load(data, Text()) if data is not None else None
    pipeline = Pipeline(open_source(model, example_inputs, factory, trust), (held_out and held_out.shapes) or None)
    fields = {"model.sha256": sheets.weights_hash(pipeline.recognised)}
    if held_out:
        fields["data.evaluation_sha256"] = held_out.sha256()
    if isinstance(data, str | os.PathLike):
        path, folder = Path(data).resolve(), Path(output).resolve().parent
        same_drive = path.anchor == folder.anchor  # on Windows, no relative path leads to another
        fields["data.evaluation"] = (path.relative_to(folder, walk_up=True) if same_drive else path).as_posix()
    files.write_atomically(output, sheets.draft(fields).encode(errors="replace"))

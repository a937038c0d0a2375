"""The `parity` verb: an artifact against the trained model, and against that model with the artifact's weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from icosa.frontend.source import Hints, open_source
from icosa.geometry.icosian.snap import SnappedMap
from icosa.ir.artifact import files
from icosa.ir.artifact.container import TOKENIZER, Artifact
from icosa.ir.encodings import ENCODINGS
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import Node, Program
from icosa.ir.types import Array
from icosa.measure import choices, comparators, distance, gap
from icosa.measure.comparators import Arrays
from icosa.measure.graft import Weights, graft
from icosa.measure.kinds import output_kinds
from icosa.measure.layers import Probed
from icosa.measure.rows import Data, DataLike, Rows
from icosa.pipeline import Pipeline
from icosa.reports.parity_report import PARTS, ParityReport
from icosa.rules import sheet as sheets
from icosa.rules.policy_file import load_policy
from icosa.serving.session import Session
from icosa.serving.text import Text

PROMPT_TOKENS, FREE_TOKENS = 16, 256

type Comparator = Callable[[Rows], Arrays]  # a float model, which gives its outputs for some rows


def _stored_snaps(artifact: Artifact, weights: list[Node]) -> dict[Node, SnappedMap]:
    """The artifact's weights, for each map of the float program that it came from."""
    codes = {sheets.array_hash(node.array): node for node in artifact.program.nodes if node.dtype in ENCODINGS}
    try:
        scales = {entry["weights"]: entry for entry in artifact.manifest["maps"]["snapped"]}
        entries = {node: scales[sheets.array_hash(node.array)] for node in weights}
    except KeyError:
        raise IcosaError("the model has the artifact's weights, but not in the same maps") from None
    stored = {node: (codes[x["codes"]], artifact.extras[x["weights"]].astype(np.int32)) for node, x in entries.items()}
    return {node: ENCODINGS[x.dtype].snapped_type(x.array, *scale) for node, (x, scale) in stored.items()}


def _in_onnx_runtime(pipeline: Pipeline, program: Program, weights: Weights) -> Comparator:
    """The source model with those weights in its maps, and with the outputs of `program`."""
    source = pipeline.source
    if not isinstance(source.model, onnx.ModelProto):
        raise IcosaError("parity runs the float model in ONNX Runtime, so it needs the model and not its IR")
    try:
        grafted = graft(source.model, program, pipeline.named, weights)
        step = comparators.onnx_step(grafted, source.folder, program, batched=False)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise IcosaError(f"ONNX Runtime cannot load {source.name}: {first_line(error)}") from None

    def run(rows: Rows) -> Arrays:
        try:
            return comparators.drive(program, step, rows.inputs)
        except Exception as error:
            raise IcosaError(f"ONNX Runtime cannot run {source.name}: {first_line(error)}") from None

    return run


def _first_layer_astray(probed: Probed, trained: Arrays, served: Arrays, step: int) -> str | None:
    """The first map whose output at that step has at least half the error of the worst."""
    errors = {
        probe.node: distance.relative_error(trained[probe.y][step], served[probe.y][step]) for probe in probed.probes
    }
    first = next((node for node, error in errors.items() if 2 * error >= max(errors.values())), None)
    return None if first is None else first.location.scope or first.weights.name


def _divergence(session: Session, rows: Rows, probed: Probed, run_trained: Comparator) -> dict[str, Any]:
    """Where greedy generation first parts from the float model's. Until then both have seen the same tokens."""
    assert session.interface.language
    token, output = session.interface.language
    prompt = rows.inputs[token.name][:PROMPT_TOKENS, 0].ravel().tolist()
    tokens = np.array(prompt + session.generate(prompt, FREE_TOKENS))
    path = Rows({token.name: tokens[:-1].reshape(-1, 1, *token.node.shape)}, len(tokens) - 1, 1, None)
    trained, served = run_trained(path), probed.run(path)
    predicted = trained[output.name].reshape(path.steps, -1).argmax(1)
    parted = np.flatnonzero((predicted != tokens[1:])[len(prompt) - 1 :])
    if not parted.size:
        return {"token": None, "of": FREE_TOKENS}
    step = int(parted[0]) + len(prompt) - 1
    return {
        "token": int(parted[0]),
        "of": FREE_TOKENS,
        "float": int(predicted[step]),
        "served": int(tokens[step + 1]),
        "layer": _first_layer_astray(probed, trained, served, step),
    }


def _without_calibration_rows(data: Data, calibration: Mapping[str, Any] | None, session: Session) -> Data:
    if not calibration or calibration["sha256"] != data.sha256():
        return data
    if not calibration["split"]:
        raise IcosaError("these rows calibrated the artifact: give held-out ones")
    return data.split(session.interface)[1]


def _pairs(trained: Arrays, snapped: Arrays, served: Arrays) -> dict[str, tuple[Arrays, Arrays]]:
    """The two models that each part of the gap compares."""
    return dict(zip(PARTS, [(trained, snapped), (snapped, served), (trained, served)], strict=True))


def parity(
    artifact: files.PathLike,
    model: Any,
    example_inputs: Any = None,
    *,
    data: DataLike,
    factory: str | None = None,
    trust: bool = False,
    shape: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    max_length: int | None = None,
    backend: str = "cpu",
) -> ParityReport:
    """Splits the export gap by cause and by layer. Rows that calibrated the artifact are left out."""
    stored = Artifact.load(artifact)
    held_out = Data.load(data, Text(stored.extras.get(TOKENIZER)))
    source = open_source(model, example_inputs, factory, trust, Hints(shape, state, max_length))
    pipeline = Pipeline(source, held_out.shapes)
    manifest = stored.manifest
    if sheets.weights_hash(pipeline.recognised) != manifest["source_sha256"]:
        raise IcosaError(f"{artifact} was compiled from other weights than those of {pipeline.source.name}")
    session, snaps = Session(stored, backend), _stored_snaps(stored, pipeline.map_weights)
    rows = _without_calibration_rows(held_out, manifest["calibration"], session).rows(session.interface)
    probed = Probed(pipeline.recognised, snaps, manifest["maps"]["activations"], backend)

    def snapped_weights(weights: Node) -> Array:
        return snaps[weights].values()

    with_probes = _in_onnx_runtime(pipeline, probed.program, lambda weights: weights.array)
    trained, comparator = comparators.run_source(pipeline, stored.program, rows)
    snapped = _in_onnx_runtime(pipeline, pipeline.recognised, snapped_weights)(rows)
    served = session.advance(rows.inputs, rows.steps, rows.streams)
    pairs = _pairs(trained, snapped, served)
    kinds = output_kinds(pipeline.recognised)
    facts: dict[str, Any] = {name: gap.compare(session.interface, rows, *pair, kinds) for name, pair in pairs.items()}
    facts |= comparator

    sample = probed.sample(rows)
    trained, served = with_probes(sample), probed.run(sample)
    facts["layers"], facts["codebooks"] = probed.layers(served, trained), []
    if choices.choices(pipeline.recognised):
        snapped = _in_onnx_runtime(pipeline, probed.program, snapped_weights)(sample)
        facts["codebooks"] = choices.agreements(pipeline.recognised, _pairs(trained, snapped, served))
    facts["divergence"] = _divergence(session, rows, probed, with_probes) if session.interface.language else None
    return ParityReport(facts, load_policy().judge(gap.findings(facts["end_to_end"], manifest["bar"])))

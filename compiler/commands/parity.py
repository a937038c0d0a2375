"""The `parity` verb: an artifact against the trained model, and against that model with the artifact's weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from icosa.frontend.source import Hints, open_source
from icosa.ir.artifact import files
from icosa.ir.artifact.container import Artifact
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node
from icosa.ir.ports import Layout
from icosa.measure import choices, comparators, distance, gap
from icosa.measure.comparators import Arrays
from icosa.measure.float_models import Comparator, float_model
from icosa.measure.kinds import output_kinds
from icosa.measure.layers import Probed
from icosa.measure.rows import Data, DataLike, Rows
from icosa.pipeline import Pipeline
from icosa.progress import Listener, reporting, say, tracked
from icosa.quantise.quantiser import Method
from icosa.quantise.record import stored_snaps
from icosa.quantise.weights import Quantised
from icosa.reports.parity_report import PARTS, ParityReport
from icosa.rules import sheet as sheets
from icosa.rules.policy_file import load_policy
from icosa.serving.sampler import allows_softmax
from icosa.serving.session import Session
from icosa.serving.text import Text

PROMPT_TOKENS, FREE_TOKENS = 16, 256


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
    say("generating text")
    token, output = session.interface.language
    longest = session.interface.longest or 2 * FREE_TOKENS
    prompt = rows.inputs[token.name][: max(1, min(PROMPT_TOKENS, longest // 2)), 0].ravel().tolist()
    count = min(FREE_TOKENS, longest - len(prompt))
    tokens = np.array(prompt + session.generate(prompt, count, ignore_end=True))
    path = Rows({token.name: tokens[:-1].reshape(-1, 1, *token.node.shape)}, len(tokens) - 1, 1, None)
    trained = run_trained(path)
    predicted = trained[output.name].reshape(path.steps, -1).argmax(1)
    parted = np.flatnonzero((predicted != tokens[1:])[len(prompt) - 1 :])
    if not parted.size:
        return {"token": None, "of": count}
    step = int(parted[0]) + len(prompt) - 1
    served = probed.run(Rows({token.name: path.inputs[token.name][: step + 1]}, step + 1, 1, None))
    return {
        "token": int(parted[0]),
        "of": count,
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


def _gaps(
    pipeline: Pipeline, session: Session, snaps: Mapping[Node, Quantised], rows: Rows, softmax: bool
) -> dict[str, Any]:
    """The figures of each part of the gap, and the record of what ran the trained model."""
    kinds, run_snapped = output_kinds(pipeline.recognised), float_model(pipeline, pipeline.recognised, snaps)
    comparisons = {name: gap.Comparison(session.interface, kinds, softmax) for name in PARTS}
    for part in tracked(list(gap.parts(session.interface, rows)), "running the three models"):
        trained, comparator = comparators.run_source(pipeline, part)
        served = session.advance(part.inputs, part.steps, part.streams)
        for name, pair in _pairs(trained, run_snapped(part), served).items():
            comparisons[name].add(part, *pair)
    return {name: comparison.figures() for name, comparison in comparisons.items()} | comparator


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
    progress: Listener = lambda _: None,
) -> ParityReport:
    """Splits the export gap by cause and by layer. Rows that calibrated the artifact are left out."""
    stored = Artifact.load(artifact)
    manifest = stored.manifest
    with reporting(progress):
        say("importing the model")
        hints = Hints(shape, state, max_length).or_recorded(manifest)
        source = open_source(model, example_inputs, factory, trust, hints)
        held_out = Data.load(data, Text.of(stored.extras), source).laid_out(Layout.recorded(manifest))
        pipeline = Pipeline(source, held_out.shapes)
        if sheets.weights_hash(pipeline.recognised) != manifest["source_sha256"]:
            raise IcosaError(f"{artifact} was compiled from other weights than those of {source.name}")
        facts = _facts(stored, pipeline, held_out, backend)
    return ParityReport(facts, load_policy().judge(gap.findings(facts["end_to_end"], manifest["bar"])))


def _facts(stored: Artifact, pipeline: Pipeline, held_out: Data, backend: str) -> dict[str, Any]:
    manifest = stored.manifest
    session, snaps = Session(stored, backend), stored_snaps(stored, pipeline.sites(Method()))
    rows = _without_calibration_rows(held_out, manifest["calibration"], session).rows(session.interface)
    probed = Probed(pipeline.recognised, snaps, manifest["maps"]["activations"], backend)
    with_probes = float_model(pipeline, probed.program, {})

    facts = _gaps(pipeline, session, snaps, rows, allows_softmax(manifest["decisions"]))

    sample = probed.sample(rows)
    trained, served = with_probes(sample), probed.run(sample)
    facts["layers"], facts["codebooks"] = probed.layers(served, trained), []
    for layer, probe in zip(facts["layers"], probed.probes, strict=True):
        layer["precision"] = snaps[probe.node.weights].description
    if choices.choices(pipeline.recognised):
        snapped = float_model(pipeline, probed.program, snaps)(sample)
        facts["codebooks"] = choices.agreements(pipeline.recognised, _pairs(trained, snapped, served))
    facts["divergence"] = _divergence(session, rows, probed, with_probes) if session.interface.language else None
    return facts

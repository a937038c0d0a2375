"""With no data, checks the machine code against the float model on made-up inputs.

This finds a program that computes the wrong thing. It does not measure the gap: the float side has the snapped
weights, and the inputs are unlike real ones. The error allowed is what the served arithmetic could explain, which is
found by running the float model again with more noise than that arithmetic adds.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from icosa.ir.graph import Node, Program
from icosa.ir.ports import Interface, Port
from icosa.ir.types import F32, Array
from icosa.measure import comparators, distance, gap
from icosa.measure.comparators import Arrays
from icosa.measure.kinds import Kind, output_kinds
from icosa.measure.rows import Rows
from icosa.measure.timeline import FloatRun, Snapped
from icosa.pipeline import Pipeline
from icosa.progress import say
from icosa.quantise.weights import Quantised
from icosa.rules.findings import Finding
from icosa.serving.session import SaturationWarning, Session

type _Errors = dict[tuple[str, str], float]  # by output and measure
TOLERANCE = 0.03  # the error that needs no explaining
_FEWEST_STREAMS, _MOST_STREAMS, _VALUES = 4, 32, 1 << 21
_STEPS, _LARGE_STEPS = 4, 2  # steps that a stateful model is run for, and a large one
_WIDEST_RANGE = 1 << 18  # an integer input with no narrower range of its own is kept small
_NOISY_RUNS = 3
# Noise, as a share of a value, and for a map's input as a share of its row's largest.
_FLOAT_NOISE, _OP_NOISE, _MAP_NOISE = 2.0**-21, 2.0**-9, {"integer": 2.0**-8, "icosian": 2.0**-4}
_SUMS = ("add", "sub", "reduce_sum")
_EXACT = (
    "neg",
    "abs",
    "min",
    "max",
    "select",
    "floor",
    "round",
    "to_float",
    "reduce_max",
    "concat",
    "take",
    "take_along",
)


class _Recipe(NamedTuple):
    """How inputs are made up."""

    float_scale: float
    small_integers: bool


# Tried in order, until one gives enough inputs that lie in the model's domain.
_RECIPES = (_Recipe(1, False), _Recipe(1, True), _Recipe(1000, True), _Recipe(-1000, True), _Recipe(0.001, True))


def _made_up(port: Port, steps: int, streams: int, recipe: _Recipe, rng: np.random.Generator) -> Array:
    """Random values for one input. Floats are normal in even streams, and between 0 and 1 in odd ones."""
    shape = (steps, streams, *port.node.shape)
    if port.is_float:
        values = rng.standard_normal(shape, np.float32)
        values[:, 1::2] = rng.uniform(0.05, 0.95, values[:, 1::2].shape)
        return values * np.float32(recipe.float_scale)
    low, high = port.node.bounds
    if recipe.small_integers or high - low > _WIDEST_RANGE:
        low, high = max(low, 0), min(high, 1 if recipe.small_integers else 15)
    return rng.integers(low, high + 1, shape)


def _rows(program: Program, interface: Interface, is_large: bool, recipe: _Recipe) -> Rows:
    steps = 1
    if interface.states:
        steps = _LARGE_STEPS if is_large else _STEPS
    values = steps * sum(node.size for node in program.nodes if node.data is None)
    streams = _FEWEST_STREAMS if is_large else min(max(_VALUES // max(values, 1), _FEWEST_STREAMS), _MOST_STREAMS)
    rng = np.random.default_rng(0)
    inputs = {name: _made_up(port, steps, streams, recipe, rng) for name, port in interface.inputs.items()}
    return Rows(inputs, steps, streams, None)


def _only(rows: Rows, streams: Array) -> Rows:
    return Rows({name: x[:, streams] for name, x in rows.inputs.items()}, rows.steps, len(streams), None)


class _FloatModel(FloatRun):
    """The float program in NumPy. If `map_noise` is not zero, every op that the served program rounds is noisy."""

    def __init__(self, program: Program, snaps: Mapping[Node, Snapped], map_noise: float = 0) -> None:
        super().__init__(program, snaps)
        self.map_noise, self.rng = map_noise, np.random.default_rng(1)
        self.undefined = np.zeros(0, bool)  # for each stream of the latest run, whether a NaN arose

    def _noise(self, x: Array, size: Any) -> Array:
        noisy = x + size * self.rng.standard_normal(x.shape, np.float32)
        return np.where(np.isfinite(noisy), noisy, x)

    def _noisy_value(self, node: Node, operands: list[Array]) -> Array:
        if node.op == "quaternion_map":
            x, weights, route = operands
            return super().value(
                node, [self._noise(x, self.map_noise * np.abs(x).max(-1, keepdims=True)), weights, route]
            )
        y = super().value(node, operands)
        if node.rearranges or node.op in _EXACT:
            return y
        return self._noise(y, y * (_FLOAT_NOISE if node.op in _SUMS else _OP_NOISE))

    def value(self, node: Node, operands: list[Array]) -> Array:
        if not node.inputs or node.dtype != F32:
            return super().value(node, operands)
        y = self._noisy_value(node, operands) if self.map_noise else super().value(node, operands)
        has_nan = np.isnan(y).reshape(len(y), -1).any(1)
        is_by_stream = len(y) % len(self.streams) == 0  # or else it is one sample, or one stream's turns of a loop
        self.undefined[self.streams] |= has_nan.reshape(-1, len(self.streams)).any(0) if is_by_stream else has_nan.any()
        return y

    def run(self, rows: Rows) -> Arrays:
        self.undefined = np.zeros(rows.streams, bool)
        return self(rows.inputs)


def _serve(session: Session, rows: Rows) -> tuple[Arrays, bool]:
    """The served outputs, and whether a value was clamped."""
    earlier = session.saturated
    with warnings.catch_warnings(action="ignore", category=SaturationWarning):
        return session.advance(rows.inputs, rows.steps, rows.streams), session.saturated > earlier


def _usable_streams(session: Session, rows: Rows, undefined: Array, is_large: bool) -> tuple[Array, Arrays]:
    """The streams in which the float model meets no NaN and the served one clamps nothing, and the served outputs.

    A large model's streams are served one at a time, since each has a large state too.
    """
    if not is_large:
        served, is_clamped = _serve(session, rows)
        if not is_clamped:
            return np.flatnonzero(~undefined), served
    alone = [_serve(session, _only(rows, np.array([stream]))) for stream in range(rows.streams)]
    outputs, clamped = zip(*alone, strict=True)
    served = {name: np.concatenate([x[name] for x in outputs], 1) for name in outputs[0]}
    return np.flatnonzero(~undefined & ~np.array(clamped)), served


def _errors(before: Array, after: Array, kind: Kind) -> dict[str, float]:
    """An output's errors without the worst quarter of the streams, where a choice may have fallen the other way.

    The plain error has an allowance of its own, since small columns can make that of the balanced error wide.
    """
    streams = range(before.shape[1])
    if kind == Kind.CHOICE:
        errors = [gap.output_error(before[:, i], after[:, i], kind) for i in streams]
    else:
        errors = [distance.balanced_error(before[:, i], after[:, i], by_column=False) for i in streams]
    kept = np.argsort(errors, kind="stable")[: len(streams) - math.ceil(len(streams) / 4)]
    before, after = before[:, kept], after[:, kept]
    plain = {} if kind == Kind.CHOICE else {"plain": distance.relative_error(before, after)}
    return {"balanced": gap.output_error(before, after, kind), **plain}


@dataclass
class Check:
    """The outcome of the check on made-up inputs. `record` goes in the manifest."""

    record: dict[str, Any]
    findings: list[Finding]


class _Checker:
    def __init__(self, pipeline: Pipeline, snaps: Mapping[Node, Quantised], activations: str) -> None:
        self.program, self.kinds = pipeline.recognised, output_kinds(pipeline.recognised)
        self.snapped = _FloatModel(self.program, snaps)
        self.noisy = _FloatModel(self.program, snaps, _MAP_NOISE[activations])

    def errors(self, before: Arrays, after: Arrays) -> _Errors:
        return {
            (name, measure): error
            for name, kind in self.kinds.items()
            for measure, error in _errors(before[name], after[name], kind).items()
        }

    def _noisy_runs(self, rows: Rows) -> list[Arrays]:
        """They are further streams of one run, which reads the weights once."""
        outputs = self.noisy.run(_only(rows, np.tile(np.arange(rows.streams), _NOISY_RUNS)))
        parts = np.arange(_NOISY_RUNS * rows.streams).reshape(_NOISY_RUNS, -1)
        return [{name: x[:, streams] for name, x in outputs.items()} for streams in parts]

    def findings(self, rows: Rows, expected: Arrays, errors: Mapping[str, _Errors]) -> Iterator[Finding]:
        """Reports errors that rounding cannot explain. `errors` is keyed by what was compared with the float model."""
        if all(error <= TOLERANCE for part in errors.values() for error in part.values()):
            return
        noisy = [self.errors(expected, outputs) for outputs in self._noisy_runs(rows)]
        allowed = {key: TOLERANCE + 2 * max(run[key] for run in noisy) for key in noisy[0]}
        for what, part in errors.items():
            over = {key[0]: key for key in part if part[key] > allowed[key]}  # one for each output
            for name, key in over.items():
                yield Finding(
                    "export-gap",
                    f"on made-up inputs, output {name} of {what} has an error of {part[key]:.3g}, "
                    f"and rounding explains at most {allowed[key]:.3g}",
                    note="snapped weights are not the cause. If real inputs are unlike these, give them with --data",
                )


def _trial(snapped: _FloatModel, session: Session, is_large: bool) -> tuple[Rows, Arrays, Arrays] | None:
    """Rows that both models can take, with the float outputs and the served ones. None if no recipe gives enough."""
    say("checking the machine code on made-up inputs")
    for recipe in _RECIPES if session.interface.inputs and snapped.program.results else ():
        rows = _rows(snapped.program, session.interface, is_large, recipe)
        try:
            expected = snapped.run(rows)
        except IndexError:  # an integer input went on to index a table
            continue
        streams, served = _usable_streams(session, rows, snapped.undefined, is_large)
        if len(streams) > 1:
            expected, served = ({name: x[:, streams] for name, x in side.items()} for side in (expected, served))
            return _only(rows, streams), expected, served
    return None


def check(pipeline: Pipeline, snaps: Mapping[Node, Quantised], activations: str, start: Callable[[], Session]) -> Check:
    """Compares the machine code with the imported program, and that program with the source in ONNX Runtime.

    The session that `start` gives is dropped once it has served, which frees its weights for the float runs.
    """
    checker, program = _Checker(pipeline, snaps, activations), pipeline.recognised
    is_large = comparators.is_large(program)
    if not (trial := _trial(checker.snapped, start(), is_large)):
        return Check({"rows": 0}, [])
    rows, expected, served = trial
    imported = _FloatModel(program, {}).run(rows) if snaps else expected
    errors = {"the machine code": checker.errors(expected, served)}
    try:
        if is_large:
            raise comparators.UnavailableError("the model is too large to load twice")
        source = comparators.run_onnx_runtime(pipeline, rows, pipeline.batching.is_batch_first)
        errors["the imported model"] = checker.errors(source, imported)
        comparator = comparators.named(None)
    except comparators.UnavailableError as reason:
        comparator = comparators.named(reason)
    worst = max(error for part in errors.values() for error in part.values())
    with_snapping = max(gap.output_error(imported[name], served[name], kind) for name, kind in checker.kinds.items())
    record = {
        "rows": rows.steps * rows.streams,
        "error": round(worst, 4),
        "error_with_snapping": round(with_snapping, 4),
        **comparator,
    }
    return Check(record, list(checker.findings(rows, expected, errors)))

"""The float models that the served one is compared with. Each takes and gives `[steps, streams, *shape]`."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import onnx

from icosa.frontend.tensors import WeightStore, graph_inputs, numpy_type
from icosa.frontend.text_models import TextSource
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import CONST, INPUT, Node, Program, next_name
from icosa.ir.types import F32, Array
from icosa.measure import token_runs
from icosa.measure.evaluation import walk
from icosa.measure.rows import Rows
from icosa.measure.timeline import FloatRun, Snapped
from icosa.measure.trial import is_close
from icosa.pipeline import Pipeline
from icosa.progress import tracked

_TRIAL_ROWS, _TRIAL_TOLERANCE = 8, 0.03  # wide enough for a module in bfloat16
type Arrays = dict[str, Array]
type FloatStep = Callable[[Arrays], Arrays]  # one call of a float model, over a leading axis of streams
_LARGE_WEIGHTS = 1 << 24
_BATCH, _VALUES = 64, 1 << 26  # the most streams, and values, at a time


class UnavailableError(Exception):
    """ONNX Runtime cannot be the comparator. The message says why."""


def drive(program: Program, step: FloatStep, inputs: Mapping[str, Array]) -> Arrays:
    """Runs `step` over all steps and streams, feeding state back. Returns the other outputs, as float32 or int64."""
    steps, streams = next(iter(inputs.values())).shape[:2]
    following = {next_name(x.name): x for x in program.states}
    results: Arrays = {}
    batch = max(1, min(_BATCH, _VALUES // sum(node.size for node in program.nodes if node.data is None)))
    for start, t in tracked(list(product(range(0, streams, batch), range(steps))), "running the float model"):
        part, count = slice(start, start + batch), min(batch, streams - start)
        if not t:
            state = {x.name: np.zeros((count, *x.shape)) for x in program.states}
        outputs = step({name: x[t, part] for name, x in inputs.items()} | state)
        state = {x.name: outputs.pop(name) for name, x in following.items()}
        for name, x in outputs.items():
            if name not in results:
                dtype = np.int64 if x.dtype.kind in "biu" else np.float32
                results[name] = np.zeros((steps, streams, *x.shape[1:]), dtype)
            with np.errstate(over="ignore"):
                results[name][t, part] = x
    return results


@contextmanager
def explaining_bad_data() -> Iterator[None]:
    try:
        yield
    except IndexError as error:
        raise IcosaError(f"the float model fails on this data: {error}") from None


def _one_call(program: Program, feeds: Arrays) -> Arrays:
    """Every output, next states too, for inputs that have a leading axis of samples."""

    def value_of(node: Node, operands: list[Array]) -> Array:
        if node.op == INPUT:
            return feeds[node.name].astype(np.float32 if node.dtype == F32 else np.int64)
        return node.evaluate(operands) if node.inputs else node.array[None]

    with explaining_bad_data():
        return walk(program, value_of)


def onnx_step(model: onnx.ModelProto, store: WeightStore, program: Program, batched: bool) -> FloatStep:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1  # one thread sums in one order
    options.add_session_config_entry("session.x64quantprecision", "1")  # without VNNI, 8-bit sums would saturate
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # the file's own ops run, and not fused ones
    if isinstance(store, Path):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(store.resolve()))
    elif store:
        options.add_external_initializers(
            list(store), list(map(onnxruntime.OrtValue.ortvalue_from_numpy, store.values()))
        )
    version, model.ir_version = model.ir_version, min(model.ir_version, 10)  # newer ones only add tensor types
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    finally:
        model.ir_version = version
    dtypes, names = {x.name: numpy_type(x) for x in graph_inputs(model.graph)}, list(program.outputs)

    def step(feeds: Arrays) -> Arrays:
        feeds = {name: x.astype(dtypes[name]) for name, x in feeds.items()}
        count = len(next(iter(feeds.values())))
        if batched:
            outputs = session.run(names, {name: x[:, 0] for name, x in feeds.items()})
        else:
            calls = [session.run(names, {name: x[i, ...] for name, x in feeds.items()}) for i in range(count)]
            outputs = list(map(np.stack, zip(*calls, strict=True)))
        return {name: x.reshape(count, *program.outputs[name].shape) for name, x in zip(names, outputs, strict=True)}

    return step


def run_program(
    program: Program, inputs: Mapping[str, Array], snaps: Mapping[Node, Snapped] | None = None, doing: str = ""
) -> Arrays:
    """The outputs in NumPy, with the weights of `snaps`. Progress is reported under `doing`, if that is given."""
    with explaining_bad_data():
        return FloatRun(program, snaps)(inputs, doing)


def run_onnx_runtime(pipeline: Pipeline, rows: Rows, batched: bool) -> Arrays:
    """The trained model's outputs. It raises `UnavailableError` if ONNX Runtime cannot give them."""
    source, program = pipeline.source, pipeline.simplified
    if not isinstance(source.model, onnx.ModelProto):
        raise UnavailableError("it reads whole texts" if isinstance(source, TextSource) else "the model is IR text")
    try:
        return drive(program, onnx_step(source.model, source.store, program, batched), rows.inputs)
    except Exception as error:  # its errors share no base class
        reason = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", first_line(error))
        raise UnavailableError(re.sub(r"\S*[/\\]\S*", "...", reason)) from None  # an artifact holds no path


def is_large(program: Program) -> bool:
    """Whether a float program has so many weights that each further copy of them counts."""
    return sum(node.size for node in program.nodes if node.op == CONST and node.dtype == F32) > _LARGE_WEIGHTS


def named(unavailable: UnavailableError | None) -> dict[str, str]:
    """The manifest's record of what ran the float model, and why if it was not ONNX Runtime."""
    if unavailable is None:
        return {"comparator": "ONNX Runtime"}
    return {"comparator": "NumPy", "comparator_reason": str(unavailable)}


def run_source(pipeline: Pipeline, rows: Rows) -> tuple[Arrays, dict[str, str]]:
    """The trained model's outputs, and the record of what computed them: ONNX Runtime, or else NumPy."""
    if isinstance(pipeline.source, TextSource):
        return token_runs.run_source(pipeline.source, rows.inputs), {"comparator": pipeline.source.runner}
    try:
        return run_onnx_runtime(pipeline, rows, pipeline.batching.is_batch_first), named(None)
    except UnavailableError as reason:
        return run_program(pipeline.simplified, rows.inputs), named(reason)


def check_import(pipeline: Pipeline) -> None:
    """Raises unless the imported program reproduces the PyTorch module's outputs on a few trial rows."""
    if isinstance(pipeline.source, TextSource):
        _check_text(pipeline.source, pipeline.simplified)
    program, (feeds, expected) = pipeline.simplified, pipeline.source.trial or ({}, [])
    if not feeds or any(feeds[x.name].shape[1:] != x.shape[1:] for x in program.inputs):
        return
    calls = {x.name: feeds[x.name].reshape(-1, *x.shape)[:_TRIAL_ROWS] for x in program.inputs}
    found = _one_call(program, calls)
    for (name, x), wanted in zip(found.items(), expected, strict=False):
        if wanted.size % x[0].size or not is_close(wanted.ravel()[: x.size], x.ravel(), _TRIAL_TOLERANCE):
            raise IcosaError(
                f"the exported model's output {name} is not the module's on the same inputs. "
                "The module may keep state outside its inputs, draw random numbers, or depend on ties in a top-k"
            )


def _check_text(source: TextSource, program: Program) -> None:
    inputs = token_runs.trial_inputs(program)
    expected, found = token_runs.run_source(source, inputs), run_program(program, inputs)
    if not all(is_close(x, found[name], _TRIAL_TOLERANCE) for name, x in expected.items()):
        raise IcosaError(
            "the exported graph does not give the model's own output for a short text. "
            "The model may work differently for each length, or read the padding"
        )

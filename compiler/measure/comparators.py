"""The float models that the served one is compared with. Each takes and gives `[steps, streams, *shape]`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from icosa.frontend.source import Source
from icosa.frontend.tensors import graph_inputs, numpy_type
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Program, evaluate
from icosa.ir.types import F32, Array, Bounds, Shape
from icosa.measure.rows import Rows
from icosa.pipeline import Pipeline

_TRIAL_ROWS, _TRIAL_TOLERANCE = 8, 0.03  # wide enough for a module in bfloat16
type Arrays = dict[str, Array]
type Step = Callable[[Arrays], Arrays]  # over a leading axis of streams
_BATCH, _VALUES = 64, 1 << 26  # the most streams, and values, at a time


def drive(program: Program, step: Step, inputs: Mapping[str, Array]) -> Arrays:
    steps, streams = next(iter(inputs.values())).shape[:2]
    following = {f"next_{x.name}": x for x in program.states}
    names = [name for name in program.outputs if name not in following]
    results = {name: np.zeros((steps, streams, *program.outputs[name].shape), np.float32) for name in names}
    batch = max(1, min(_BATCH, _VALUES // sum(node.size for node in program.nodes if node.data is None)))
    for start in range(0, streams, batch):
        part, count = slice(start, start + batch), min(batch, streams - start)
        state = {x.name: np.zeros((count, *x.shape)) for x in program.states}
        for t in range(steps):
            outputs = step({name: x[t, part] for name, x in inputs.items()} | state)
            state = {x.name: outputs[name] for name, x in following.items()}
            for name in names:
                results[name][t, part] = outputs[name]
    return results


def _numpy_step(program: Program) -> Step:
    def step(feeds: Arrays) -> Arrays:
        given = {x: feeds[x.name].astype(np.float32 if x.dtype == F32 else np.int64) for x in program.inputs}
        try:
            values = evaluate(program.nodes, given)
        except IndexError as error:
            raise IcosaError(f"the float model fails on this data: {error}") from None
        return {name: values[x] for name, x in program.outputs.items()}

    return step


def onnx_step(model: onnx.ModelProto, folder: Path, program: Program, batched: bool) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1  # one thread sums in one order
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder.resolve()))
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


def run_program(program: Program, inputs: Mapping[str, Array]) -> Arrays:
    return drive(program, _numpy_step(program), inputs)


def run_source(pipeline: Pipeline, served: Program, rows: Rows) -> tuple[Arrays, str]:
    """The trained model's outputs and what computed them: ONNX Runtime, unless it has no kernel for the model."""
    source, program, batched = pipeline.source, pipeline.simplified, takes_batches(pipeline, served)
    if isinstance(source.model, onnx.ModelProto):
        with suppress(Exception):  # its errors share no base class
            return drive(program, onnx_step(source.model, source.folder, program, batched), rows.inputs), "ONNX Runtime"
    return run_program(program, rows.inputs), "NumPy"


def takes_batches(pipeline: Pipeline, served: Program) -> bool:
    """Whether the source takes any batch. It refuses one whose samples affect each other, as each is served alone."""
    if pipeline.batched is None:
        ranges = {x.name: x.bounds for x in served.inputs}
        pipeline.batched = _try_a_batch(pipeline.source, pipeline.simplified, pipeline.shapes or {}, ranges)
    return pipeline.batched


def check_import(pipeline: Pipeline) -> None:
    """The imported program must give what the module itself gave, on the first rows of its trial."""
    program, (feeds, expected) = pipeline.simplified, pipeline.source.trial or ({}, [])
    if not feeds or any(feeds[x.name].shape[1:] != x.shape[1:] for x in program.inputs):
        return
    calls = {x.name: feeds[x.name].reshape(-1, *x.shape)[:_TRIAL_ROWS] for x in program.inputs}
    found = _numpy_step(program)(calls)
    for (name, x), wanted in zip(found.items(), expected, strict=False):
        if wanted.size % x[0].size or not _close(wanted.ravel()[: x.size], x.ravel(), _TRIAL_TOLERANCE):
            raise IcosaError(
                f"the exported model's output {name} is not the module's on the same inputs. "
                "The module may keep state outside its inputs, draw random numbers, or depend on ties in a top-k"
            )


def _try_a_batch(source: Source, program: Program, shapes: Mapping[str, Shape], ranges: Mapping[str, Bounds]) -> bool:
    if not source.batched:
        return False
    rng, count = np.random.default_rng(0), 3
    feeds = {
        x.name: rng.random((count, *x.shape)) + 0.25
        if x.dtype == F32
        else rng.integers(max(ranges[x.name][0], 0), min(ranges[x.name][1], 15) + 1, (count, *x.shape))
        for x in program.inputs
    }
    try:
        together = _numpy_step(source.read(shapes, count).program)(
            {name: x.swapaxes(0, 1) for name, x in feeds.items()}
        )
        alone = _numpy_step(program)(feeds)
    except IcosaError:
        return False  # its shapes only fit a batch of one
    batched = True
    for name, x in alone.items():
        if len(x) == 1 and x.shape == together[name].shape:  # a constant
            batched = False
        elif x.size != together[name].size or not _close(x.ravel(), together[name].ravel()):
            raise IcosaError(
                f"output {name} mixes the rows of a batch, or does not keep them on its first axis: "
                "export the model with that axis fixed in size"
            )
    return batched


def _close(a: Array, b: Array, tolerance: float = 1e-3) -> bool:
    a, b = (np.nan_to_num(x).astype(np.float64) for x in (a, b))
    return bool(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a))

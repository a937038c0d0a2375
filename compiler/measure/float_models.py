"""The float model with other weights in its maps, or with further outputs, as parity needs it."""

from collections.abc import Callable, Mapping

import onnx

from icosa.frontend.text_models import TextSource
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import Node, Program
from icosa.ir.types import Array
from icosa.measure import comparators
from icosa.measure.comparators import Arrays
from icosa.measure.graft import graft
from icosa.measure.rows import Rows
from icosa.measure.timeline import Snapped
from icosa.pipeline import Pipeline

type Comparator = Callable[[Rows], Arrays]  # a float model, which gives its outputs for some rows


def _grafted(pipeline: Pipeline, model: onnx.ModelProto, program: Program, snaps: Mapping[Node, Snapped]) -> Comparator:
    source = pipeline.source

    def weights(node: Node) -> Array:
        return snaps[node].values() if node in snaps else node.array

    try:
        grafted = graft(model, program, pipeline.named, weights)
        step = comparators.onnx_step(grafted, source.store, program, batched=False)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise IcosaError(f"ONNX Runtime cannot load {source.name}: {first_line(error)}") from None

    def run(rows: Rows) -> Arrays:
        try:
            return comparators.drive(program, step, rows.inputs)
        except Exception as error:
            raise IcosaError(f"ONNX Runtime cannot run {source.name}: {first_line(error)}") from None

    return run


def float_model(pipeline: Pipeline, program: Program, snaps: Mapping[Node, Snapped]) -> Comparator:
    """The model with the weights of `snaps`, and the outputs of `program`, which is the recognised one or its probes.

    That is the source's own graph in ONNX Runtime, if it takes one step as the program does and is small enough to
    copy. Otherwise the program is run in NumPy, one map at a time.
    """
    source = pipeline.source
    has_snapped_table = any(len(node.shape) == 2 for node in snaps)  # a graft replaces only maps
    if isinstance(source, TextSource) or has_snapped_table or comparators.is_large(program):
        doing = "running the snapped model" if snaps else "following the float model's maps"
        return lambda rows: comparators.run_program(program, rows.inputs, snaps, doing)
    if not isinstance(source.model, onnx.ModelProto):
        raise IcosaError("parity runs the float model in ONNX Runtime, so it needs the model and not its IR")
    return _grafted(pipeline, source.model, program, snaps)

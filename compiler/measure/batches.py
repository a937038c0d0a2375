"""Works out how a batch lies in a model's arrays, and refuses one whose rows cannot be served one at a time."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from icosa.frontend.batch_axis import Batch
from icosa.frontend.input_axes import BatchAxes
from icosa.frontend.locations import locate
from icosa.frontend.onnx_graph import Imported
from icosa.frontend.onnx_plain import with_fixed_ranges
from icosa.frontend.reading import Reading
from icosa.frontend.source import Source
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Program, next_name
from icosa.ir.ports import Layout
from icosa.ir.types import Shape
from icosa.measure import trial
from icosa.measure.dependence import FEW_ROWS, Dependence, culprit, follow_rows, place_fault

_MANY_ROWS = 31
_SMALL_NODES, _SMALL_VALUES = 300, 1 << 16  # a model within these is also read for many rows


@dataclass(frozen=True)
class Batching:
    layout: Layout
    is_batch_first: bool = False  # whether the source takes any number of rows, on the first axis of every array


class _MixedRowsError(Exception):
    """The message says which output has rows that affect each other, and if it is known, from which op on."""


def _onnx_node(read: Imported, graph: onnx.GraphProto, axes: BatchAxes, found: Dependence) -> str:
    """Names the ONNX node that made the first value with mixed rows."""
    first = culprit(found, axes)
    made = [(read.names[name].serial, node) for node in graph.node for name in node.output if name in read.names]
    placed = [(serial, node) for serial, node in made if locate(node, first.location.file) == first.location] or made
    later = (node for serial, node in placed if serial >= first.serial)
    node = next(later, placed[0][1])  # the turns of a loop are written out later than any
    line = f" ({first.location.file}:{first.location.line})" if first.location.line else ""
    return f", from {node.op_type} node {node.name or node.output[0]}{line} on"


def _checked(reading: Reading, single: Program, batch: Batch) -> tuple[Dependence | None, bool]:
    """How rows go through the model, if it takes several, and whether a trial confirmed that."""
    values = sum(node.size for node in single.nodes if node.data is None)
    is_small = len(single.nodes) <= _SMALL_NODES and values <= _SMALL_VALUES
    followed = {}
    for rows in (FEW_ROWS, _MANY_ROWS) if is_small else (FEW_ROWS,):
        try:
            read = reading.imported(batch, rows)
        except IcosaError:
            continue  # its shapes do not fit this many rows
        followed[rows] = found = follow_rows(single, read.program, rows, batch.axes)
        if found.fault:
            raise _MixedRowsError(found.fault + _onnx_node(read, reading.model.graph, batch.axes, found))
    if FEW_ROWS not in followed:
        return None, False
    found = followed[FEW_ROWS]
    try:
        output = trial.differing_output(single, found.batch, batch.axes, found)
    except IndexError:
        if found.is_time:
            raise _MixedRowsError("earlier rows affect later ones") from None
        return found, False
    if output and found.is_time:
        raise _MixedRowsError(f"earlier rows affect output {output} other than through the state")
    if output:
        raise _MixedRowsError(place_fault(output))
    return found, True


def batching(source: Source, single: Program, axes: BatchAxes, shapes: Mapping[str, Shape] | None) -> Batching:
    """`single` is the model as it was imported, for one row on those `axes`, and with data of those `shapes`."""
    declared = source.hints.state or {}
    following = {name: output for name, output in declared.items() if output not in single.outputs}
    plain = Batching(Layout({}, following))
    if isinstance(source.model, Program) or not axes:
        return plain
    steady = with_fixed_ranges(source.model)  # if there is one, the source must be run a row at a time
    reading = source.reading(steady or source.model, shapes or {})
    inputs = {x.name: x for x in single.inputs}
    others = (axis for axis in reading.inputs.dynamic if axes.get(axis.input) != axis.position)
    batch = Batch(axes, {axis.key: inputs[axis.input].shape[axis.position] for axis in others})
    if steady:
        single = reading.imported(batch, 1).program
    try:
        found, is_tried = _checked(reading, single, batch)
    except _MixedRowsError as fault:
        if reading.inputs.is_fixed(axes):  # the user asked for calls of one row
            return plain
        name, axis = next(iter(axes.items()))
        raise IcosaError(
            f"{fault}, and each row is served alone. If axis {axis} of {name} is time or some other sequence, "
            f"give its length with {reading.inputs.option(name)}"
        ) from None
    if found is None:
        return plain
    states = {next_name(x.name) for x in single.states}
    everywhere = {name: axes.get(name) for name in inputs} | found.axes
    unusual = {name: axis for name, axis in everywhere.items() if axis != 0 and name not in states}
    is_first = not any(axes.values()) and not unusual and found.axes.keys() == single.outputs.keys()
    return Batching(Layout(unusual, following), is_first and is_tried and not steady)

"""Refuses a model with a dynamic batch whose rows cannot be served one at a time."""

from collections.abc import Mapping

from icosa.frontend.source import Source
from icosa.frontend.tensors import declared_shape, graph_inputs
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Program
from icosa.ir.types import Shape
from icosa.measure.dependence import row_fault

FEW_ROWS, _MANY_ROWS = 3, 31
_SMALL_NODES, _SMALL_VALUES = 300, 1 << 16  # a model within these is also read for many rows


def refusal(fault: str) -> IcosaError:
    return IcosaError(f"{fault}, and each row is served alone: export the model with its first axis fixed in size")


def _batched_inputs(source: Source, single: Program) -> set[str]:
    """The inputs with a dynamic first axis, or none if the data has fixed the batch at one row.

    It has if another input keeps its batch further in, as the state `[layers, batch, width]` of an LSTM does.
    """
    if isinstance(source.model, Program):
        return set()
    declared = {value.name: declared_shape(value) for value in graph_inputs(source.model.graph)}
    batched = {name for name, sizes in declared.items() if sizes[:1] == [None]}
    others = (x for x in single.inputs if x.name not in batched)
    is_fixed = any((None, 1) in zip(declared[x.name], x.shape, strict=True) for x in others)
    return set() if is_fixed else batched


def checked_batch(source: Source, single: Program, shapes: Mapping[str, Shape] | None) -> Program | None:
    """Imports the model for `FEW_ROWS` rows, and raises if they interact. None if it takes no such batch.

    `single` is the model as it was imported, for one row.
    """
    batched = _batched_inputs(source, single)
    values = sum(node.size for node in single.nodes if node.data is None)
    is_small = len(single.nodes) <= _SMALL_NODES and values <= _SMALL_VALUES
    counts = (FEW_ROWS, _MANY_ROWS) if is_small else (FEW_ROWS,)
    batches = {}
    for rows in counts if batched else ():
        try:
            batches[rows] = source.read(shapes, rows).program
        except IcosaError:
            continue  # its shapes do not fit this many rows
        if fault := row_fault(single, batches[rows], rows, batched):
            raise refusal(fault)
    return batches.get(FEW_ROWS)

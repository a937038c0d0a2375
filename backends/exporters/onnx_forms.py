"""The ONNX form of every op, for floats and integers alike. A new op needs one entry in `FORMS`.

A form's result has a leading batch axis, so an op's own axis n is axis n + 1 here. Some operand is not constant.
"""

import math
from collections.abc import Callable

from icosa.backends.exporters import onnx_attention, onnx_loops, onnx_maps, onnx_products
from icosa.backends.exporters.onnx_builder import INT64, Value
from icosa.backends.exporters.onnx_writer import Form, Writer, element_type
from icosa.ir.graph import Node
from icosa.ir.ops.elementwise import BY_OPERATORS
from icosa.ir.strided import Strided


def _operands(writer: Writer, node: Node) -> list[Value]:
    """The operands of an elementwise op, in forms that broadcast against each other."""
    return [writer.aligned(x, len(node.shape)) for x in node.inputs]


def _by_operator(function: Callable[..., Value]) -> Form:
    return lambda writer, node: function(*_operands(writer, node))


def _by_op(op: str) -> Form:
    return lambda writer, node: writer.builder.apply(op, *_operands(writer, node))


def _comparison(op: str) -> Form:
    return lambda writer, node: writer.builder.compare(op, *_operands(writer, node)).signed()


def _select(writer: Writer, node: Node) -> Value:
    return writer.builder.where(*_operands(writer, node))


def _convert(writer: Writer, node: Node) -> Value:
    return writer.value(node.inputs[0]).signed().convert(element_type(node))


def _minimum(writer: Writer, node: Node) -> Value:
    """`min(max(x, low), high)` is one Clip if both limits are constant integers."""
    inner, (first, high) = node.inputs[0], _operands(writer, node)
    if inner.op == "max" and high.number is not None:
        x, low = (writer.aligned(operand, len(node.shape)) for operand in inner.inputs)
        if low.number is not None and low.number <= high.number:
            return x.clip(low, high)
    return writer.builder.apply("Min", first, high)


def _reshape(writer: Writer, node: Node) -> Value:
    return writer.value(node.inputs[0]).reshape(0, *node.shape)


def _transpose(writer: Writer, node: Node) -> Value:
    return writer.value(node.inputs[0]).transpose(0, *(axis + 1 for axis in node.attributes["order"]))


def _broadcast(writer: Writer, node: Node) -> Value:
    return writer.aligned(node.inputs[0], len(node.shape)).op("Expand", [1, *node.shape])


def _slice(writer: Writer, node: Node) -> Value:
    start, stop, axis = (node.attributes[name] for name in ("start", "stop", "axis"))
    return writer.value(node.inputs[0]).op("Slice", [start], [stop], [axis + 1])


def _concat(writer: Writer, node: Node) -> Value:
    return writer.builder.concat([writer.batched(x) for x in node.inputs], node.attributes["axis"] + 1)


def _view(writer: Writer, node: Node) -> Value:
    """A Gather at positions that are a sum of one Range for each axis, so that the file holds no table of them."""
    builder, strided = writer.builder, Strided(**node.attributes).merged()
    positions = builder.value(strided.offset)
    for size, stride in strided.axes:
        steps = builder.range(0, size * stride, stride) if stride else builder.value(0).op("Expand", [size])
        positions = positions.reshape(-1, 1) + steps
    return writer.value(node.inputs[0]).reshape(0, -1).take(positions.reshape(-1), 1).reshape(0, *node.shape)


def _take(writer: Writer, node: Node) -> Value:
    axis, table, index = node.attributes["axis"], writer.value(node.table), writer.value(node.index)
    if writer.is_constant(node.index):
        return table.take(index, axis + 1)
    if writer.is_constant(node.table):
        read = table.take(index, axis)  # the batch axis is now at `axis`
        return read.transpose(axis, *range(axis), *range(axis + 1, len(node.shape) + 1)) if axis else read
    outer, inner = math.prod(node.table.shape[:axis]), math.prod(node.table.shape[axis + 1 :])
    everywhere = index.signed().reshape(0, 1, -1, 1).op("Expand", [outer, 1, inner])
    return table.reshape(0, outer, -1, inner).op("GatherElements", everywhere, axis=2).reshape(0, *node.shape)


def _take_along(writer: Writer, node: Node) -> Value:
    table, index = writer.batched(node.table), writer.batched(node.index).signed()
    return table.op("GatherElements", index, axis=node.attributes["axis"] + 1)


def _update(writer: Writer, node: Node) -> Value:
    builder, (table, rows, start) = writer.builder, node.inputs
    axis, rank = node.attributes["axis"], len(node.shape)
    places = writer.aligned(start, rank).signed()
    if (count := rows.shape[axis]) > 1:
        places += builder.range(0, count).reshape(count, *(1,) * (rank - axis - 1))
    operands = [writer.batched(table).signed(), writer.spread(places, rows.shape), writer.batched(rows).signed()]
    return builder.emit("ScatterElements", operands, element_type(node), axis=axis + 1)


def _reduction(op: str) -> Form:
    def form(writer: Writer, node: Node) -> Value:
        x, axes = writer.value(node.inputs[0]), [axis + 1 for axis in node.attributes["axes"]]
        return x.signed().op(op, axes) if axes else x  # to ONNX, no axes means all of them

    return form


def _top_k(writer: Writer, node: Node) -> Value:
    x, count = writer.value(node.inputs[0]).signed(), writer.builder.literal([node.attributes["k"]])
    return writer.builder.emit("TopK", [x, count], INT64).signed()


def _matmul(writer: Writer, node: Node) -> Value:
    return writer.builder.apply("MatMul", *map(writer.value, node.inputs))


_FLOAT_FUNCTIONS = "Div Pow Floor Round Sqrt Exp Log Sigmoid Tanh Softplus Erf Sin Cos Atan Asinh"

FORMS: dict[str, Form] = {
    # Ops of every stage.
    **{name: _by_operator(meaning) for name, meaning in BY_OPERATORS.items()},
    "abs": _by_op("Abs"),
    "max": _by_op("Max"),
    "min": _minimum,
    "less": _comparison("Less"),
    "equal": _comparison("Equal"),
    "select": _select,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _slice,
    "concat": _concat,
    "view": _view,
    "take": _take,
    "take_along": _take_along,
    "update": _update,
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_max": _reduction("ReduceMax"),
    "top_k": _top_k,
    "loop": onnx_loops.turn,
    "carry": onnx_loops.carry,
    "end_loop": onnx_loops.end_loop,
    "after": onnx_loops.after,
    # Ops of the served program. Like those above, they must use only what `onnx_audit.py` allows.
    "headroom": onnx_products.headroom,
    "product": onnx_products.product,
    "contract": onnx_products.contract,
    "contract_max": onnx_products.contract_max,
    "key_scores": onnx_attention.key_scores,
    "value_sum": onnx_attention.value_sum,
    **onnx_maps.FORMS,
    # Ops of the float program.
    **{op.lower(): _by_op(op) for op in _FLOAT_FUNCTIONS.split()},
    "mul": _by_op("Mul"),
    "to_int": _convert,
    "to_float": _convert,
    "matmul": _matmul,
    "attention": onnx_attention.attention,
    "quaternion_map": onnx_maps.quaternion_map,
}

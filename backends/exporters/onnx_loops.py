"""A rolled loop as an ONNX Loop, whose size does not depend on its number of turns.

The body is written like any other nodes. `end_loop` then moves it into the Loop.
"""

from icosa.backends.exporters.onnx_builder import INT64, Carried, Value
from icosa.backends.exporters.onnx_writer import Writer, element_type
from icosa.ir.graph import Node

# The lint follows a Loop only if its count is a constant of at most this. So a loop that cannot be longer always takes
# its most turns, and a longer one takes those of the batch's longest stream.
MOST_FIXED_TURNS = 1024


def turn(writer: Writer, node: Node) -> Value:
    writer.counters[node] = writer.builder.parameter(INT64)
    return writer.spread(writer.counters[node].signed(), ())


def carry(writer: Writer, node: Node) -> Value:
    return writer.builder.parameter(element_type(node))


def _trip_count(writer: Writer, count: Node) -> Value:
    """The turns of the Loop, which are enough for every stream."""
    if count.proven and (count.bounds[1] <= MOST_FIXED_TURNS or writer.is_constant(count)):
        return writer.builder.value(count.bounds[1])
    return writer.batched(count).signed().op("ReduceMax", keepdims=0)


def end_loop(writer: Writer, node: Node) -> Value:
    builder, loop, carried = writer.builder, writer.program.loops[node], []
    counter = writer.counters[loop.turn]
    for own, next_node in loop.carried.items():
        rank = len(own.shape)
        initial = writer.spread(writer.aligned(own.inputs[0], rank), own.shape).signed()
        current, following = writer.value(own), writer.batched(next_node).signed()
        if not writer.is_constant(loop.count):  # a stream whose turns are over keeps its values
            is_running = builder.compare("Less", counter, writer.aligned(loop.count, rank))
            following = builder.where(is_running, following, current)
        carried.append(Carried(initial, current, following))
    results = builder.loop(_trip_count(writer, loop.count), counter, carried)
    writer.last_values.update(zip(loop.carried, results, strict=True))
    return writer.spread(builder.value(0), ())


def after(writer: Writer, node: Node) -> Value:
    return writer.last_values[node.inputs[0]]

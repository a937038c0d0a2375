"""Converters for control flow and sequences. A loop of known length is unrolled; any other is judged by one turn."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from icosa.frontend.converters import CONVERTERS, Call, UnsupportedError, converts, normal_axis, stand_in, tensors_in
from icosa.frontend.onnx_rows import scan_at_once
from icosa.ir import build
from icosa.ir.graph import Node, constant
from icosa.ir.types import I32, Type

MAX_TURNS = 1024


def stacked(parts: list[Node], axis: int) -> Node:
    axis = normal_axis(axis, len(parts[0].shape) + 1)
    return build.concat([build.reshape(x, *x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis)


def _stacked_turns(call: Call, parts: Sequence[Node], axis: int) -> Node:
    """Stacks a loop body's result from each iteration into one tensor, of the same element type."""
    return call.types.assign(stacked(list(parts), axis), call.types.of(parts[0]))


def _unknown(x: Any) -> Any:
    """Hides the value of `x`, so that a loop body is not judged by the constants of its first iteration."""
    return stand_in([x], x.type) if isinstance(x, Node) else x


def _sequence(call: Call) -> list[Node]:
    if not isinstance(call.operands[0], list):
        raise UnsupportedError("a sequence that depends on the data")
    return list(call.operands[0])


@converts("If")
def _if(call: Call) -> list[Any]:
    branches = call.get("then_branch"), call.get("else_branch")
    if call[0].data is not None:
        return call.run(branches[not call[0].array.item()], [])
    pairs = list(zip(*(call.run(branch, []) for branch in branches), strict=True))
    if not all(isinstance(a, Node) and isinstance(b, Node) and a.type == b.type for a, b in pairs):
        raise UnsupportedError("branches of different shapes", reads=[x for pair in pairs for x in pair])
    condition = build.reshape(call[0])
    return [call.types.assign(build.select(condition, a, b), call.types.of(a)) for a, b in pairs]


@converts("Loop")
def _loop(call: Call) -> list[Any]:
    body, count, going, carried = call.get("body"), call.optional(0), call.optional(1), list(call.operands[2:])
    limit = count.array.item() if count and count.data is not None else MAX_TURNS + 1
    turns: list[list[Node]] = []
    condition = going or call.types.assign(constant(1), TensorProto.BOOL)
    while (count is None or count.data is not None) and (going or limit <= MAX_TURNS) and len(turns) <= MAX_TURNS:
        if going and condition.data is None:
            break
        if len(turns) >= limit or (going and not condition.array.item()):
            if turns:
                return [*carried, *(_stacked_turns(call, column, 0) for column in zip(*turns, strict=True))]
            break
        turn = call.types.assign(constant(len(turns)), TensorProto.INT64)
        condition, *results = call.run(body, [turn, condition, *carried])
        carried = results[: len(carried)]
        turns.append(results[len(carried) :])
    unknown = stand_in([], Type(I32, ()))
    once = call.run(body, [unknown, unknown, *map(_unknown, call.operands[2:])])
    raise UnsupportedError(f"a length that depends on the data, or is over {MAX_TURNS}", reads=[*once[1:], once[0]])


@converts("Scan")
def _scan(call: Call) -> Sequence[Any]:
    if at_once := scan_at_once(call):
        return at_once
    count, batched = call.get("num_scan_inputs"), call.opset < 9  # opset 8 has lengths first, and a batch axis
    operands = [build.take(x, np.array(0)) for x in call.operands[1:]] if batched else list(call.operands)
    states, rows = operands[:-count], operands[-count:]
    axes = [normal_axis(a, len(x.shape)) for a, x in zip(call.get("scan_input_axes", [0] * count), rows, strict=True)]
    length, turns = rows[0].shape[axes[0]], []
    unrolled = 0 < length <= MAX_TURNS and not batched
    states = states if unrolled else list(map(_unknown, states))
    for turn in range(length if unrolled else 1):
        places = [length - 1 - turn if back else turn for back in call.get("scan_input_directions", [0] * count)]
        items = [build.take(x, np.array(place), axis) for x, place, axis in zip(rows, places, axes, strict=True)]
        items = [call.types.assign(item, call.types.of(x)) for item, x in zip(items, rows, strict=True)]
        results = call.run(call.get("body"), [*states, *items])
        states = results[: len(states)]
        turns.append(results[len(states) :])
    if not unrolled:
        raise UnsupportedError(f"a batch axis, or a length over {MAX_TURNS}", reads=[*states, *turns[0]])
    columns = list(zip(*turns, strict=True))
    backs, axes = (call.get(f"scan_output_{name}", [0] * len(columns)) for name in ("directions", "axes"))
    outputs = zip(columns, backs, axes, strict=True)
    return [*states, *(_stacked_turns(call, column[:: -1 if back else 1], axis) for column, back, axis in outputs)]


@converts("SequenceMap")
def _sequence_map(call: Call) -> list[Any]:
    if not isinstance(call.operands[0], list):
        raise UnsupportedError("a sequence that depends on the data", reads=call.run(call.get("body"), call.operands))
    body = call.get("body")
    items = ([x[i] if isinstance(x, list) else x for x in call.operands] for i in range(len(call.operands[0])))
    return list(map(list, zip(*(call.run(body, operands) for operands in items), strict=True)))


@converts("SequenceInsert")
def _sequence_insert(call: Call) -> list[Any]:
    sequence = _sequence(call)
    sequence.insert((call.integers(2) or [len(sequence)])[0], call[1])
    return [sequence]


@converts("ConcatFromSequence")
def _concat_from_sequence(call: Call) -> Node:
    parts, axis = list(tensors_in(_sequence(call))), call.get("axis")
    y = stacked(parts, axis) if call.get("new_axis") else build.concat(parts, normal_axis(axis, len(parts[0].shape)))
    return call.types.assign(y, call.types.of(parts[0]))


@converts("SequenceEmpty")
def _sequence_empty(call: Call) -> list[Any]:
    call.ignore("dtype")  # each element brings its own type
    return [[]]


CONVERTERS.update(
    {
        "SequenceAt": lambda c: _sequence(c)[(c.integers(1) or [0])[0]],
        "SequenceConstruct": lambda c: [list(c.operands)],
        "SequenceLength": lambda c: constant(len(_sequence(c))),
    }
)

"""Imports a Scan whose turns do not depend on each other for all turns at once.

That is how skl2onnx writes the distance to every training row, which would otherwise be a copy of the body for each.
"""

from collections.abc import Sequence
from typing import Any

import onnx

from icosa.frontend.converters import Call
from icosa.ir import build
from icosa.ir.graph import Node, ancestors, make, placeholder
from icosa.ir.types import F32, Type

_OPTIONS = "scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions"


def _passes_states_on(body: onnx.GraphProto, count: int) -> bool:
    copied = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    pairs = zip(body.input[:count], body.output, strict=False)
    return all(copied.get(new.name, new.name) == old.name for old, new in pairs)


def _for_all_turns(node: Node, stacked: dict[Node, Node], turns: int) -> Node | None:
    """The node's value in every turn, on a new leading axis, if its op is one of a few."""
    if node.elementwise:
        ranked = {x: (turns, *(1,) * (len(node.shape) - len(x.shape)), *x.shape) for x in node.inputs}
        operands = (build.reshape(stacked[x], *ranked[x]) if x in stacked else x for x in node.inputs)
        return make(node.op, *operands, **node.attributes)
    if node.op == "reshape":
        return build.reshape(stacked[node.inputs[0]], turns, *node.shape)
    if node.op in ("reduce_sum", "reduce_max"):
        return make(node.op, stacked[node.inputs[0]], axes=tuple(axis + 1 for axis in node.attributes["axes"]))
    return None


def scan_at_once(call: Call) -> Sequence[Any] | None:
    """The Scan's results, or None if it must be taken turn by turn."""
    count, body = call.get("num_scan_inputs"), call.get("body")
    states, sequences = call.operands[:-count], call.operands[-count:]
    is_plain = call.opset >= 9 and not any(any(call.get(name, ())) for name in _OPTIONS)
    if not is_plain or not _passes_states_on(body, len(states)) or any(x.dtype != F32 or not x.size for x in sequences):
        return None
    items = [call.types.assign(placeholder("", Type(F32, x.shape[1:])), call.types.of(x)) for x in sequences]
    results, stacked = call.run(body, [*states, *items])[len(states) :], dict(zip(items, sequences, strict=True))
    for node in ancestors(results, stop=states):
        if not stacked.keys().isdisjoint(node.inputs):
            if (value := _for_all_turns(node, stacked, sequences[0].shape[0])) is None:
                return None
            stacked[node] = value
    if not all(x in stacked for x in results):
        return None
    return [*states, *(call.types.assign(stacked[x], call.types.of(x)) for x in results)]

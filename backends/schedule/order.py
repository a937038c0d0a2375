"""Whether anything can tell the order in which a top-k lists its choices. A routed map cannot: its sums are exact."""

from icosa.ir.graph import Node, Program
from icosa.ir.ops import MAPS

_FOLLOWED = 100  # values


def order_matters(program: Program, top: Node) -> bool:
    """It follows the values that are laid out `[rows, k, ...]`, until a reduction or a map takes all k together."""
    k = top.shape[-1]
    rows, listed, pending = top.size // k, {top}, [top]
    for node in pending:
        if node in program.outputs.values():
            return True
        for user in program.users[node]:
            if user not in listed and not _takes_all(user, rows) and user.op not in MAPS:
                listed.add(user)
                pending.append(user)
        if len(pending) > _FOLLOWED:
            return True
    return not all(_is_blind(user, listed, rows, k) for node in listed for user in program.users[node])


def _takes_all(node: Node, rows: int) -> bool:
    return node.op in ("reduce_sum", "reduce_max") and node.size == rows and node.shape[0] == rows


def _is_blind(node: Node, listed: set[Node], rows: int, k: int) -> bool:
    """Whether reordering the choices in its operands at most reorders its result in the same way."""
    inside = [x in listed for x in node.inputs]
    if node.op in MAPS:
        return inside == [True, False, True] and node.inputs[2].shape == (rows, k)
    if node.op == "take_along":
        return inside == [False, True] and node.attributes["axis"] == 1 and node.shape[:2] == (rows, k)
    if node.op == "broadcast":
        return node.shape[:2] == (rows, k) and node.inputs[0].shape == (rows, k, 1) and len(node.shape) == 3
    if node.elementwise:
        per_row = (rows, *(1,) * (len(node.shape) - 1))
        return all(x.shape == node.shape if x in listed else x.size == 1 or x.shape == per_row for x in node.inputs)
    return node.op == "reshape" or _takes_all(node, rows)

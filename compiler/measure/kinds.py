"""What an output holds, which decides how its error is scored."""

from enum import Enum, auto

from icosa.ir.graph import Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.types import F32

_DECISIONS = ("less", "equal", "top_k")
_QUANTITIES = ("to_int", "reduce_sum", "matmul", *MAPS)


class Kind(Enum):
    QUANTITY = auto()  # it can be nearly right, and a small value matters as much as a large one
    PROBABILITY = auto()  # it can be nearly right, and a small value matters little
    CHOICE = auto()  # an index, a class or a truth value, which is right or wrong


def _is_quantity(output: Node) -> bool:
    """Whether an integer's value comes from a rounded float or a sum, other than through an index or a condition."""
    pending, seen = [output], {output}
    for node in pending:
        if node.op in _QUANTITIES:
            return True
        if node.op in _DECISIONS:
            continue
        if node.op in ("take", "take_along"):
            sources = node.inputs[:1]
        else:
            sources = node.inputs[1:] if node.op == "select" else node.inputs
        pending.extend(source for source in sources if source not in seen)
        seen.update(sources)
    return False


def _kind(output: Node) -> Kind:
    if output.dtype != F32:
        return Kind.QUANTITY if _is_quantity(output) else Kind.CHOICE
    while output.rearranges:
        output = output.inputs[0]
    return Kind.PROBABILITY if output.op == "sigmoid" else Kind.QUANTITY


def output_kinds(program: Program) -> dict[str, Kind]:
    """The kind of each result of a float program."""
    return {name: _kind(node) for name, node in program.results.items()}

"""Whether an output holds quantities, which can be nearly right, or choices, which are right or wrong."""

from icosa.ir.graph import Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.types import F32

_DECISIONS = ("less", "equal", "top_k")
_QUANTITIES = ("to_int", "reduce_sum", "matmul", *MAPS)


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


def choice_outputs(program: Program) -> set[str]:
    """The results of a float program that are indices, classes or truth values."""
    return {name for name, node in program.results.items() if node.dtype != F32 and not _is_quantity(node)}

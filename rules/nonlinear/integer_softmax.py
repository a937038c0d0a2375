"""An exponential in integer form. Scales cannot be followed there, so one that may be normalised is `unverified`."""

from collections.abc import Collection, Iterator

from icosa.ir.graph import Node, Program
from icosa.ir.types import F32
from icosa.rules.findings import Finding
from icosa.rules.sums import elements
from icosa.rules.sums.shift_add import bit_operands


def _is_function(node: Node) -> bool:
    """Whether it reads a table of one function, such as a reciprocal or a logarithm."""
    return elements.is_table_read(node) and len(node.inputs[0].shape) == 1


def findings(program: Program, exponentials: Collection[Node]) -> Iterator[Finding]:
    """`exponentials` are table reads. A later table may divide by them, and so may a sum that meets its own terms."""
    if not exponentials:
        return
    before_sum, after_sum = set(exponentials), set[Node]()
    for node in program.nodes:
        terms, sums = ([x for x in node.inputs if x in stage] for stage in (before_sum, after_sum))
        if node.dtype == F32 or not (terms or sums):
            continue
        meets_terms = node.elementwise and any(total.size < term.size for total in sums for term in terms)
        if meets_terms or _is_function(node):
            message = "an exponential in integer form may be part of a softmax or a banned activation"
            yield Finding("unverified", message, (node.location,))
        elif sums or (node.op == "reduce_sum" and bit_operands(node) is None):
            after_sum.add(node)
        else:
            before_sum.add(node)

"""D23 and D25 on functions: normalised exponentials and banned activations. They run before constants are folded."""

from collections.abc import Hashable, Iterator

import numpy as np

from icosa.ir.chains import Chain, chain_sources
from icosa.ir.graph import CONST, Node, Program, ancestors
from icosa.ir.types import F32
from icosa.rules import fitting
from icosa.rules.findings import Finding

_BANNED_OPS = {"sigmoid": "a sigmoid", "tanh": "a tanh", "softplus": "a softplus", "erf": "an erf, as in GELU"}
_TABLE_ENTRIES = 16  # a shorter table is not judged
_CHAIN_OPS = 64  # how far back a function of one input is followed
_KINKS = 4  # fewer than this cannot make straight pieces follow a curve


def _variables(node: Node) -> list[Node]:
    operands = node.inputs[:1] if node.rearranges else node.inputs
    return [x for x in operands if x.op != CONST]


def _is_affine(node: Node) -> bool:
    """Whether it only moves, casts, scales or shifts one operand."""
    simple = node.rearranges or node.op in ("add", "sub", "neg", "mul", "to_float")
    return (simple or (node.op == "div" and node.inputs[1].op == CONST)) and len(_variables(node)) == 1


def tables(program: Program, tolerance: float) -> dict[Node, str]:
    """Each read of a table by a run-time index, if the table follows a known function."""
    found = {}
    for node in program.nodes:
        table = node.inputs[0] if node.op in ("take", "take_along") and not node.rearranges else None
        while table and table.op == "broadcast":
            table = table.inputs[0]
        if table and table.data is not None and _TABLE_ENTRIES <= table.size == max(table.shape):
            entries = table.array.ravel()
            orders = entries, np.roll(entries, len(entries) // 2)  # the second is for signed indices
            if name := next(filter(None, (fitting.tabulated_function(order, tolerance) for order in orders)), None):
                found[node] = name
    return found


def _is_exponential(node: Node) -> bool:
    if node.op == "pow":
        return node.inputs[0].op == CONST != node.inputs[1].op
    exponent = node.inputs[0] if node.op == "exp" else None
    while exponent and _is_affine(exponent):
        (exponent,) = _variables(exponent)
    return exponent is not None and exponent.op not in ("log", "asinh")  # exp(c log x) is a power


def softmax(program: Program, tabulated: dict[Node, str]) -> Iterator[Finding]:
    """Follows exponentials into sums, and those sums into a quotient or a logarithm."""
    sources = chain_sources(program)
    exponentials = {node for node, name in tabulated.items() if name == fitting.EXPONENTIAL}
    sums: set[Node] = set()
    for node in program.nodes:
        operands = node.inputs[:1] if node.op in ("div", "take", "take_along") else node.inputs
        if _is_exponential(node):
            exponentials.add(node)
        if exponentials.isdisjoint(node.inputs) and sums.isdisjoint(node.inputs):
            continue
        # Rounding and offsets by whole numbers are followed too, for quantised forms.
        keeps = node.rearranges or node.op in ("mul", "div", "select", "concat", "take", "take_along", "opaque")
        keeps |= node.op in ("to_int", "to_float", "floor", "min", "max") or _is_zero_point(node)
        if keeps and not exponentials.isdisjoint(operands):
            exponentials.add(node)
        adds = node.op in ("reduce_sum", "matmul") and not exponentials.isdisjoint(operands)
        if node.op == "add" and len(_variables(node)) == 2:
            adds = not sums.isdisjoint(operands) or (exponentials.issuperset(operands) and node not in sources)
        elif node.op == "add" and _is_affine(node) and _is_shifted_pair(_variables(node)[0]):
            adds = True
        if adds or ((keeps or node.op == "reduce_sum" or _is_affine(node)) and not sums.isdisjoint(operands)):
            sums.add(node)
        inverts = node.op == "pow" and node.inputs[1].data is not None and (node.inputs[1].array == -1).all()
        if (node.op == "div" and node.inputs[1] in sums) or (inverts and node.inputs[0] in sums):
            yield Finding("softmax", "exponentials are divided by their sum", (node.location,))
        elif node.op == "log" and node.inputs[0] in sums:
            yield Finding("softmax", "it takes the logarithm of a sum of exponentials", (node.location,))


def _is_shifted_pair(node: Node) -> bool:
    """`exp(min(a, b) - max(a, b))`: with 1 added, it is a sum of two exponentials after the max step."""
    difference = node.inputs[0] if node.op == "exp" else node
    if difference.op != "sub" or difference is node:
        return False
    ops = [{x.op for x in ancestors([side], limit=4)} for side in difference.inputs]
    return "min" in ops[0] and "max" in ops[1]


def _is_zero_point(node: Node) -> bool:
    """An offset that belongs to rounding: just before `floor`, or beside a cast."""
    if node.op not in ("add", "sub") or not _is_affine(node):
        return False
    amount = next(x for x in node.inputs if x.op == CONST)
    half = amount.size == 1 and amount.data is not None and amount.array.item() == 0.5
    return half or _variables(node)[0].op in ("to_float", "select", "floor")


def _is_curved(node: Node) -> bool:
    if node.op in ("mul", "div"):
        return not _is_affine(node)
    return node.op in ("exp", "log", "pow", "sqrt", "sin", "cos", "atan", "asinh")


class _Chains:
    """Every value as a function of earlier ones alone, looking through moves, and taking one channel of a constant."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.dominators: dict[Node, tuple[Node, ...]] = {}  # nearest first
        self.verdicts: dict[Hashable, str | None] = {}

    def add(self, node: Node) -> None:
        known = all(x.data is not None and x.size for x in node.inputs if x.op == CONST)
        if (node.elementwise or node.rearranges) and known and (operands := _variables(node)):
            first, *others = ((x, *self.dominators.get(x, ())) for x in operands)
            self.dominators[node] = tuple(x for x in first if all(x in other for other in others))[:_CHAIN_OPS]

    def banned(self, end: Node, reported: set[Node]) -> str | None:
        """Tries each earlier value as the input. Scales and shifts on either side are left to the fit."""
        if end.dtype != F32 or _is_affine(end):
            return None
        following, curves = end, 0
        for source in self.dominators.get(end, ()):
            if not _is_affine(following):
                nodes = [x for x in ancestors([end], stop=[source]) if x is not source]
                if not reported.isdisjoint(nodes) or len(nodes) > 2 * _CHAIN_OPS or (curves := curves + 1) > 4:
                    return None
                kinks = sum(x.op in ("min", "max", "abs", "select") for x in nodes)
                merges = any(len(_variables(x)) > 1 for x in nodes)
                if (sum(map(_is_curved, nodes)) > 1 - merges or (merges and kinks >= _KINKS)) and source.dtype == F32:
                    chain = Chain(source, end)
                    if (key := chain.signature) not in self.verdicts:
                        self.verdicts[key] = fitting.banned_function(chain, self.tolerance)
                    if self.verdicts[key]:
                        return self.verdicts[key]
            following = source
        return None


def banned_activations(program: Program, tabulated: dict[Node, str], tolerance: float) -> Iterator[Finding]:
    chains, reported = _Chains(tolerance), set[Node]()
    for node in program.nodes:
        chains.add(node)
        name = _BANNED_OPS.get(node.op) or chains.banned(node, reported)
        if tabulated.get(node) in fitting.BANNED:
            name = f"{tabulated[node]}, from a table"
        if name:
            reported.add(node)
            if not any(x in reported and x.location == node.location for x in node.inputs):
                yield Finding("banned-activation", f"it computes {name}", (node.location,))


def findings(program: Program, tolerance: float) -> Iterator[Finding]:
    tabulated = tables(program, tolerance)
    yield from softmax(program, tabulated)
    yield from banned_activations(program, tabulated, tolerance)

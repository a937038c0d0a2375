"""Which earlier values a node is a function of, alone. The rules evaluate such chains to learn what they compute."""

from collections.abc import Iterator

from icosa.ir.chains import Chain
from icosa.ir.graph import CONST, Node, Program
from icosa.ir.types import F32

_CHAIN_OPS = 64  # how far back a function of one input is followed
_KINKS = 4  # fewer than this cannot make straight pieces follow a curve
_CURVES = ("exp", "log", "pow", "sqrt", "sin", "cos", "atan", "asinh", "tanh", "sigmoid", "softplus", "erf")


def variables(node: Node) -> list[Node]:
    """The operands that are not constants. An index that only rearranges is none."""
    operands = node.inputs[:1] if node.rearranges else node.inputs
    return [x for x in operands if x.op != CONST]


def is_affine(node: Node) -> bool:
    """Whether it only moves, casts, scales or shifts one operand."""
    simple = node.rearranges or node.op in ("add", "sub", "neg", "mul", "to_float")
    return (simple or (node.op == "div" and node.inputs[1].op == CONST)) and len(variables(node)) == 1


def _is_curved(node: Node) -> bool:
    return not is_affine(node) if node.op in ("mul", "div") else node.op in _CURVES


def is_compound(chain: Chain) -> bool:
    """Whether it has enough parts to follow a curve that none of its ops computes alone."""
    merges = any(len(variables(x)) > 1 for x in chain.nodes)
    kinks = sum(x.op in ("min", "max", "abs", "select") for x in chain.nodes)
    curves = sum(map(_is_curved, chain.nodes))
    return curves > 1 or (merges and (curves > 0 or kinks >= _KINKS))


class Chains:
    """Every value as a function of earlier ones alone, looking through moves, and taking one channel of a constant."""

    def __init__(self, program: Program) -> None:
        self.dominators: dict[Node, tuple[Node, ...]] = {}  # nearest first
        self._curved: set[Node] = set()
        self._smooth: set[Node] = set()  # those that follow a curved op
        self._rounded: set[Node] = set()
        for node in program.nodes:
            known = all(x.data is not None and x.size for x in node.inputs if x.op == CONST)
            if (node.elementwise or node.rearranges) and known and (operands := variables(node)):
                first, *others = ((x, *self.dominators.get(x, ())) for x in operands)
                shared = (x for x in first if all(x in other for other in others))
                self.dominators[node] = tuple(shared)[:_CHAIN_OPS]
                bends = _is_curved(node) or len(operands) > 1 or not self._curved.isdisjoint(operands)
                if bends and self.dominators[node]:
                    self._curved.add(node)
                if _is_curved(node) or not self._smooth.isdisjoint(operands):
                    self._smooth.add(node)
                if node.op in ("floor", "round") or not self._rounded.isdisjoint(operands):
                    self._rounded.add(node)

    def only_rounds(self, end: Node) -> bool:
        """Whether its chains round and have no curved op, as a quantiser's do."""
        return end in self._rounded and end not in self._smooth

    def may_curve(self, end: Node) -> bool:
        """A quick test: without a curved op or a merge, no chain that ends here is worth evaluating."""
        return end in self._curved

    def ending_at(self, end: Node, with_scales: bool = False) -> Iterator[Chain]:
        """Chains from ever earlier float values. Of a run of scales and shifts, each starts after it, or before too."""
        following = end
        for source in self.dominators.get(end, ()):
            starts_run = with_scales and not is_affine(source)
            if (starts_run or not is_affine(following)) and source.dtype == F32:
                chain = Chain(source, end)
                if len(chain.nodes) > 2 * _CHAIN_OPS:
                    return
                yield chain
            following = source

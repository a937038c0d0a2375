"""Which values are exponentials of an earlier one: the op itself, a table, or any chain that evaluates to one."""

from collections.abc import Container, Hashable
from itertools import islice

from icosa.ir.chains import Chain
from icosa.ir.graph import CONST, Node, ancestors
from icosa.ir.types import F32
from icosa.rules.nonlinear import growth
from icosa.rules.nonlinear.one_input import Chains, is_affine, is_compound

_CHAINS = 40  # the most inputs that are tried for a spelled-out exponential
_NEARBY = 6  # ops searched for a maximum


def _is_at_most_zero(node: Node) -> bool:
    """Whether it is a value less its maximum, or less than zero by a last `min` or negation."""
    if node.op == "sub":
        return any(x.op in ("reduce_max", "max") for x in ancestors(node.inputs[1:], limit=_NEARBY))
    if node.op == "min":
        return any(x.data is not None and (x.array <= 0).all() for x in node.inputs)
    return node.op == "neg" and node.inputs[0].op == "abs"


def _has_variable_exponent(node: Node) -> bool:
    """Whether it raises a base, or shifts a constant, by an amount that changes from element to element."""
    if node.op not in ("pow", "shl", "shr") or node.inputs[1].op == CONST:
        return False
    base, exponent = node.inputs
    return base.op == CONST or (node.op == "pow" and exponent.size == node.size)


def _has_logarithm(chain: Chain) -> bool:
    return any(node.op in ("log", "asinh") for node in chain.nodes)


class Exponentials:
    """Judges nodes one by one. `tables` are the reads of tables that hold an exponential."""

    def __init__(self, chains: Chains, tables: Container[Node], tolerance: float) -> None:
        self.chains, self.tables, self.tolerance = chains, tables, tolerance
        self.verdicts: dict[Hashable, bool] = {}

    def includes(self, node: Node) -> bool:
        if node.op == "exp" or _has_variable_exponent(node):
            # exp(c log x) is a power, unless the whole chain still follows an exponential.
            cancels = any(map(growth.grows_as_logarithm, self._with_logarithms(node.inputs[-1])))
            return not cancels or any(map(self._fits, self._with_logarithms(node)))
        if node.dtype != F32 or node.rearranges or not node.elementwise:
            return node in self.tables
        if is_affine(node) and node.op not in ("add", "sub"):  # only an offset can complete an exponential
            return False
        may_grow = self.chains.may_curve(node) and not self.chains.only_rounds(node)
        return may_grow and any(map(self._fits, self._ending_at(node)))

    def _ending_at(self, node: Node) -> list[Chain]:
        return list(islice(self.chains.ending_at(node, with_scales=True), _CHAINS))

    def _with_logarithms(self, node: Node) -> list[Chain]:
        return list(filter(_has_logarithm, self._ending_at(node)))

    def _fits(self, chain: Chain) -> bool:
        if not is_compound(chain) and not any(node.op == "pow" for node in chain.nodes):
            return False
        one_sided = _is_at_most_zero(chain.source)
        if (key := (chain.signature, one_sided)) not in self.verdicts:
            sides = {False, one_sided}
            self.verdicts[key] = any(growth.is_exponential(chain, self.tolerance, side) for side in sides)
        return self.verdicts[key]

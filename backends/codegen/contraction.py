"""Matrix products of two run-time tensors (ir/ops/contraction.py). Lanes and threads lie along a result's rows."""

from collections.abc import Sequence

from icosa.backends.codegen.code import Memory, Value, Variable
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.primitives import product
from icosa.ir.graph import Node


class _Contraction:
    def __init__(self, machine: Machine, node: Node, operands: Sequence[Memory]) -> None:
        self.code, self.node, self.operands = machine.code, node, operands
        self.terms, self.columns = node.inputs[1].shape[1:]

    def largest(self, left: Value, right: Value, place: Value, lanes: int) -> Value:
        """`left` and `right` are the places of the first term's factors, and `place` that of the result."""
        left_exponents, right_exponents = self.operands
        top, column = Variable(self.code.constant(-(1 << 31), lanes=lanes)), Variable(right)
        with self.code.loop(self.terms) as k:
            term = right_exponents.load(column.advance(self.columns), lanes) + left_exponents.load(left + k)
            top.value = top.value.maximum(term)
        return top.value

    def total(self, left: Value, right: Value, place: Value, lanes: int) -> Value:
        """The bits that are dropped in the end are summed apart, so that two words hold the exact sum."""
        multipliers, multiplicands, left_exponents, right_exponents, tops = self.operands
        shift, drop = self.node.attributes["shift"], self.node.attributes["drop"]
        signed, top = self.node.inputs[0].bounds[0] < 0, tops.load(place, lanes)
        high, low = (Variable(self.code.constant(start, lanes=lanes)) for start in (0, 1 << drop >> 1))
        column = Variable(right)
        with self.code.loop(self.terms) as k:
            at = column.advance(self.columns)
            term = product(multiplicands.load(at, lanes), multipliers.load(left + k), shift, signed)
            term >>= (top - right_exponents.load(at, lanes) - left_exponents.load(left + k)).maximum(0).minimum(31)
            high.value += term >> drop
            low.value += term & ((1 << drop) - 1)
        total: Value = high.value + (low.value >> drop)
        return total


def contract(machine: Machine, node: Node, operands: Sequence[Memory], result: Memory) -> None:
    contraction, (groups, rows, columns) = _Contraction(machine, node, operands), node.shape
    element = contraction.total if node.op == "contract" else contraction.largest
    with machine.code.loop(groups) as group, machine.rows(rows, columns) as (crew, row, row_start):
        left = (group.times(rows) + row).times(contraction.terms)
        right, first = group.times(contraction.terms * columns), group.times(rows * columns) + row_start

        def compute(column: Value, lanes: int) -> None:
            result.store(first + column, element(left, right + column, first + column, lanes))

        crew.sweep(columns, compute, crew.lanes)

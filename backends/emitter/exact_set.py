"""The kernel of the exact-set product (ir/cayley.py), for every target."""

import numpy as np

from icosa.backends.emitter.code import Memory, Value, Variable
from icosa.backends.emitter.machine import Machine
from icosa.backends.emitter.maps import AddConstant, MapKernel
from icosa.ir import cayley
from icosa.ir.graph import Node


def _times_mantissa(x: Value, m: Value) -> Value:
    """`x * (4 + m)`."""
    high, low = (-(m >> bit & 1) for bit in (1, 0))
    return (x << 2) + (x << 1 & high) + (x & low)


class CayleyKernel(MapKernel):
    """An output at a time. On a vector machine, its coordinates are one vector."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.row_size, self.scratch_size = node.shape[1], 0
        self.places = np.arange(self.row_size)

    def emit(
        self, machine: Machine, constant: AddConstant, x: Memory, route: Memory, y: Memory, scratch: Memory
    ) -> None:
        code, width = machine.code, 2 * self.components
        lanes = min(width, machine.lanes)
        products, coordinates = (
            constant(cayley.tables()[0].astype(np.int8)),
            constant(cayley.tables()[1].astype(np.int32)),
        )
        read_terms = self.terms_of(machine, constant, route, self.codes, 4)

        def output(j: Value, _: int) -> None:
            sums = {part: Variable(code.constant(0, 32, lanes)) for part in range(0, width, lanes)}
            with read_terms(j) as (word, offset):
                h1, h2, n, f = (x.load(offset + field) & mask for field, mask in enumerate(cayley.FIELD_MASKS))
                rows = [
                    coordinates + (products.load(g << 7 | h).resized(32) << 3)
                    for g in (word & 127, word >> 7 & 127)
                    for h in (h1, h2)
                ]
                for part, total in sums.items():
                    first, second, third, last = (row.load(part, lanes) for row in rows)
                    term = _times_mantissa(_times_mantissa(((first << 2) + second + third << 2) + last, word >> 14), n)
                    total.advance(term << cayley.headroom(self.fan_in) >> (word >> 16) + f)
            for part, total in sums.items():
                y.store(j.times(width) + part, total.value)

        machine.sweep(len(self.codes), output, 1)

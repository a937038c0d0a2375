"""The kernel of the exact-set product (ir/encodings/cayley.py), for every target."""

import numpy as np

from icosa.backends.codegen.code import Value, Variable
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.maps import AddConstant, MapKernel, Row
from icosa.ir.encodings import cayley


def _times_mantissa(x: Value, m: Value) -> Value:
    """`x * (4 + m)`."""
    high, low = (-(m >> bit & 1) for bit in (1, 0))
    return (x << 2) + (x << 1 & high) + (x & low)


class CayleyKernel(MapKernel):
    """An output at a time. On a vector machine, its coordinates are one vector."""

    def emit(self, machine: Machine, constant: AddConstant, row: Row, part: Value | None = None) -> None:
        code, width = machine.code, 2 * self.components
        lanes = min(width, machine.lanes)
        products, coordinates = (
            constant(cayley.tables()[0].astype(np.int8)),
            constant(cayley.tables()[1].astype(np.int32)),
        )
        # Threads read adjacent words together; one thread reads its output's words in turn.
        across, along = (1, self.outputs) if machine.threads > 1 else (self.codes.shape[1], 1)
        weights = constant(self.codes.T if machine.threads > 1 else self.codes)
        blocks = constant((4 * self.route).astype(np.int32))
        route_starts = constant((np.arange(self.outputs) // self.width * self.fan_in).astype(np.int32))

        def output(j: Value, _: int) -> None:
            sums = {start: Variable(code.constant(0, 32, lanes)) for start in range(0, width, lanes)}
            own, offsets = weights + j.times(across), blocks + route_starts.load(j)
            with code.loop(self.fan_in) as k:
                word, x = own.load((k if self.static else row.route.load(k)).times(along)), row.x + offsets.load(k)
                h1, h2, n, f = (x.load(field) & mask for field, mask in enumerate(cayley.FIELD_MASKS))
                rows = [
                    coordinates + (products.load(g << 7 | h).resized(32) << 3)
                    for g in (word & 127, word >> 7 & 127)
                    for h in (h1, h2)
                ]
                for start, total in sums.items():
                    first, second, third, last = (x.load(start, lanes) for x in rows)
                    term = _times_mantissa(_times_mantissa(((first << 2) + second + third << 2) + last, word >> 14), n)
                    total.advance(term << cayley.headroom(self.fan_in) >> (word >> 16) + f)
            for start, total in sums.items():
                row.y.store(j.times(width) + start, total.value)

        machine.sweep(len(self.codes), output, 1)

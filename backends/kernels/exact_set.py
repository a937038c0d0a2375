"""The kernel of the exact-set product (ir/encodings/cayley.py), for every target."""

import numpy as np

from icosa.backends.codegen.code import Value, Variable
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.maps import AddConstant, MapKernel, Tile
from icosa.geometry.icosian import alphabet
from icosa.ir.encodings import cayley, mantissa


class CayleyKernel(MapKernel):
    """An output at a time. On a vector machine, its coordinates are one vector."""

    @property
    def weight_bytes(self) -> int:
        return int(self.codes.nbytes)

    def emit(self, machine: Machine, constant: AddConstant, tile: Tile) -> None:
        (row,) = tile.rows
        code, width = machine.code, 2 * self.components
        lanes = min(width, machine.lanes)
        cayley_table, exact_roots = cayley.tables()
        products, coordinates = constant(cayley_table.astype(np.int8)), constant(exact_roots.astype(np.int32))
        # Threads read adjacent words together; one thread reads its output's words in turn.
        across, along = (1, self.outputs) if machine.threads > 1 else (self.codes.shape[1], 1)
        weights = constant(self.codes.T if machine.threads > 1 else self.codes)
        blocks = constant((4 * self.route).astype(np.int32))
        route_starts = constant((np.arange(self.outputs) // self.width * self.fan_in).astype(np.int32))

        def output(j: Value, _: int) -> None:
            sums = {start: Variable(code.constant(0, 32, lanes)) for start in range(0, width, lanes)}
            own, offsets = weights + j.times(across), blocks + route_starts.load(j)
            with code.loop(self.fan_in) as k:
                word = own.load((k if self.static else row.route.load(k)).times(along))
                g1, g2, m, e = self.alphabet.fields(word)
                x = row.x + offsets.load(k)
                h1, h2, n, f = (x.load(field) & mask for field, mask in enumerate(cayley.FIELD_MASKS))
                indices = [products.load((g << alphabet.INDEX_BITS) | h) for g in (g1, g2) for h in (h1, h2)]
                points = [coordinates + (index.resized(32) << 3) for index in indices]
                for start, total in sums.items():
                    g1_h1, g1_h2, g2_h1, g2_h2 = (point.load(start, lanes) for point in points)
                    term = (((g1_h1 << 2) + g1_h2 + g2_h1) << 2) + g2_h2
                    for bits in (m, n):
                        term = mantissa.times(term, mantissa.bit_masks(bits))
                    total.advance((term << cayley.headroom(self.fan_in)) >> (e + f))
            for start, total in sums.items():
                row.y.store(j.times(width) + start, total.value)

        machine.sweep(len(self.codes), output, 1)

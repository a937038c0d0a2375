"""An embedding table that is stored in the alphabet. A row's codes are read, and decoded by shifts and adds.

before:  %y = take @table, %index
after:   %codes = take @codes, %index     then a read of the icosians' coordinates for each term, and the scales
"""

from functools import partial, reduce

import numpy as np

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import INDEX_BITS, MANTISSA_BITS, ZERO
from icosa.geometry.icosian.snap import GAIN_BITS, SnappedMap
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.lowering import arithmetic, map_inputs
from icosa.lowering.precision import Precision
from icosa.lowering.scaled import Scaled
from icosa.quantise.weights import Encoded

_FRACTION_BITS = 27  # the terms, the mantissa and the gain make at most 1.375 * 1.75 * 1.875, which is under 2^3
_SLACK = 3  # a row's largest weight is about 1


def _grown(x: Node, fraction: Node, bits: int) -> Node:
    """`x * (1 + fraction / 2^bits)`."""
    return x + make("product", x, fraction, shift=bits)


def read_rows(snapped: SnappedMap, codes: Node, index: Node) -> Scaled:
    """`snapped.values()[index]`, as `[*index.shape, blocks, 4]`. `codes` is the constant that holds `snapped.codes`.

    The index must be proved to lie within the table. A row has one exponent.
    """
    alphabet, name = snapped.alphabet(), codes.name
    roots = np.pad(icosians.roots(), ((0, (1 << INDEX_BITS) - ZERO), (0, 0)))
    coordinates = constant(np.rint(np.ldexp(roots, _FRACTION_BITS - alphabet.shifts[-1])).astype(int), "icosians")

    *indices, m, e = alphabet.fields(build.take(codes, index))
    sums = alphabet.weighted([build.take(coordinates, g) for g in indices])
    m, e = (build.reshape(field, *field.shape, 1) for field in (m, e))
    values = _grown(sums, m, MANTISSA_BITS) >> e
    if snapped.gains.any():
        values = _grown(
            values, build.take(constant(snapped.gains[:, None, None], f"{name}.row_gain"), index), GAIN_BITS
        )
    exponents = constant(snapped.exponents[:, None, None] - _FRACTION_BITS, f"{name}.exponent")
    return Scaled.of_integers(values, build.take(exponents, index), _SLACK, rough=True)


def read_table(table: Encoded, name: str, index: Node, precision: Precision) -> Scaled:
    """`table.values()[index]`: its parts are added, and their change of basis is undone."""
    codes = constant(table.snapped.codes, name, table.level.encoding.dtype)
    rows, flat_index = len(codes.array) // table.level.parts, build.reshape(index, -1)
    parts = [read_rows(table.snapped, codes, flat_index + part * rows) for part in range(table.level.parts)]
    blocks = reduce(partial(arithmetic.add, precision=precision), parts)
    m = build.select(constant(icosians.SIGNS[0] < 0), -blocks.m, blocks.m)  # the blocks are stored conjugated
    values = Scaled(build.reshape(m, index.size, -1), build.reshape(blocks.e, index.size, -1), blocks.slack, rough=True)
    values = map_inputs.restored(values, table.reading.basis, name)
    e = build.reshape(values.e, *index.shape, -1)
    return Scaled(build.reshape(values.m, *index.shape, -1), e, values.slack, values.rough)

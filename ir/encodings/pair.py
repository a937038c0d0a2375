"""The pair: a block is `(1 + m/4) * 2^-e * (g1 + g2/4)`, in 19 bits.

Its fields and its snap are in `geometry/icosian/`, where training uses them too.
"""

from typing import ClassVar

import numpy as np

from icosa.geometry.icosian import alphabet, feedback
from icosa.geometry.icosian.alphabet import EXPONENT_AT, EXPONENT_BITS
from icosa.geometry.icosian.snap import Snap, SnappedMap, snap_map
from icosa.ir.encodings import cayley, kernel
from icosa.ir.encodings.encoding import Array, Encoding, Product


class Pair(Encoding):
    dtype = "icosian"
    bits = alphabet.BITS
    zero_block = alphabet.ZERO_BLOCK
    snapped_type = SnappedMap
    products: ClassVar[dict[str, Product]] = {"integer": kernel.PRODUCT, "icosian": cayley.PRODUCT}

    def snap(self, weights: Array, method: Snap) -> SnappedMap:
        return snap_map(weights, method)

    def calibrated_snap(self, weights: Array, hessian: Array, method: Snap, scales: int, passes: int) -> SnappedMap:
        return feedback.snap_with_feedback(weights, hessian, method, scales, passes)

    def pack(self, codes: Array) -> Array:
        """A 16-bit word of (g1, g2, m) for each block, followed by a bit plane for each bit of e."""
        flat = codes.ravel()
        planes = [np.packbits(((flat >> bit) & 1).astype(np.uint8)) for bit in range(EXPONENT_AT, self.bits)]
        return np.concatenate([flat.astype("<u2").view(np.uint8), *planes])

    def unpack(self, stored: Array, count: int) -> Array:
        words, planes = stored[: 2 * count], stored[2 * count :]
        codes = words.view("<u2").astype(np.uint32)
        for bit, plane in enumerate(planes.reshape(EXPONENT_BITS, -1), EXPONENT_AT):
            codes |= np.unpackbits(plane)[:count].astype(np.uint32) << bit
        return codes

    def is_valid(self, codes: Array) -> bool:
        blocks = alphabet.Blocks.of(codes)
        return bool(max(blocks.g1.max(), blocks.g2.max()) <= alphabet.ZERO)


PAIR = Pair()

"""How served weights and their products are defined, bit for bit.

The IR's types of weights, its served map ops, their checks and their form in an artifact all derive from `ENCODINGS`.
"""

from icosa.geometry.icosian.snap import SnappedMap, SnappedTriples
from icosa.ir.encodings import cayley, kernel
from icosa.ir.encodings.encoding import Encoding

__all__ = ["ENCODINGS", "PAIR", "TRIPLE", "encoding_of"]

PAIR = Encoding(
    "pair",
    "icosian",
    SnappedMap,
    {"integer": kernel.ICOSIAN_MAP, "rounded": kernel.PAIR_MAP, "icosian": cayley.PRODUCT},
)
TRIPLE = Encoding("triple", "triple", SnappedTriples, {"integer": kernel.TRIPLE_MAP, "rounded": kernel.TRIPLE_MAP})
ENCODINGS = {encoding.dtype: encoding for encoding in (PAIR, TRIPLE)}


def encoding_of(snapped: SnappedMap) -> Encoding:
    return next(encoding for encoding in ENCODINGS.values() if type(snapped) is encoding.snapped_type)

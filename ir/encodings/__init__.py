"""How served weights and their products are defined, bit for bit.

The IR's types of weights, its served map ops, their checks and their form in an artifact all derive from `ENCODINGS`.
"""

from icosa.geometry.icosian.snap import SnappedMap
from icosa.ir.encodings.encoding import Encoding
from icosa.ir.encodings.pair import PAIR

__all__ = ["DEFAULT", "ENCODINGS", "PAIR", "encoding_of"]

ENCODINGS: dict[str, Encoding] = {encoding.dtype: encoding for encoding in (PAIR,)}
DEFAULT: Encoding = PAIR  # what the compiler snaps to


def encoding_of(snapped: SnappedMap) -> Encoding:
    return next(encoding for encoding in ENCODINGS.values() if type(snapped) is encoding.snapped_type)

"""Every op, declared once: its operands, attributes, type, meaning and range.

Checking, printing, parsing, constant folding and the NumPy reference all derive from this table. A meaning takes
arrays with one extra leading axis, of independent samples, so attribute axes are shifted by one.
"""

from icosa.ir.ops import (  # noqa: F401 (they fill OPS)
    attention,
    contraction,
    elementwise,
    indexing,
    layout,
    looping,
    opaque,
    reductions,
)
from icosa.ir.ops.declaration import ELEMENTWISE, LAYOUT, OPS, align_rank, magnitude, require
from icosa.ir.ops.maps import MAPS

__all__ = ["ELEMENTWISE", "LAYOUT", "MAPS", "OPS", "align_rank", "magnitude", "require"]

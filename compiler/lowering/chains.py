"""What the lowering needs to know of a one-input chain."""

import numpy as np

from icosa.ir.chains import Chain
from icosa.ir.graph import Node
from icosa.lowering.functions import FUNCTIONS

_LINEAR_TOLERANCE = 2.0**-13
_LIMITS = range(-8, -24, -1)  # the powers of two below which a chain may be linear
_TINY = 2.0**-30


def is_function(node: Node) -> bool:
    """Whether an op takes more than sums and products."""
    return node.op in FUNCTIONS or node.op == "pow" or (node.op == "div" and node.inputs[1].data is None)


def cancels_near_zero(chain: Chain) -> tuple[float, tuple[float, float]] | None:
    """For a chain such as `exp(x) - 1`, which loses a small x: the size below which it is linear, and both slopes."""
    tiny = np.array([_TINY, -_TINY])
    with np.errstate(all="ignore"):
        slopes, single = chain(tiny) / tiny, chain(tiny.astype(np.float32)) / tiny
        if chain(np.zeros(1))[0] != 0 or not np.isfinite(slopes).all() or np.allclose(single, slopes, 1e-4, 0):
            return None
        for power in _LIMITS:
            x = np.ldexp(np.sign(tiny), np.arange(power, _LIMITS.stop - 1, -1)[:, None])
            if np.allclose(chain(x) / x, slopes, _LINEAR_TOLERANCE, 0):
                return 2.0**power, (float(slopes[0]), float(slopes[1]))
    return None

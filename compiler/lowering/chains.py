"""What the lowering needs to know of a one-input chain."""

from typing import NamedTuple

import numpy as np

from icosa.ir.chains import Chain
from icosa.ir.graph import Node, ancestors
from icosa.ir.types import F32
from icosa.lowering.functions import FUNCTIONS

_LINEAR_TOLERANCE = 2.0**-13
_LIMITS = range(-8, -24, -1)  # the powers of two below which a chain may be linear
_TINY = 2.0**-30
_NEAREST = 8  # nodes among which to look for the input of a cancellation


def is_function(node: Node) -> bool:
    """Whether an op takes more than sums and products."""
    return node.op in FUNCTIONS or node.op == "pow" or (node.op == "div" and node.inputs[1].data is None)


class Cancellation(NamedTuple):
    """A result is `source` times a slope, where `source` is below `limit` in size."""

    source: Node
    limit: float
    slope: float


def _linear_part(chain: Chain) -> Cancellation | None:
    tiny = np.array([_TINY, -_TINY])
    with np.errstate(all="ignore"):
        slopes, single = chain(tiny) / tiny, chain(tiny.astype(np.float32)) / tiny
        if chain(np.zeros(1))[0] != 0 or not np.isfinite(slopes).all() or np.allclose(single, slopes, 1e-4, 0):
            return None
        slope = float(slopes.mean())
        for power in _LIMITS:
            x = np.ldexp(np.sign(tiny), np.arange(power, _LIMITS.stop - 1, -1)[:, None])
            if np.allclose(chain(x) / x, slope, _LINEAR_TOLERANCE, 0):
                return Cancellation(chain.source, 2.0**power, slope)
    return None


def cancellation(node: Node) -> Cancellation | None:
    """Whether `node` ends a few ops that lose a small input, as `exp(x) - 1` and `log(x + 1)` do."""
    if node.dtype != F32 or node.op not in ("add", "sub", "log"):
        return None
    for source in reversed(ancestors([node], limit=_NEAREST)[:-1]):
        chain = Chain(source, node)
        if source.data is None and source.dtype == F32 and _is_closed(chain) and (found := _linear_part(chain)):
            return found
    return None


def _is_closed(chain: Chain) -> bool:
    """Whether it has a function, and reads nothing but its source and single constants."""
    closed = all(x.elementwise or (x.data is not None and x.size == 1) for x in chain.nodes)
    return closed and any(map(is_function, chain.nodes))

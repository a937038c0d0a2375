"""A block's two-bit mantissa m multiplies its term by `4 + m`, in shifts and adds.

The functions take NumPy arrays, values in emitted code and ONNX tensors alike.
"""

from collections.abc import Sequence
from typing import Any

LARGEST = 7  # the largest factor


def factor(m: Any) -> Any:
    return m + 4


def combined(every: Any, high: Any, low: Any) -> Any:
    """The sum of `(4 + m) * term`, from the sum of every term and the sums of those whose m has each bit set."""
    return (((every << 1) + high) << 1) + low


def bit_masks(m: Any) -> list[Any]:
    """All ones where the high bit of m is set, and the same for the low bit."""
    return [-(m >> 1), -(m & 1)]


def times(term: Any, masks: Sequence[Any]) -> Any:
    """`(4 + m) * term`, given the `bit_masks` of m."""
    high, low = masks
    return combined(term, term & high, term & low)

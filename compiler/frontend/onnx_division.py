"""Converters for quotients and remainders. Integers are divided bit by bit, as on paper."""

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError, converts
from icosa.ir import build
from icosa.ir.graph import Node, make
from icosa.ir.ops import magnitude
from icosa.ir.types import F32, LIMIT

_WIDEST = (1 << 31) - 1


def _may_be_negative(x: Node) -> bool:
    return x.proven is None or x.bounds[0] < 0


def _with_sign(size: Node, *factors: Node) -> Node:
    """`size`, negated once for each factor that is negative."""
    for x in filter(_may_be_negative, factors):
        size = build.select(x < 0, -size, size)
    return size


def _long_division(x: Node, divisor: Node) -> tuple[Node, Node]:
    """The quotient and remainder of integers, rounded towards zero. A divisor of zero is taken as 1."""
    if x.data is not None and divisor.data is not None:
        raise UnsupportedError("a division of constants")  # which is then folded exactly, at any width
    size, largest = build.maximum(abs(divisor), 1), magnitude(x.proven or (0, _WIDEST))
    rest = build.broadcast(abs(x), np.broadcast_shapes(x.shape, divisor.shape))
    quotient = rest & 0
    for bit in reversed(range((largest // (size.proven or (1,))[0]).bit_length())):
        below = (rest >> bit) < size
        quotient += build.select(below, 0, 1 << bit)
        part = build.minimum(size, largest >> bit)  # a larger one is not taken away, and would overflow
        halved = int(largest > LIMIT and bit > 0)  # no served constant may be wider than the limit
        step = part << (bit - halved)
        rest = build.select(below, rest, build.maximum(rest - step - step if halved else rest - step, 0))
    return _with_sign(quotient, x, divisor), _with_sign(build.minimum(rest, size - 1), x)


def _float_remainder(x: Node, divisor: Node) -> Node:
    """What is left after taking away a whole multiple of `divisor`, with the sign of `x`."""
    size, step = abs(x), abs(divisor)
    rest = size - make("floor", size / step) * step
    rest = build.select(rest < 0, rest + step, rest)  # the quotient was rounded up to a whole number
    return _with_sign(build.select(size < step, size, rest), x)


@converts("Div")
def _div(call: Call) -> Node:
    return call[0] / call[1] if call[0].dtype == F32 else _long_division(call[0], call[1])[0]


@converts("Mod")
def _mod(call: Call) -> Node:
    """With `fmod`, the result has the sign of the dividend, and otherwise that of the divisor."""
    x, divisor, truncates = call[0], call[1], call.get("fmod")
    size = divisor.proven[0] if divisor.data is not None and divisor.size == 1 and divisor.proven else 0
    if size > 0 and size.bit_count() == 1 and not truncates:
        return x & divisor - 1
    rest = _float_remainder(x, divisor) if x.dtype == F32 else _long_division(x, divisor)[1]
    if truncates or not (_may_be_negative(rest) or _may_be_negative(divisor)):
        return rest
    rest = build.select(build.select(divisor < 0, rest > 0, rest < 0), rest + divisor, rest)
    return rest if _may_be_negative(divisor) else build.clamp(rest, 0, build.maximum(divisor - 1, 0))

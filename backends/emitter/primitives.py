"""The elementwise primitives."""

from collections.abc import Callable

from icosa.backends.emitter.code import Value


def shift_and_add(a: Value, b: Value, bits: int, carry: int = 0) -> Value:
    """`(a * low bits of b + carry) >> bits`, exactly, in the width of `a`. Each step halves the sum so far."""
    total = a.code.constant(carry, a.bits)
    for bit in range(bits):
        if a.code.isa.is_ptx:  # the choice stays off the chain, and ptxas joins each shift to the next add
            total = (total + b.has_bit(bit).choose(a, 0)) >> 1
        else:
            total = b.has_bit(bit).choose(total + a, total) >> 1
    return total


def _product(a: Value, b: Value, shift: int, signed: bool) -> Value:
    if a.code.isa.multiplies:
        return (a.resized(64).hardware_product(b.resized(64)) + (1 << shift - 1)).logical_shift(shift).resized(32)
    b = b.spread(max(a.lanes, b.lanes))  # a scalar condition would become a branch, which cannot be predicted
    total = shift_and_add(a, b, shift, 1 << shift - 1)
    return (b < 0).choose(total - a, total) if signed else total


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "sub": Value.__sub__,
    "neg": Value.__neg__,
    "abs": Value.__abs__,
    "min": Value.minimum,
    "max": Value.maximum,
    "and": Value.__and__,
    "shl": Value.hidden_shift,
    "shr": Value.__rshift__,
    "less": lambda a, b: (a < b).resized(32),
    "equal": lambda a, b: a.equals(b).resized(32),
    "select": lambda condition, a, b: condition.nonzero().choose(a, b),
    "headroom": lambda x: x.leading_zeros() - 2,
    "product": _product,
    "copy": lambda x, **_: x,
}

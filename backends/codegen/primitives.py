"""The elementwise primitives."""

from collections.abc import Callable

from icosa.backends.codegen.code import Value, Variable
from icosa.ir.ops.elementwise import BY_OPERATORS

_UNROLLED_BITS, _BITS_A_TURN = 14, 5  # a product with a longer multiplier is a loop


def shift_and_add(a: Value, b: Value, bits: int, carry: int = 0) -> Value:
    """`(a * low bits of b + carry) >> bits`, exactly, in the width of `a`. Each step halves the sum so far."""
    return _add_and_halve(a.code.constant(carry, a.bits), a, b, bits)


def _add_and_halve(total: Value, a: Value, b: Value, bits: int) -> Value:
    for bit in range(bits):
        if a.code.isa.is_ptx:  # the choice stays off the chain, and ptxas joins each shift to the next add
            total = (total + b.has_bit(bit).choose(a, 0)) >> 1
        else:
            total = b.has_bit(bit).choose(total + a, total) >> 1
    return total


def _looped_shift_and_add(a: Value, b: Value, bits: int, carry: int) -> Value:
    """The same in a fraction of the code, which LLVM also builds much sooner."""
    turns, first = divmod(bits, _BITS_A_TURN)
    total, rest = Variable(shift_and_add(a, b, first, carry).spread(b.lanes)), Variable(b >> first)
    with a.code.loop(turns):
        total.value = _add_and_halve(total.value, a, rest.value, _BITS_A_TURN)
        rest.value >>= _BITS_A_TURN
    return total.value


def product(a: Value, b: Value, shift: int, signed: bool) -> Value:
    is_looped = shift > _UNROLLED_BITS and not b.is_constant and not a.code.isa.is_ptx
    if a.code.isa.multiplies:
        return (a.resized(64).hardware_product(b.resized(64)) + (1 << shift - 1)).logical_shift(shift).resized(32)
    b = b.spread(max(a.lanes, b.lanes))  # a scalar condition would become a branch, which cannot be predicted
    total = (_looped_shift_and_add if is_looped else shift_and_add)(a, b, shift, 1 << (shift - 1))
    return (b < 0).choose(total - a, total) if signed else total


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **BY_OPERATORS,
    "abs": Value.__abs__,
    "min": Value.minimum,
    "max": Value.maximum,
    "shl": Value.hidden_shift,
    "less": lambda a, b: (a < b).resized(32),
    "equal": lambda a, b: a.equals(b).resized(32),
    "select": lambda condition, a, b: condition.nonzero().choose(a, b),
    "headroom": lambda x: x.leading_zeros() - 2,
    "product": product,
    "copy": lambda x: x,
}

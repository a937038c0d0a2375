"""The caller's float32 values, converted in place by integer ops on their bits. `ir/ports.py` defines the results.

A tensor is `rows` rows of `size` elements, with an exponent for each row.
"""

import math

from icosa.backends.codegen.code import Memory, Value
from icosa.backends.codegen.machine import Machine
from icosa.ir import ports

_FRACTION, _BIAS = 23, 127
_MAGNITUDE, _INFINITY = (1 << 31) - 1, 255 << _FRACTION
_INFINITE_EXPONENT = math.frexp(ports.INFINITY)[1] - 30


def _fields(size: Value) -> tuple[Value, Value]:
    """A magnitude's significand and biased exponent. Subnormal numbers count as exponent 1."""
    exponent = (size >> _FRACTION).maximum(1)
    return size - ((exponent - 1) << _FRACTION), exponent


def _exponent(peak: Value) -> Value:
    """The exponent that brings the magnitude `peak` to 30 bits."""
    significand, biased = _fields(peak)
    return peak.nonzero().choose(biased - significand.leading_zeros() + (2 - _BIAS - _FRACTION), -30)


def _mantissa(word: Value, peak: Value) -> Value:
    """A float's integer at that exponent, rounded towards zero."""
    (significand, biased), (peak_significand, peak_biased) = _fields(word & _MAGNITUDE), _fields(peak)
    m = (significand << (peak_significand.leading_zeros() - 2)) >> (peak_biased - biased).minimum(31)
    return (word < 0).choose(-m, m)


def _float_bits(m: Value, exponent: Value) -> Value:
    """Rounds to the nearest float32, ties to even."""
    zeros = abs(m).leading_zeros()
    below = exponent + (_BIAS + 30) - zeros  # the biased exponent, less the 1 that the significand's leading bit adds
    size, drop = abs(m) << (zeros - 2), -(below.minimum(0) - (29 - _FRACTION)).maximum(-31)
    rounded = (size + ((size >> drop) & 1) + (m.code.constant(1) << (drop - 1)) - 1) >> drop
    bits = (below < 254).choose((below.maximum(0) << _FRACTION) + rounded, _INFINITY)
    return m.nonzero().choose(bits, 0) | (m & ~_MAGNITUDE)


def order_keys(values: Memory, exponents: Memory, position: Value, lanes: int) -> Value:
    """Integers in the order of the elements as float32, where each has its own exponent."""
    bits = _float_bits(values.load(position, lanes), exponents.load(position, lanes))
    return (bits < 0).choose(-(bits & _MAGNITUDE), bits)


def _note(machine: Machine, refused: Value, invalid: Memory) -> None:
    with machine.once(), machine.code.when(refused):
        machine.accumulate(invalid, machine.code.constant(1))


def _encode_each(machine: Machine, values: Memory, exponents: Memory, size: int, invalid: Memory) -> None:
    def convert(position: Value, lanes: int) -> Value:
        word = values.load(position, lanes)
        magnitude = word & _MAGNITUDE
        values.store(position, _mantissa(word, magnitude))
        exponents.store(position, (magnitude < _INFINITY).choose(_exponent(magnitude), _INFINITE_EXPONENT))
        return magnitude

    _note(machine, machine.fold(size, convert, Value.maximum, machine.code.constant(0)) > _INFINITY, invalid)


def encode(machine: Machine, values: Memory, exponents: Memory, rows: int, size: int, invalid: Memory) -> None:
    if size == 1:
        _encode_each(machine, values, exponents, rows, invalid)
        return
    with machine.rows(rows, size) as (crew, row, start):
        words = values + start
        peak = crew.fold(size, lambda *at: words.load(*at) & _MAGNITUDE, Value.maximum, machine.code.constant(0))
        crew.sweep(size, lambda position, lanes: words.store(position, _mantissa(words.load(position, lanes), peak)))
        with crew.once():
            exponents.store(row, _exponent(peak))
        _note(crew, peak > _INFINITY - 1, invalid)


def decode(machine: Machine, values: Memory, exponents: Memory, rows: int, size: int) -> None:
    if size == 1:
        machine.sweep(rows, lambda *at: values.store(at[0], _float_bits(values.load(*at), exponents.load(*at))))
        return
    with machine.rows(rows, size) as (crew, row, start):
        words, exponent = values + start, exponents.load(row)
        crew.sweep(size, lambda *at: words.store(at[0], _float_bits(words.load(*at), exponent)))

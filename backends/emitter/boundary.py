"""The caller's float32 values, converted in place by integer ops on their bits. `ir/ports.py` defines the results."""

from icosa.backends.emitter.code import Memory, Value
from icosa.backends.emitter.machine import Machine

_FRACTION, _BIAS = 23, 127
_MAGNITUDE, _INFINITY = (1 << 31) - 1, 255 << _FRACTION


def _fields(size: Value) -> tuple[Value, Value]:
    """A magnitude's significand and biased exponent. Subnormal numbers count as exponent 1."""
    exponent = (size >> _FRACTION).maximum(1)
    return size - (exponent - 1 << _FRACTION), exponent


def encode(machine: Machine, values: Memory, exponents: Memory, rows: int, size: int, invalid: Memory) -> None:
    code = machine.code
    with machine.rows(rows, size) as (crew, row, start):
        words = values + start
        peak = crew.fold(size, lambda *at: words.load(*at) & _MAGNITUDE, Value.maximum, code.constant(0))
        significand, top = _fields(peak)
        lead = significand.leading_zeros() - 2

        def convert(position: Value, lanes: int) -> None:
            word = words.load(position, lanes)
            m, exponent = _fields(word & _MAGNITUDE)
            m = m << lead >> (top - exponent).minimum(31)
            words.store(position, (word < 0).choose(-m, m))

        crew.sweep(size, convert)
        with crew.once():
            exponents.store(row, peak.nonzero().choose(top - lead - (_BIAS + _FRACTION), -30))
            with code.when(peak > _INFINITY - 1):
                machine.accumulate(invalid, code.constant(1))


def decode(machine: Machine, values: Memory, exponents: Memory, rows: int, size: int) -> None:
    """Rounds to the nearest float32, ties to even."""
    with machine.rows(rows, size) as (crew, row, start):
        words, top = values + start, exponents.load(row) + (_BIAS + 30)

        def convert(position: Value, lanes: int) -> None:
            word = words.load(position, lanes)
            zeros = abs(word).leading_zeros()
            below = top - zeros  # the biased exponent, less the 1 that the significand's leading bit adds
            m, drop = abs(word) << zeros - 2, -(below.minimum(0) - (29 - _FRACTION)).maximum(-31)
            rounded = m + (m >> drop & 1) + (word.code.constant(1) << drop - 1) - 1 >> drop
            bits = ((below.maximum(0).minimum(254) << _FRACTION) + rounded).minimum(_INFINITY)
            words.store(position, word.nonzero().choose(bits, 0) | word & ~_MAGNITUDE)

        crew.sweep(size, convert)

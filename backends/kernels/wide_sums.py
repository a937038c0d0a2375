"""32-bit sums in memory, for a vector of 16-bit lanes. They are widened with no shuffle.

Two 16-bit lanes, read as one of 32 bits, are `65536 odd + even`, since a bias keeps the even one unsigned. That and the
odd lane alone are summed modulo 2^32, and the even lane is recovered from the two at the end.
"""

from collections.abc import Sequence
from typing import NamedTuple

from icosa.backends.codegen.code import Memory, Value
from icosa.backends.kernels.maps import BIAS
from icosa.ir.encodings import mantissa


class WideSums(NamedTuple):
    words: Memory
    lanes: int

    def narrow_zero(self) -> Value:
        """What a run's 16-bit sums start from."""
        return self.words.code.constant(BIAS, 32, self.lanes // 2).viewed(16)

    def start(self, runs: Value) -> None:
        """Cancels the bias that each run will add."""
        half = self.lanes // 2
        self.words.store(0, (-runs.times(mantissa.LARGEST * BIAS)).resized(32).spread(half))
        self.words.store(half, self.words.code.constant(0, 32, half))

    def add(self, run: Sequence[Value]) -> None:
        """Adds a run, given as the three sums that `mantissa.combined` takes."""
        half, both = self.lanes // 2, [part.viewed(32) for part in run]
        for at, parts in ((0, both), (half, [part >> 16 for part in both])):
            self.words.store(at, self.words.load(at, half) + mantissa.combined(*parts))

    def even_and_odd(self) -> tuple[Value, Value]:
        half = self.lanes // 2
        odd = self.words.load(half, half)
        return self.words.load(0, half) - (odd << 16), odd

"""What the kernels of attention's two products share."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from icosa.backends.codegen.code import Memory, Value
from icosa.ir.ops.attention import HALF_BITS


@dataclass(frozen=True)
class Operands:
    left: Memory  # the query, or the weights
    cache: Memory
    result: Memory
    scratch: Memory
    count: Value  # of the places to read
    first_head: Value  # of those to compute
    stop_head: Value

    def heads(self) -> AbstractContextManager[Value]:
        return self.count.code.loop(self.stop_head, 1, self.first_head)


def halves(words: Value, drop: int = 0) -> tuple[Value, Value]:
    """The two elements in each word of a cache, without their low `drop` bits."""
    return (words << HALF_BITS) >> (HALF_BITS + drop), words >> (HALF_BITS + drop)

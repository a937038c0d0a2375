"""How a target spreads work: over nothing, over vector lanes, or (in nvptx.py) over the threads of a block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from icosa.backends.codegen.code import Code, Memory, Value, Variable, joined

type Body = Callable[[Value, int], None]  # given a position and how many lanes start there
type Term = Callable[[Value, int], Value]
type Combine = Callable[[Value, Value], Value]
type Size = int | Value
type Sizes = tuple[int, int]  # words of working memory, and of state
type Stream = tuple[Value, Memory, Memory]


class Machine:
    """One thread that handles `lanes` adjacent elements at a time. With one lane it is the portable path."""

    threads = 1

    def __init__(self, code: Code, lanes: int = 1) -> None:
        self.code, self.lanes = code, lanes

    @contextmanager
    def streams(self, count: Value, arena: Memory, states: Memory, sizes: Sizes) -> Iterator[Stream]:
        """For each stream that this worker serves: its number, its working memory and its state."""
        with self.code.loop(count) as stream:
            yield stream, arena, states + stream.times(sizes[1])

    @contextmanager
    def map_tiles(self, count: int) -> Iterator[Value]:
        """The number of each of a map's tiles of rows that this worker computes."""
        with self.code.loop(count) as tile:
            yield tile

    @contextmanager
    def passes(self, count: int) -> Iterator[tuple[Machine, Value]]:
        """Pieces of one row of a map, each with the machine that does it."""
        with self.code.loop(count) as number:
            yield self, number

    def accumulate(self, total: Memory, value: Value) -> None:
        """Adds to a word that other threads may add to."""
        total.store(0, total.load() + value)

    def compact(self, size: int, chosen: Callable[[Value], Value], target: Memory) -> None:
        """Lists the positions that are `chosen`. It may write one word beyond them."""
        count = Variable(self.code.index(0))
        with self.code.loop(size) as position:
            target.store(count.value, position.resized(32))
            count.advance(chosen(position))

    def barrier(self) -> None:
        """Orders the writes before it and the reads after it."""

    def pause(self) -> None:
        """Tells the processor that this thread is only waiting."""

    @contextmanager
    def once(self) -> Iterator[None]:
        """For a store that every thread would otherwise make."""
        yield

    @contextmanager
    def rows(self, count: int, size: int) -> Iterator[tuple[Machine, Value, Value]]:
        """For each of `count` rows: the machine that works on it, its number and its first position."""
        if count == 1:
            yield self, self.code.index(0), self.code.index(0)
            return
        start = Variable(self.code.index(0))
        with self.code.loop(count) as row:
            yield self, row, start.advance(size)

    def sweep(self, size: Size, body: Body, lanes: int | None = None) -> None:
        """Runs `body` over every position below `size`. A last, narrower call takes what fills no vector.

        A size that is known only at run time is rounded up to whole vectors.
        """
        lanes = lanes or self.lanes
        if isinstance(size, Value):
            with self.code.loop(size, lanes) as position:
                body(position, lanes)
            return
        whole = size - size % lanes
        if whole == lanes:
            body(self.code.index(0), lanes)
        elif whole:
            with self.code.loop(whole, lanes) as position:
                body(position, lanes)
        if size > whole:
            body(self.code.index(whole), size - whole)

    def fold(self, size: Size, term: Term, combine: Combine, neutral: Value) -> Value:
        """Combines the terms at the positions of a `sweep`. Every thread gets the result."""
        lanes = self.lanes if isinstance(size, Value) else min(self.lanes, 1 << (size - 1).bit_length())
        partial = Variable(neutral.spread(lanes))

        def body(position: Value, width: int) -> None:
            value = term(position, width)
            if width == 1 < lanes:
                value = joined([value] + [neutral] * (lanes - 1))
            elif width < lanes:
                value = value.shuffled([min(lane, width) for lane in range(lanes)], neutral.spread(width))
            partial.value = combine(partial.value, value)

        self.sweep(size, body, lanes)
        value = partial.value
        while value.lanes > 2:
            half = value.lanes // 2
            value = combine(value.shuffled(range(half)), value.shuffled(range(half, 2 * half)))
        return combine(value.lane(0), value.lane(1)) if value.lanes == 2 else value

    def gather(self, table: Memory, index: Value) -> Value:
        return joined([table.load(index.lane(lane)) for lane in range(index.lanes)])

"""Gives each buffer of a schedule its place in the working memory."""

from collections.abc import Container, Sequence

from icosa.backends.codegen.code import LINE_WORDS
from icosa.backends.schedule.steps import Task
from icosa.backends.schedule.vectors import Field, LoopEnd, Store, TopK, Turn, Vector


def words(vector: Vector) -> int:
    """The words that a vector's step may write. Listing a top-k's choices can write one beyond them."""
    return vector.size + isinstance(vector, TopK)


def _written(step: Task) -> list[Vector]:
    """The buffers in the arena that a step writes to."""
    homes = (vector.home for vector in (step.vector, *step.stored, step.scratch) if vector)
    return [home for home in homes if not home.in_register and not isinstance(home, Field)]


def _last_uses(steps: Sequence[Task]) -> dict[Vector, int]:
    """The number of the last step that needs each buffer. What a loop finds made, it needs until it ends."""
    last: dict[Vector, int] = {}
    made: set[Vector] = set()
    made_before_loop: set[Vector] = set()
    loop_start = 0
    for number, step in enumerate(steps):
        last.update((vector.home, number) for vector in step.reads)
        if isinstance(step.vector, Turn):
            made_before_loop, loop_start = set(made), number
        elif isinstance(step.vector, LoopEnd):
            used = (vector for vector in made_before_loop if last.get(vector, 0) > loop_start)
            last.update(dict.fromkeys([*used, *step.vector.carries], number))
        made.update(_written(step))
    return last


class Arena:
    """First fit. Buffers are freed only after vector steps, so reusing one seldom costs a GPU a barrier."""

    def __init__(self, steps: Sequence[Task], only: Container[Vector] | None = None) -> None:
        self.offsets: dict[Vector, int] = {}
        self.size = LINE_WORDS
        last_use = _last_uses(steps)
        live: dict[Vector, tuple[int, int]] = {}
        for number, step in enumerate(steps):
            for vector in (x for x in _written(step) if x not in self.offsets and (only is None or x in only)):
                size, offset = words(vector) + -words(vector) % LINE_WORDS, 0
                for low, high in sorted(live.values()):
                    if offset + size > low:
                        offset = high
                self.offsets[vector], live[vector] = offset, (offset, offset + size)
                self.size = max(self.size, offset + size)
            only_clears = isinstance(step.vector, Store) and not step.vector.operands
            if not step.is_scalar and not only_clears:
                live = {vector: span for vector, span in live.items() if last_use.get(vector, 0) > number}

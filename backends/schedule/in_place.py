"""Lets each update overwrite its table where nothing can tell, so that its cost is that of the rows that it writes."""

from collections import defaultdict
from collections.abc import Sequence

from icosa.backends.schedule.vectors import Carry, Constant, Field, LoopEnd, Turn, Updated, Vector


def _enclosing_loops(vectors: Sequence[Vector]) -> dict[Vector, Turn | None]:
    """A carry counts as inside its loop, since it is new on each turn."""
    loops: dict[Vector, Turn | None] = {}
    turn = None
    for vector in vectors:
        turn = vector if isinstance(vector, Turn) else turn
        loops[vector] = turn
        if isinstance(vector, LoopEnd):
            loops.update(dict.fromkeys(vector.carries, turn))
            turn = None
    return loops


def all_needs(roots: Sequence[Vector]) -> set[Vector]:
    """The roots, and all that must come before them."""
    found, pending = set(roots), list(roots)
    for vector in pending:
        pending += (new := set(vector.needs) - found)
        found |= new
    return found


def _can_be_overwritten(table: Vector) -> bool:
    is_given = isinstance(table, Constant) or (isinstance(table, Field) and table.record != "states")
    return table.size > 1 and not is_given


def write_in_place(vectors: Sequence[Vector], last: Sequence[Vector]) -> list[Vector]:
    """Marks those updates, and gives the vectors in an order in which each table's other readers come first.

    The vectors in `last` cannot be moved earlier.
    """
    updates = [vector for vector in vectors if isinstance(vector, Updated)]
    if not updates:
        return list(vectors)
    readers: dict[Vector, list[Vector]] = defaultdict(list)
    for vector in vectors:
        for operand in vector.operands:
            readers[operand.vector].append(vector)
    order, loops = list(vectors), _enclosing_loops(vectors)
    for update in updates:
        table, *written = update.operands
        others = [reader for reader in readers[table.vector] if reader is not update]
        # A carry's readers after its loop read what the last turn left, and not the old table.
        others = [x for x in others if loops[x] is loops[update] or not isinstance(table.vector, Carry)]
        position, first = order.index(update), all_needs(others)
        late = [vector for vector in order[position:] if vector in first]
        is_safe = (
            table.is_whole
            and _can_be_overwritten(table.vector)
            and all(view.vector is not table.vector for view in written)
            and all(loops[x] is loops[update] for x in (table.vector, *late))
            and not any(x is update or x in last or isinstance(x, LoopEnd) for x in late)
            and not any(isinstance(x, Updated) and x.in_place and x.operands[0].vector is table.vector for x in others)
        )
        if is_safe:
            update.in_place = table.vector.in_memory = True
            update.waits_for += others
            for reader in others:  # or it might be fused into a later loop
                reader.in_memory |= reader.size > 1
            order[position:] = [*late, *(vector for vector in order[position:] if vector not in first)]
    return order

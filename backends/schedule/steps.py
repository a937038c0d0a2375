"""Orders flat vectors into steps, and fuses elementwise chains. `arena.py` then gives each buffer its place."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from icosa.backends.codegen import attention
from icosa.backends.schedule.flat import Flattened
from icosa.backends.schedule.in_place import all_needs, write_in_place
from icosa.backends.schedule.vectors import (
    After,
    CacheProduct,
    Carry,
    Constant,
    Contraction,
    Field,
    Joined,
    LoopEnd,
    Map,
    Pointwise,
    Store,
    Stored,
    Updated,
    Vector,
)
from icosa.backends.schedule.views import View
from icosa.ir.graph import Node, Program


@dataclass(eq=False)
class Task:
    """One step of a schedule: it computes `vector`.

    A loop first computes the `fused` vectors, position by position, and writes the `stored`.
    """

    vector: Vector
    fused: list[Vector] = field(default_factory=list)
    stored: list[Vector] = field(default_factory=list)
    scratch: Vector | None = None

    @property
    def views(self) -> list[View]:
        return [operand for vector in (self.vector, *self.fused) for operand in vector.views]

    @property
    def reads(self) -> list[Vector]:
        return [view.vector for view in self.views]

    @property
    def work(self) -> int:
        """Blocks for a map, terms for a contraction, and otherwise the elements that it passes over."""
        match vector := self.vector:
            case Map():
                return vector.kernel.work
            case Contraction() | CacheProduct():
                return vector.size * vector.node.inputs[0].shape[2]
            case Updated():
                return vector.operands[1].size
        return max([vector.size, *(operand.size for operand in vector.operands)])

    @property
    def is_scalar(self) -> bool:
        """Whether it is one register operation, which every thread does for itself."""
        return self.vector.is_pointwise and self.vector.in_register


class Schedule:
    """The steps in `for_outputs` are those that the next state does not need, so a prompt skips them."""

    def __init__(self, program: Program, flat: Flattened) -> None:
        for name, node in program.results.items():
            flat.add(Store(node.size, [flat.views[node]], target=Field(node.size, record="outputs", name=name)))
        following = {flat.views[state].vector: _readable(flat, node) for state, node in program.states.items()}
        # The stores of state are made last of all, but until then they stand for its readers.
        stores = [flat.add(Store(view.size, [view], target=state)).vector for state, view in following.items()]
        vectors = [vector for vector in write_in_place(flat.vectors, last=stores) if vector not in stores]

        self._order = {vector: position for position, vector in enumerate(vectors)}
        self._users: dict[Vector, set[Vector]] = defaultdict(set)
        for vector in flat.vectors:
            for operand in vector.operands:
                self._users[operand.vector].add(vector)
        self._pending: set[Vector] = set()  # pointwise vectors that wait for a reader to be fused into
        self.steps: list[Task] = []

        for_state = all_needs(stores)
        self._place(vector for vector in vectors if vector in for_state)
        copies = self._copy_overwritten(following)
        start = len(self.steps)
        self._place(vector for vector in vectors if vector not in for_state)
        self.for_outputs = slice(start, len(self.steps))
        self._store(copies)

    def _place(self, vectors: Iterable[Vector]) -> None:
        for vector in vectors:
            match vector:
                case Constant() | Field() | After():
                    pass
                case Carry() if not vector.operands:  # a store of nothing, so that it has its place before its loop
                    self._emit(Store(0, target=vector))
                case Joined() | Carry():
                    start = 0
                    for part in vector.operands:
                        self._emit(Store(part.size, [part], target=vector, start=start))
                        start += part.size
                case LoopEnd():
                    self._store(self._copy_overwritten(dict(zip(vector.carries, vector.operands, strict=True))))
                    self.steps.append(Task(LoopEnd(1, turn=vector.turn, carries=vector.carries)))
                case _ if vector.is_pointwise and vector.size > 1 and not vector.in_memory:
                    self._pending.add(vector)
                case Map() if vector.kernel.accumulates:
                    self._emit(Store(vector.size, target=vector))
                    self._emit(vector)
                case Updated() if not vector.in_place:
                    self._emit(Store(vector.size, vector.operands[:1], target=vector))
                    vector.operands[0] = View.whole(vector)
                    self._emit(vector)
                case _:
                    self._emit(vector)

    def _copy_overwritten(self, following: dict[Vector, View]) -> dict[Vector, View]:
        """Makes every next value safe from the stores of the others. One that is already in its place is left out."""
        safe = {}
        for old, new in following.items():
            if new.is_whole and new.vector.home is old:
                continue
            if new.vector.home in following or new.vector in self._pending:
                self._emit(copy := Pointwise(new.size, [new], op="copy", in_memory=True))
                new = View.whole(copy)
            safe[old] = new
        return safe

    def _store(self, following: dict[Vector, View]) -> None:
        for old, new in following.items():
            self._emit(Store(new.size, [new], target=old))

    def _emit(self, vector: Vector) -> None:
        fused, reads = set(), list(vector.operands)
        for read in reads:
            if read.vector in self._pending:
                self._pending.remove(read.vector)
                fused.add(read.vector)
                reads.extend(read.vector.operands)
        inside = fused | {vector}
        step = Task(vector, sorted(fused, key=self._order.__getitem__))
        step.stored = [x for x in step.fused if not self._users[x] <= inside]
        if isinstance(vector, Map):
            step.scratch = Stored(vector.kernel.scratch_size)
        elif isinstance(vector, CacheProduct):
            step.scratch = Stored(attention.scratch_size(vector.node))
        for x in step.stored:
            x.in_memory = True
        self.steps.append(step)


def _readable(flat: Flattened, node: Node) -> View:
    """A next value that will be in a buffer or a register before any old one is overwritten."""
    view = flat.views[node]
    view.vector.in_memory |= view.vector.size > 1
    return view

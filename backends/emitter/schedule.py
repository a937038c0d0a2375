"""Orders flat vectors into steps, fusing elementwise chains, and gives each buffer its place in the arena."""

from collections import defaultdict
from dataclasses import dataclass, field

from icosa.backends.emitter.code import LINE_WORDS
from icosa.backends.emitter.flat import CONCAT, COPY, MAP, TOP_K, ZERO, Flattened, Vector, View
from icosa.ir.graph import CONST, INPUT, Program


@dataclass(eq=False)
class Step:
    """Computes `vector`. A loop first computes the `fused` vectors, position by position, and writes the `stored`."""

    vector: Vector
    fused: list[Vector] = field(default_factory=list)
    stored: list[Vector] = field(default_factory=list)
    scratch: Vector | None = None

    @property
    def views(self) -> list[View]:
        return [operand for vector in (self.vector, *self.fused) for operand in vector.operands]

    @property
    def reads(self) -> list[Vector]:
        return [view.vector for view in self.views]

    @property
    def work(self) -> int:
        """Blocks for a map, and otherwise the elements that it passes over."""
        if kernel := self.vector.details.get("kernel"):
            return int(kernel.work)
        return max([self.vector.size, *(operand.size for operand in self.vector.operands)])

    @property
    def is_scalar(self) -> bool:
        """Whether it is one register operation, which every thread does for itself."""
        return self.vector.elementwise and self.vector.in_register


class Schedule:
    """A `COPY` with a `target` writes into another buffer, or into a record: that is how results leave.

    The steps in `for_outputs` are those that the next state does not need, so a prompt skips them.
    """

    def __init__(self, program: Program, flat: Flattened) -> None:
        self._route_results(program, flat)
        self._order = {vector: position for position, vector in enumerate(flat.vectors)}
        self._users: dict[Vector, set[Vector]] = defaultdict(set)
        for vector in flat.vectors:
            for operand in vector.operands:
                self._users[operand.vector].add(vector)
        self._pending: set[Vector] = set()
        self.steps: list[Step] = []
        stores = flat.vectors[len(flat.vectors) - len(program.states) :]
        for_state = set(stores)
        for vector in reversed(flat.vectors):
            for_state.update(operand.vector for operand in vector.operands if vector in for_state)
        start = self._place([vector for vector in flat.vectors if vector in for_state and vector not in stores])
        self.for_outputs = slice(start, self._place([vector for vector in flat.vectors if vector not in for_state]))
        self._place(stores)
        self.offsets: dict[Vector, int] = {}
        self.arena_size = self._allocate()

    @staticmethod
    def _route_results(program: Program, flat: Flattened) -> None:
        for name, node in program.results.items():
            flat.add(COPY, node.size, flat.views[node], in_memory=True, target=("outputs", name))
        # All of the next state is in buffers or registers before any of the old is overwritten.
        following = {}
        for state, node in program.states.items():
            view = flat.views[node]
            ready = view.vector.op != INPUT and (view.vector.in_register or view.vector.op == CONST)
            view.vector.in_memory |= not ready
            following[state] = flat.add(COPY, node.size, view, in_memory=True) if view.vector.op == INPUT else view
        for state, view in following.items():
            flat.add(COPY, view.size, view, in_memory=True, target=("states", state.name))

    def _place(self, vectors: list[Vector]) -> int:
        """Gives the number of steps so far."""
        for vector in vectors:
            if vector.op == CONCAT:
                start = 0
                for part in vector.operands:
                    self._emit(Vector(COPY, part.size, [part], {"target": (vector, start)}, in_memory=True))
                    start += part.size
            elif vector.elementwise and vector.size > 1 and not vector.in_memory:
                self._pending.add(vector)
            elif vector.op not in (CONST, INPUT):
                if vector.op == MAP and vector.details["kernel"].accumulates:
                    self._emit(Vector(ZERO, vector.size, [], {"target": (vector, 0)}, in_memory=True))
                self._emit(vector)
        return len(self.steps)

    def _emit(self, vector: Vector) -> None:
        fused, reads = set(), list(vector.operands)
        for read in reads:
            if read.vector in self._pending:
                self._pending.remove(read.vector)
                fused.add(read.vector)
                reads.extend(read.vector.operands)
        inside = fused | {vector}
        step = Step(vector, sorted(fused, key=self._order.__getitem__))
        step.stored = [x for x in step.fused if not self._users[x] <= inside]
        if vector.op == MAP:
            step.scratch = Vector("scratch", vector.details["kernel"].scratch_size, in_memory=True)
        for x in step.stored:
            x.in_memory = True
        self.steps.append(step)

    def _allocate(self) -> int:
        """First fit. Buffers are freed only after vector steps, so reusing one seldom costs a GPU a barrier."""
        last_use: dict[Vector, int] = {}
        for number, step in enumerate(self.steps):
            last_use.update(dict.fromkeys(step.reads, number))
        live: dict[Vector, tuple[int, int]] = {}
        end = LINE_WORDS
        for number, step in enumerate(self.steps):
            written = step.vector.details.get("target", (step.vector,))[0]
            for vector in (x for x in (written, *step.stored, step.scratch) if isinstance(x, Vector)):
                if not vector.in_register and vector not in self.offsets:
                    size, offset = -(-(vector.size + (vector.op == TOP_K)) // LINE_WORDS) * LINE_WORDS, 0
                    for low, high in sorted(live.values()):
                        if offset + size > low:
                            offset = high
                    self.offsets[vector], live[vector] = offset, (offset, offset + size)
                    end = max(end, offset + size)
            if not step.is_scalar and step.vector.op != ZERO:
                live = {vector: span for vector, span in live.items() if last_use.get(vector, 0) > number}
        return end

"""Regroups a schedule so that a CPU can take a tile of tokens through each map together.

The tokens are a decoder's steps, or the turns of an encoder's loop. Their steps are cut into stages at each map, and a
stage is done for every token of the tile before the next begins. That changes no result, as long as all the steps that
touch one state or carry stay in one stage.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from icosa.backends.codegen.code import LINE_WORDS
from icosa.backends.schedule.arena import Arena
from icosa.backends.schedule.steps import Schedule, Task
from icosa.backends.schedule.vectors import (
    CacheProduct,
    Carry,
    Constant,
    Field,
    LoopEnd,
    Map,
    Store,
    Turn,
    Updated,
    Vector,
)

TILE = 32  # tokens
# The memories: one for all, a frame for each token of a tile, and each thread's own for what stays within a stage.
ARENA, FRAME, SCRATCH = "arena", "frame", "scratch"
type Unit = list[Task]  # scalar steps, and then at most one other


@dataclass(eq=False)
class Stage:
    units: list[Unit]
    is_map: bool = False  # if so, it is that one step
    is_parallel: bool = False  # whether its tokens may be done in any order

    @property
    def steps(self) -> list[Task]:
        return [step for unit in self.units for step in unit]


@dataclass(eq=False)
class Region:
    """A loop's body, or the steps between loops."""

    stages: list[Stage]
    is_tiled: bool
    bounds: tuple[Task, ...] = ()  # the steps that begin and end its loop

    @property
    def turn(self) -> Vector | None:
        return self.bounds[0].vector if self.bounds else None


def _written(step: Task) -> set[Vector]:
    return {vector.home for vector in (step.vector, *step.stored, step.scratch) if vector}


def _read(step: Task) -> set[Vector]:
    return {x.home for x in step.reads if x not in step.fused and not isinstance(x, Constant)}


def _touched(step: Task) -> set[Vector]:
    return _written(step) | _read(step)


def _is_state(home: Vector) -> bool:
    return isinstance(home, Carry) or (isinstance(home, Field) and home.record == "states")


def _with_early_stores(steps: Sequence[Task]) -> list[Task]:
    """Moves each store of a state, and the scalar steps that lead to it, as early as they can go."""
    order = list(steps)
    scalars = {step.vector: step for step in steps if step.is_scalar}
    for store in (x for x in steps if isinstance(x.vector, Store) and _is_state(x.vector.home) and not x.fused):
        cone = [store]
        for step in cone:
            cone += [scalars[x] for x in set(step.reads) if x in scalars and scalars[x] not in cone]
        needed, end = set().union(*map(_read, cone)) - scalars.keys(), order.index(store) + 1
        waits = (
            number + 1
            for number, step in enumerate(order[: end - 1])
            if step not in cone and (needed & _written(step) or store.vector.home in _touched(step))
        )
        start = max(waits, default=0)
        order[start:end] = sorted(order[start:end], key=lambda step: step not in cone)
    return order


def _held_together(steps: Sequence[Task]) -> set[Task]:
    """The steps from the first that touches a state that changes here to the last."""
    changed = {home for step in steps for home in _written(step) if _is_state(home)}
    uses = defaultdict(list)
    for number, step in enumerate(steps):
        for home in changed & _touched(step):
            uses[home].append(number)
    return {step for numbers in uses.values() for step in steps[numbers[0] : numbers[-1] + 1]}


def _is_parallel(steps: Sequence[Task], turn: Vector | None) -> bool:
    """Whether they touch none of the caller's records, and each carry that they change only at the turn's own row."""
    changed = {home for step in steps for home in _written(step) if _is_state(home)}
    for step in steps:
        homes = _touched(step)
        if isinstance(vector := step.vector, Updated) and vector.in_place:
            table, rows, start = vector.operands
            if start.vector is turn and rows.size == vector.blocks * vector.stride:
                homes = {x.vector.home for x in step.views if x is not table}
        if changed & homes or any(isinstance(home, Field) for home in homes):
            return False
    return True


class Stages:
    """`places` gives the memory and the first word of each buffer, and of each scalar that leaves its unit."""

    def __init__(self, schedule: Schedule) -> None:
        self.for_outputs = set(schedule.steps[schedule.for_outputs])
        self.regions = list(self._regions(schedule.steps))
        self.places: dict[Vector, tuple[str, int]] = {}
        self.sizes: dict[str, int] = {}
        self._lay_out()

    def _units(self, steps: Sequence[Task]) -> Iterator[Unit]:
        for _, alike in groupby(steps, self.for_outputs.__contains__):
            unit: Unit = []
            for step in alike:
                if unit and isinstance(step.vector, CacheProduct):  # threads may share it
                    yield unit
                    unit = []
                unit.append(step)
                if not step.is_scalar:
                    yield unit
                    unit = []
            if unit:
                yield unit

    def _region(self, steps: Sequence[Task], is_tiled: bool, *bounds: Task) -> Region:
        region = Region([], is_tiled, bounds)
        steps = _with_early_stores(steps) if is_tiled else steps
        held = _held_together(steps) if is_tiled else set()
        for is_map, run in groupby(steps, lambda step: isinstance(step.vector, Map) and step not in held):
            own = list(run)
            if is_map:
                region.stages += [Stage([[step]], is_map=True) for step in own]
            else:
                is_parallel = is_tiled and _is_parallel(own, region.turn)
                region.stages.append(Stage(list(self._units(own)), is_parallel=is_parallel))
        return region

    def _regions(self, steps: Sequence[Task]) -> Iterator[Region]:
        """A program with loops takes its own steps one at a time."""
        start = 0
        for number, step in enumerate(steps):
            if isinstance(step.vector, Turn | LoopEnd):
                bounds = (steps[start - 1], step) if isinstance(step.vector, LoopEnd) else ()
                yield self._region(steps[start:number], bool(bounds), *bounds)
                start = number + 1
        yield self._region(steps[start:], start == 0)

    def _in_order(self) -> Iterator[tuple[Region, Stage | None, Unit]]:
        """Every unit. A loop's turn is a unit of its own, outside its stages, and so is its end."""
        for region in self.regions:
            yield from ((region, None, [step]) for step in region.bounds[:1])
            yield from ((region, stage, unit) for stage in region.stages for unit in stage.units)
            yield from ((region, None, [step]) for step in region.bounds[1:])

    def _lay_out(self) -> None:
        users: dict[Vector, list[tuple[Region, Stage | None, int]]] = defaultdict(list)
        for number, (region, stage, unit) in enumerate(self._in_order()):
            for home in set().union(*map(_touched, unit)):
                users[home].append((region, stage, number))
        homes: dict[str, list[Vector]] = {ARENA: [], FRAME: [], SCRATCH: []}
        for home, uses in users.items():
            regions, stages, units = map(set, zip(*uses, strict=True))
            if isinstance(home, Field) or (home.in_register and len(units) == 1 and not isinstance(home, Turn)):
                continue
            is_framed = len(regions) == 1 and uses[0][0].is_tiled
            homes[SCRATCH if len(stages) == 1 and None not in stages else FRAME if is_framed else ARENA].append(home)

        steps = [step for _, _, unit in self._in_order() for step in unit]
        for memory, own in homes.items():
            arena, scalars = Arena(steps, set(own)), [home for home in own if home.in_register]
            offsets = arena.offsets | {home: arena.size + slot for slot, home in enumerate(scalars)}
            self.places |= {home: (memory, offset) for home, offset in offsets.items()}
            lines = -(-(arena.size + len(scalars)) // LINE_WORDS)
            self.sizes[memory] = (lines | 1) * LINE_WORDS  # odd, so that frames use different cache sets

"""The entry point of a staged schedule (schedule/stages.py), which takes a tile of tokens through each stage in turn.

Its arguments and results are those of `entry.py`. After the arena come the tile's bounds, for the threads that help,
then each token's addresses, then a frame for each token, and then the team's slots.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from icosa.backends.codegen import entry
from icosa.backends.codegen.code import LINE_WORDS, Code, Memory, Value, Variable
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.places import CONSTANTS, Plan
from icosa.backends.codegen.step import StepEmitter
from icosa.backends.codegen.team import Team
from icosa.backends.codegen.units import Units
from icosa.backends.kernels.maps import divided_up
from icosa.backends.runtime.engine import Mode
from icosa.backends.schedule.stages import ARENA, FRAME, SCRATCH, TILE, Region, Stage, Unit
from icosa.backends.schedule.steps import Task
from icosa.backends.schedule.vectors import CacheProduct, Map

_SHARED_ELEMENTS = 1 << 10  # a stage that passes over fewer for each token is not worth handing over
_POSTED = FRAME, SCRATCH, "states", "inputs", "outputs"  # addresses that follow the bounds, for a shared product
_LISTED = FRAME, "states", "inputs", "outputs"  # each token's, worked out once for all the stages
_STAGES_TOGETHER = 16  # in one function. LLVM's time and memory grow faster than a function's length
type Records = Callable[[Value], Mapping[str, Memory]]  # the caller's, for a token of the tile


class _Tile(NamedTuple):
    size: Value  # in tokens
    first_output: Value  # the outputs of earlier tokens are not wanted


class _Tiles:
    def __init__(self, plan: Plan, make_machine: Callable[[Code], Machine], threads: int) -> None:
        assert plan.stages
        self.plan, self.stages, self.make_machine = plan, plan.stages, make_machine
        self.units, self.frame_size = Units(plan, make_machine), plan.stages.sizes[FRAME]
        self._names = (f"icosa_stages_{number}" for number in itertools.count())
        self.bounds_at = plan.stages.sizes[ARENA]
        self.addresses_at = self.bounds_at + LINE_WORDS
        self.frames_at = self.addresses_at + 2 * len(_LISTED) * TILE
        self.team = Team(threads, self.frames_at + TILE * self.frame_size, plan.stages.sizes[SCRATCH])
        stages = ((region, stage) for region in plan.stages.regions for stage in region.stages)
        shared = [(region, stage) for region, stage in stages if self._parts(stage) > 1]
        self.jobs: dict[Stage | Task, int] = {stage: number for number, (_, stage) in enumerate(shared)}
        self.team.jobs += [partial(self._do_part, *pair) for pair in shared]
        in_order = (stage for region in plan.stages.regions for stage in region.stages if stage not in self.jobs)
        products = (unit for stage in in_order for unit in stage.units if isinstance(unit[0].vector, CacheProduct))
        for unit in products if threads > 1 else ():
            self.jobs[unit[0]] = len(self.team.jobs)
            self.team.jobs.append(partial(self._do_heads, unit))

    def _parts(self, stage: Stage) -> int:
        """Threads split each row of a map, and the tokens of any other stage."""
        if stage.is_map and isinstance(vector := stage.steps[0].vector, Map):
            return vector.kernel.parts
        is_long = sum(step.work for step in stage.steps) >= _SHARED_ELEMENTS
        return self.team.threads if stage.is_parallel and is_long else 1

    def _frame(self, arena: Memory, token: Value) -> Memory:
        return arena + self.frames_at + token.times(self.frame_size)

    def _addresses(self, arena: Memory, token: Value) -> Memory:
        return (arena + self.addresses_at).of(64) + token.times(len(_LISTED))

    def _memories(self, data: Memory, arena: Memory, token: Value, part: Value) -> dict[str, Memory]:
        addresses = self._addresses(arena, token)
        listed = {name: Memory.at(addresses.load(number)) for number, name in enumerate(_LISTED)}
        return {CONSTANTS: data, ARENA: arena, SCRATCH: self.team.scratch(arena, part), **listed}

    def _posted_tile(self, arena: Memory) -> _Tile:
        return _Tile(*(arena.code.index(arena.load(self.bounds_at + word)) for word in range(2)))

    def _first_token(self, region: Region, stage: Stage, tile: _Tile) -> Value:
        is_for_outputs = not region.turn and self.stages.for_outputs.issuperset(stage.steps)
        return tile.first_output if is_for_outputs else tile.size.code.index(0)

    def _do(self, region: Region, stage: Stage, tile: _Tile, memories: Records, part: Value, parts: int) -> None:
        """One of that many parts of a stage. `memories` gives all those of a token."""
        code, first = part.code, self._first_token(region, stage, tile)
        if stage.is_map:
            with code.when(first < tile.size):
                frame_size = self.frame_size * region.is_tiled
                self.units.call_map(stage.steps, memories(first), frame_size, tile.size - first, part)
            return
        with code.loop(tile.size, parts, first + part) as token:
            own = memories(token)
            for unit in stage.units:
                if region.turn or unit[0] not in self.stages.for_outputs or first is tile.first_output:
                    self._do_unit(unit, own)
                else:
                    with code.when(token > tile.first_output - 1):
                        self._do_unit(unit, own)

    def _posted_memories(self, arena: Memory) -> Memory:
        return (arena + self.bounds_at + 2).of(64)

    def _do_unit(self, unit: Unit, memories: Mapping[str, Memory]) -> None:
        """Threads share the heads of a product, unless they are already sharing the tokens."""
        if unit[0] not in self.jobs:
            self.units.call_steps(unit, memories)
            return
        arena = memories[ARENA]
        for number, name in enumerate(_POSTED):
            self._posted_memories(arena).store(number, memories[name].address())
        self.team.share(memories[CONSTANTS], arena, self.jobs[unit[0]], self.team.threads)

    def _do_heads(self, unit: Unit, data: Memory, arena: Memory, part: Value) -> None:
        posted, vector = self._posted_memories(arena), unit[0].vector
        assert isinstance(vector, CacheProduct)
        memories = {name: Memory.at(posted.load(number)) for number, name in enumerate(_POSTED)}
        share = divided_up(vector.heads, self.team.threads)
        heads = part.times(share), part.times(share) + share
        self.units.call_heads(unit, memories | {CONSTANTS: data, ARENA: arena}, part.times(self.team.stride), *heads)

    def _do_part(self, region: Region, stage: Stage, data: Memory, arena: Memory, part: Value) -> None:
        memories = partial(self._memories, data, arena, part=part)
        self._do(region, stage, self._posted_tile(arena), memories, part, self._parts(stage))

    def _do_stages(self, region: Region, stages: Sequence[Stage], data: Memory, arena: Memory) -> None:
        tile, zero = self._posted_tile(arena), data.code.index(0)
        for stage in stages:
            if stage not in self.jobs:
                self._do(region, stage, tile, partial(self._memories, data, arena, part=zero), zero, 1)
                continue
            tokens, parts = tile.size - self._first_token(region, stage, tile), self._parts(stage)
            self.team.share(data, arena, self.jobs[stage], parts if stage.is_map else tokens.minimum(parts))

    def _run(self, region: Region, tile: _Tile, records: Records) -> None:
        code = tile.size.code
        data, arena = code.pointers[:2]
        for word, value in enumerate(tile):
            arena.store(self.bounds_at + word, value.resized(32))
        with code.loop(tile.size) as token:
            own, addresses = {FRAME: self._frame(arena, token), **records(token)}, self._addresses(arena, token)
            for number, name in enumerate(_LISTED):
                addresses.store(number, own[name].address())
        for stages in itertools.batched(region.stages, _STAGES_TOGETHER):  # noqa: B911 (`strict` is new in 3.13)
            code.outlined(next(self._names), partial(self._do_stages, region, stages), data, arena)

    def _run_loop(self, region: Region, records: Mapping[str, Memory]) -> None:
        code, turn = records["states"].code, region.turn
        assert turn
        data, arena, zero = *code.pointers[:2], code.index(0)

        def emitter(token: Value) -> StepEmitter:
            own = {ARENA: arena, FRAME: self._frame(arena, token), SCRATCH: self.team.scratch(arena, zero)}
            memories = {CONSTANTS: data, **own, **records}
            return StepEmitter(self.make_machine(code), self.plan, memories)

        count = code.index(emitter(zero).scalar(turn.operands[0]))
        with code.loop(count, TILE) as first:
            tile = _Tile((count - first).minimum(TILE), zero)
            with code.loop(tile.size) as token:
                emitter(token).store_scalar(turn, (first + token).resized(32))
            self._run(region, tile, lambda _: records)

    def _next_tile(self, steps: Value, emitter: Callable[[Value], StepEmitter]) -> _Tile:
        """With sampling, a tile ends where the next token is still to be chosen."""
        code, (_, mode, _, output_stride) = steps.code, steps.code.integers
        most, count = steps.minimum(TILE if self.stages.regions[0].is_tiled else 1), Variable(code.index(0))
        is_sampling, is_given = (mode & Mode.SAMPLING).nonzero(), Variable(code.constant(0, 1))
        with code.repeat() as again:
            count.advance(1)
            following = emitter(count.value)
            is_given.value = entry.next_is_given(following, mode, following.memories["inputs"])
            again.value = (is_given.value | is_sampling.equals(0)) & (count.value < most)
        is_overwritten = is_sampling.choose(is_given.value, count.value < steps)
        keeps_all = is_sampling.equals(0) & output_stride.nonzero()
        return _Tile(count.value, keeps_all.choose(code.index(0), count.value - is_overwritten.equals(0)))

    @contextmanager
    def _tiles(self, machine: Machine) -> Iterator[tuple[_Tile, Callable[[Value], StepEmitter]]]:
        """For each tile of each stream's steps: its bounds, and an emitter on the records of any of its steps."""
        code, sizes = machine.code, self.plan.records
        data, arena, states, inputs, outputs, lengths = code.pointers
        streams, _, input_stride, output_stride = code.integers
        with machine.streams(streams, arena, states, (0, sizes.states.size)) as (stream, _, state):
            input_at, output_at = (Variable(stream.times(record.size)) for record in (sizes.inputs, sizes.outputs))

            def emitter(token: Value) -> StepEmitter:
                records = {
                    "inputs": inputs + input_at.value + _strides(token, input_stride),
                    "outputs": outputs + output_at.value + _strides(token, output_stride),
                }
                return StepEmitter(machine, self.plan, {CONSTANTS: data, "states": state, **records})

            left = Variable(code.index(lengths.load(stream)))
            with code.when(left.value > 0), code.repeat() as again:
                tile = self._next_tile(left.value, emitter)
                yield tile, emitter
                input_at.advance(_strides(tile.size, input_stride))
                output_at.advance(_strides(tile.size, output_stride))
                left.advance(-tile.size)
                again.value = left.value > 0

    def emit(self, code: Code) -> None:
        _, mode, input_stride, _ = code.integers
        with self._tiles(self.make_machine(code)) as (tile, emitter):
            with code.loop(tile.size) as token:
                entry.take_floats(emitter(token), mode)
            for region in self.stages.regions:
                if region.turn:
                    self._run_loop(region, emitter(code.index(0)).memories)
                else:
                    self._run(region, tile, lambda token: emitter(token).memories)
            with code.loop(tile.size, 1, tile.first_output) as token:
                step = emitter(token)
                entry.sample(step, mode, step.memories["inputs"] + input_stride)
                entry.give_floats(step, mode)
        code.finish()


def _strides(count: Value, stride: Value) -> Value:
    """`count * stride`, for a count of at most a tile."""
    terms = [count.has_bit(bit).choose(stride << bit, 0).hidden() for bit in range(TILE.bit_length())]
    return sum(terms[1:], terms[0])


def emit_tiled_entry(code: Code, plan: Plan, make_machine: Callable[[Code], Machine], threads: int) -> Team:
    """Fills the function that `entry_code` began."""
    tiles = _Tiles(plan, make_machine, threads)
    tiles.emit(code)
    return tiles.team

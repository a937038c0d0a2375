"""Emits one step of a scheduled program."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from icosa.backends.codegen import addresses, attention, primitives, selection
from icosa.backends.codegen.addresses import Addresses
from icosa.backends.codegen.cache_operands import Operands
from icosa.backends.codegen.code import Memory, Value, joined
from icosa.backends.codegen.contraction import contract
from icosa.backends.codegen.machine import Machine, Size
from icosa.backends.codegen.places import CONSTANTS, Place, Plan
from icosa.backends.kernels.maps import Row, Tile
from icosa.backends.schedule.steps import Task
from icosa.backends.schedule.vectors import (
    CacheProduct,
    Constant,
    Contraction,
    LoopEnd,
    Map,
    Pointwise,
    Reduction,
    Store,
    TableRead,
    TopK,
    Turn,
    Updated,
    Vector,
)
from icosa.backends.schedule.views import View
from icosa.ir.strided import Strided
from icosa.ir.types import Array

type Values = Mapping[Vector, Value]  # of the vectors that have been computed at one position of a loop


class StepEmitter:
    """`memories` holds the addresses of the constants, the arena, and the records of states, inputs and outputs."""

    def __init__(self, machine: Machine, plan: Plan, memories: Mapping[str, Memory]) -> None:
        self.machine, self.code, self.plan, self.memories = machine, machine.code, plan, memories
        self.schedule, self.records = plan.schedule, plan.records
        self.registers: dict[Vector, Value] = {}
        self.row_size = 0  # of the loop being emitted: every vector starts a whole number of vectors into a row
        self._open_loop = ExitStack()

    def emit(self, steps: Iterable[Task]) -> None:
        """Code that is not a step needs a `barrier` before it touches what these did."""
        for step in steps:
            self._step(step)

    def barrier(self) -> None:
        self.machine.barrier()

    def _step(self, step: Task) -> None:
        self.row_size = 1
        match vector := step.vector:
            case _ if step.is_scalar:
                self.registers[vector] = self._compute(vector, self.code.index(0), 1, {})
            case Store(size=0):
                pass
            case Reduction():
                self._reduce(step, vector)
            case TopK():
                self._top_k(vector)
            case Map():
                self.map(step, vector)
            case Contraction():
                operands = [self._memory(operand.vector) for operand in vector.operands]
                contract(self.machine, vector.node, operands, self._memory(vector))
            case CacheProduct():
                assert step.scratch
                heads = self.code.index(0), self.code.index(vector.heads)
                self.cache_product(vector, self._memory(step.scratch), *heads)
            case Updated():
                self._update(step, vector)
            case Turn():
                count = self.scalar(vector.operands[0])
                self.barrier()
                self.registers[vector] = self._open_loop.enter_context(self.code.loop(count)).resized(32)
            case LoopEnd():
                self.barrier()
                self._open_loop.close()
            case _:
                self._loop(step)

    def _address[T](self, find: Callable[[Plan, T], Place], part: T) -> Memory:
        place = find(self.plan, part)
        if place.memory == CONSTANTS:
            start = self.memories[CONSTANTS].of(8) + place.start * place.bits // 8
            return replace(start, bits=place.bits, read_only=True)
        return self.memories[place.memory] + place.start

    def _constant(self, array: Array) -> Memory:
        return self._address(Plan.constant, array)

    def _memory(self, vector: Vector) -> Memory:
        return self._address(Plan.place, vector)

    def _narrow_memory(self, vector: Vector) -> Memory:
        return self._address(Plan.narrow_place, vector)

    def field(self, record: str, name: str) -> Memory:
        return self.memories[record] + int(getattr(self.records, record).fields[name].start)

    def _addresses(self, position: Value, lanes: int) -> Addresses:
        return Addresses(self._constant, position, lanes, self.row_size)

    def _read(self, view: View, position: Value, lanes: int, values: Values) -> Value:
        """A scalar may stand for all of the lanes."""
        vector = view.vector
        if known := values.get(vector) or self.registers.get(vector):
            return known
        if isinstance(vector, Constant):
            low, high = vector.node.bounds
            if low == high:
                return self.code.constant(low)
            if not view.is_whole and view.size <= 4 * vector.size:
                return self._address(Plan.expanded_place, view).load(position, lanes).resized(32)
        return self._addresses(position, lanes).load(self._narrow_memory(vector), view)

    def scalar(self, view: View) -> Value:
        return self._read(view, self.code.index(0), 1, {})

    def store_scalar(self, vector: Vector, value: Value) -> None:
        self._memory(vector).store(0, value)

    def _compute(self, vector: Vector, position: Value, lanes: int, values: Values) -> Value:
        if isinstance(vector, TableRead):
            return self._table_read(vector, position, lanes, values)
        operands = [self._read(operand, position, lanes, values) for operand in vector.operands]
        if isinstance(vector, Pointwise):
            return primitives.ELEMENTWISE[vector.op](*operands, **vector.attributes)
        return operands[0] if operands else self.code.constant(0)

    def _table_read(self, vector: TableRead, position: Value, lanes: int, values: Values) -> Value:
        (table, chosen), here = vector.operands, self._addresses(position, lanes)
        if chosen.vector.size == 1:
            index = self._read(chosen, position, 1, values).times(vector.stride)
            return here.load(self._narrow_memory(table.vector) + index, table)
        if (run := chosen.run_length(0, table.run_length(1, here.alignment))) > 1:  # one index, many elements
            indices, memory = self._narrow_memory(chosen.vector), self._narrow_memory(table.vector)
            pairs = zip(here.starts(chosen, run), here.starts(table, run), strict=True)
            starts = (indices.load(place).resized(32).times(vector.stride) + offset for place, offset in pairs)
            return joined([memory.load(start, run) for start in starts]).resized(32)
        index = self._read(chosen, position, lanes, values).times(vector.stride)
        if table.only_place != 0:
            index += here.places(table)
        memory = self._memory(table.vector) if lanes > 1 else self._narrow_memory(table.vector)
        return self.machine.gather(memory, index).resized(32)

    def _write(self, vector: Vector, position: Value, value: Value, lanes: int) -> None:
        self._memory(vector).store(position, value.spread(lanes))

    def _fuse(self, step: Task, position: Value, lanes: int) -> dict[Vector, Value]:
        values: dict[Vector, Value] = {}
        for vector in step.fused:
            values[vector] = self._compute(vector, position, lanes, values)
        for vector in step.stored:
            self._write(vector, position, values[vector], lanes)
        return values

    def _loop_row(self, step: Task) -> int:
        """The length of the rows in which to run a loop. Long views with odd rows are fast only row by row."""
        if step.vector.live:
            return step.vector.live.row_size
        size, lanes = step.vector.size, self.machine.lanes
        long_views = (x.places for x in step.views if x.size > addresses.LONG_CHUNK * addresses.SHORT_TABLE)
        row = math.gcd(size, *(places.shape[-1] for places in long_views if isinstance(places, Strided)))
        return row if row % lanes and row > 2 * lanes else size

    def _needed(self, vector: Vector, row_size: int) -> Size:
        """How much of each row to compute."""
        return self.scalar(vector.live.count) if vector.live else row_size

    def _loop(self, step: Task) -> None:
        self.row_size = self._loop_row(step)
        with self.machine.rows(step.vector.size // self.row_size, self.row_size) as (machine, _, start):

            def body(offset: Value, lanes: int) -> None:
                position = offset if self.row_size == step.vector.size else start + offset
                value = self._compute(step.vector, position, lanes, self._fuse(step, position, lanes))
                self._write(step.vector, position, value, lanes)

            machine.sweep(self._needed(step.vector, self.row_size), body)

    def cache_product(self, vector: CacheProduct, scratch: Memory, first_head: Value, stop_head: Value) -> None:
        left, cache = (self._memory(view.vector) for view in vector.operands)
        count = self.code.index(self._needed(vector, vector.places))
        operands = Operands(left, cache, self._memory(vector), scratch, count, first_head, stop_head)
        attention.emit_product(self.machine, vector.node, operands)

    def _update(self, step: Task, vector: Updated) -> None:
        _, rows, first = vector.operands
        target = self._memory(vector) + self.scalar(first).times(vector.stride)
        self.row_size = rows.size // vector.blocks
        with self.machine.rows(vector.blocks, self.row_size) as (machine, block, start):
            written = target + block.times(vector.size // vector.blocks)

            def body(offset: Value, lanes: int) -> None:
                position = start + offset
                written.store(
                    offset, self._read(rows, position, lanes, self._fuse(step, position, lanes)).spread(lanes)
                )

            machine.sweep(self.row_size, body)

    def _reduce(self, step: Task, vector: Reduction) -> None:
        (operand,) = vector.operands
        self.row_size = operand.size // vector.size
        combine = Value.__add__ if vector.op == "add" else Value.maximum
        neutral = self.code.constant(0 if vector.op == "add" else -(1 << 31))
        with self.machine.rows(vector.size, self.row_size) as (machine, row, start):

            def term(offset: Value, lanes: int) -> Value:
                position = start + offset
                return self._read(operand, position, lanes, self._fuse(step, position, lanes)).spread(lanes)

            result = machine.fold(self._needed(vector, self.row_size), term, combine, neutral)
            if vector.in_register:
                self.registers[vector] = result
            else:
                with machine.once():
                    self._memory(vector).store(row, result)

    def _top_k(self, vector: TopK) -> None:
        source, k = vector.operands[0].vector, vector.k
        rows = vector.size // k
        size = source.size // rows
        with self.machine.rows(rows, size) as (machine, row, start):
            values, result = self._memory(source) + start, self._memory(vector) + row.times(k)
            if k == 1:
                index = selection.first_largest(machine, values.load, size)
                with machine.once():
                    result.store(0, index)
            elif vector.ordered:
                selection.top_k(machine, values, size, k, result)
            else:
                selection.top_set(machine, values, size, k, result, vector.bounds)

    def map_tile(self, vector: Map, first: Value, count: Size, scratch: Memory, part: Value | None = None) -> None:
        """Computes `count` rows of a map from row `first`. Only a kernel with tiles takes more than one."""
        kernel = vector.kernel
        inputs, routes = (self._memory(vector.operands[i].vector) for i in (0, -1))

        def row(number: Value) -> Row:
            y = self._memory(vector) + number.times(kernel.row_size)
            return Row(inputs + number.times(4 * kernel.blocks), routes + number.times(kernel.fan_in), y)

        if count == 1:
            tile = Tile([row(first)], scratch, part)
        else:
            tile = Tile([row(first), row(first + 1)], scratch, part, self.code.index(count))
        kernel.emit(self.machine, self._constant, tile)

    def map(self, step: Task, vector: Map) -> None:
        assert step.scratch
        kernel, scratch = vector.kernel, self._memory(step.scratch)
        if kernel.tile_rows > 1:
            self.map_tile(vector, self.code.index(0), kernel.rows, scratch)
            return
        with self.machine.map_tiles(kernel.rows) as row:
            self.map_tile(vector, row, 1, scratch)

"""Emits one step of a scheduled program."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from icosa.backends.emitter import primitives, selection
from icosa.backends.emitter.code import Constants, Memory, Value, joined
from icosa.backends.emitter.flat import MAP, READ, REDUCE, TOP_K, ZERO, Vector, View
from icosa.backends.emitter.machine import Machine
from icosa.backends.emitter.maps import Row
from icosa.backends.emitter.schedule import Schedule, Step
from icosa.backends.engine import Records
from icosa.ir.artifact import narrowest
from icosa.ir.graph import CONST, INPUT
from icosa.ir.types import Array


def _run_length(index: Array, step: int, limit: int) -> int:
    """The largest power of two, up to `limit`, such that every aligned run of `index` that long rises by `step`."""
    breaks = np.flatnonzero(np.diff(index) != step) + 1
    common = int(np.gcd.reduce(breaks, initial=np.gcd(limit, index.size)))
    return common & -common


@dataclass(frozen=True)
class Plan:
    """What every function of one program shares."""

    schedule: Schedule
    records: Records
    constants: Constants = field(default_factory=Constants)


class StepEmitter:
    """`memories` holds the addresses of the constants, the arena, and the records of states, inputs and outputs."""

    def __init__(self, machine: Machine, plan: Plan, memories: Mapping[str, Memory]) -> None:
        self.machine, self.code, self.plan, self.memories = machine, machine.code, plan, memories
        self.schedule, self.records = plan.schedule, plan.records
        self.registers: dict[Vector, Value] = {}
        self.row_size = 0  # of the loop being emitted: every vector starts a whole number of vectors into a row

    def emit(self, steps: Iterable[Step]) -> None:
        """Code that is not a step needs a `barrier` before it touches what these did."""
        for step in steps:
            self._step(step)

    def barrier(self) -> None:
        self.machine.barrier()

    def _step(self, step: Step) -> None:
        if step.is_scalar:
            self.row_size = 1
            self.registers[step.vector] = self._compute(step.vector, self.code.index(0), 1, {})
        else:
            {REDUCE: self._reduce, TOP_K: self._top_k, MAP: self.map}.get(step.vector.op, self._loop)(step)

    def _constant(self, array: Array) -> Memory:
        return self.plan.constants.add(self.memories["constants"], array)

    def field(self, record: str, name: str) -> Memory:
        return self.memories[record] + int(getattr(self.records, record).fields[name].start)

    def _place(self, vector: Vector) -> tuple[str, int]:
        """Which of the memories holds a vector that is not constant, and the word at which it starts."""
        owner: str | Vector
        if vector.op == INPUT:
            place = vector.details["node"].name
            owner = "states" if place in self.records.states.fields else "inputs"
        elif "target" in vector.details:
            owner, place = vector.details["target"]
        else:
            owner, place = vector, 0
        if isinstance(owner, Vector):
            return "arena", self.schedule.offsets[owner] + int(place)
        return owner, int(getattr(self.records, owner).fields[place].start)

    def _memory(self, vector: Vector) -> Memory:
        if vector.op == CONST:
            return self._constant(vector.details["node"].array.astype(np.int32))
        name, start = self._place(vector)
        return self.memories[name] + start

    def _narrow_memory(self, vector: Vector) -> Memory:
        if vector.op != CONST:
            return self._memory(vector)
        node = vector.details["node"]
        return self._constant(node.array.astype(narrowest(node.bounds)))

    def _load(self, memory: Memory, index: Array | None, position: Value, lanes: int) -> Value:
        """Elements `index[position:][:lanes]`, in as few loads as the index allows."""
        if index is None or (np.diff(index) == 1).all():
            return memory.load(position + (0 if index is None else int(index[0])), lanes).resized(32)
        if (index == index[0]).all():
            return memory.load(int(index[0])).resized(32)
        limit = int(np.gcd(lanes, self.row_size))
        adjacent, repeated = _run_length(index, 1, limit), _run_length(index, 0, limit)
        run = max(adjacent, repeated)
        starts = self._constant(index[::run].astype(np.int32)) + (position >> run.bit_length() - 1)
        parts = [memory.load(starts.load(part), adjacent).spread(run) for part in range(lanes // run)]
        return joined(parts).resized(32)

    def _read(self, view: View, position: Value, lanes: int, values: Mapping[Vector, Value]) -> Value:
        """A scalar may stand for all of the lanes."""
        vector = view.vector
        if known := values.get(vector) or self.registers.get(vector):
            return known
        if vector.op == CONST and (node := vector.details["node"]).bounds[0] == node.bounds[1]:
            return self.code.constant(node.bounds[0])
        if vector.op == CONST and view.index is not None and view.size <= 4 * vector.size:
            expanded = node.array.ravel()[view.index].astype(narrowest(node.bounds))
            return self._constant(expanded).load(position, lanes).resized(32)
        return self._load(self._narrow_memory(vector), view.index, position, lanes)

    def _compute(self, vector: Vector, position: Value, lanes: int, values: Mapping[Vector, Value]) -> Value:
        if vector.op == ZERO:
            return self.code.constant(0)
        if vector.op == READ:
            return self._table_read(vector, position, lanes, values)
        operands = [self._read(operand, position, lanes, values) for operand in vector.operands]
        return primitives.ELEMENTWISE[vector.op](*operands, **vector.details)

    def _table_read(self, vector: Vector, position: Value, lanes: int, values: Mapping[Vector, Value]) -> Value:
        (table, chosen), stride = vector.operands, vector.details["stride"]
        assert table.index is not None
        if chosen.vector.size == 1:
            index = self._read(chosen, position, 1, values).times(stride)
            return self._load(self._narrow_memory(table.vector) + index, table.index, position, lanes)
        adjacent = _run_length(table.index, 1, int(np.gcd(lanes, self.row_size)))
        if chosen.index is not None and (run := _run_length(chosen.index, 0, adjacent)) > 1:  # one index, many elements
            picks, offsets = (
                View(chosen.vector, chosen.index[::run]),
                self._constant(table.index[::run].astype(np.int32)),
            )
            places = ((position >> run.bit_length() - 1) + part for part in range(lanes // run))
            starts = (self._read(picks, at, 1, {}).times(stride) + offsets.load(at) for at in places)
            return joined([self._narrow_memory(table.vector).load(start, run) for start in starts]).resized(32)
        index = self._read(chosen, position, lanes, values).times(stride)
        if table.index.any():
            index += self._constant(table.index.astype(np.int32)).load(position, lanes)
        memory = self._memory(table.vector) if lanes > 1 else self._narrow_memory(table.vector)
        return self.machine.gather(memory, index).resized(32)

    def _write(self, vector: Vector, position: Value, value: Value, lanes: int) -> None:
        self._memory(vector).store(position, value.spread(lanes))

    def _fuse(self, step: Step, position: Value, lanes: int) -> dict[Vector, Value]:
        values: dict[Vector, Value] = {}
        for vector in step.fused:
            values[vector] = self._compute(vector, position, lanes, values)
        for vector in step.stored:
            self._write(vector, position, values[vector], lanes)
        return values

    def _loop(self, step: Step) -> None:
        def body(position: Value, lanes: int) -> None:
            value = self._compute(step.vector, position, lanes, self._fuse(step, position, lanes))
            self._write(step.vector, position, value, lanes)

        self.row_size = step.vector.size
        self.machine.sweep(step.vector.size, body)

    def _reduce(self, step: Step) -> None:
        vector, (operand,) = step.vector, step.vector.operands
        self.row_size = operand.size // vector.size
        neutral = self.code.constant(0 if vector.details["combine"] == "add" else -(1 << 31))
        with self.machine.rows(vector.size, self.row_size) as (machine, row, start):

            def term(offset: Value, lanes: int) -> Value:
                position = start + offset
                return self._read(operand, position, lanes, self._fuse(step, position, lanes)).spread(lanes)

            result = machine.fold(self.row_size, term, primitives.ELEMENTWISE[vector.details["combine"]], neutral)
            if vector.in_register:
                self.registers[vector] = result
            else:
                with machine.once():
                    self._memory(vector).store(row, result)

    def _top_k(self, step: Step) -> None:
        source, details = step.vector.operands[0].vector, step.vector.details
        rows, k = step.vector.size // details["k"], details["k"]
        size = source.size // rows
        with self.machine.rows(rows, size) as (machine, row, start):
            values, result = self._memory(source) + start, self._memory(step.vector) + row.times(k)
            if k == 1:
                index = selection.first_largest(machine, values.load, size)
                with machine.once():
                    result.store(0, index)
            elif details["ordered"]:
                selection.top_k(machine, values, size, k, result)
            else:
                selection.top_set(machine, values, size, k, result, details["bounds"])

    def map_row(self, step: Step, number: Value, scratch: Memory, part: Value | None = None) -> None:
        kernel = step.vector.details["kernel"]
        x, route = (self._memory(step.vector.operands[i].vector) for i in (0, -1))
        y = self._memory(step.vector) + number.times(kernel.row_size)
        row = Row(x + number.times(4 * kernel.blocks), route + number.times(kernel.fan_in), y, scratch)
        kernel.emit(self.machine, self._constant, row, part)

    def map(self, step: Step) -> None:
        assert step.scratch
        with self.machine.map_rows(step.vector.details["kernel"].rows) as number:
            self.map_row(step, number, self._memory(step.scratch))

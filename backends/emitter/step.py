"""Emits one step of a scheduled program."""

from collections.abc import Mapping

import numpy as np

from icosa.backends.emitter import primitives
from icosa.backends.emitter.code import Constants, Memory, Value, Variable, joined
from icosa.backends.emitter.flat import MAP, READ, REDUCE, TOP_K, Vector, View
from icosa.backends.emitter.machine import Machine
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


class StepEmitter:
    def __init__(
        self,
        machine: Machine,
        schedule: Schedule,
        records: Records,
        constants: Constants,
        memories: Mapping[str, Memory],
    ) -> None:
        self.machine, self.code, self.schedule, self.records = machine, machine.code, schedule, records
        self.constants, self.memories = constants, memories
        self.registers: dict[Vector, Value] = {}
        self.row_size = 0  # of the loop being emitted: every vector starts a whole number of vectors into a row

    def emit(self) -> None:
        for step in self.schedule.steps:
            if step.is_scalar:
                self.row_size = 1
                self.registers[step.vector] = self._compute(step.vector, self.code.constant(0, 64), 1, {})
            else:
                {REDUCE: self._reduce, TOP_K: self._top_k, MAP: self._map}.get(step.vector.op, self._loop)(step)
                self.machine.barrier()

    def _constant(self, array: Array) -> Memory:
        return self.constants.add(self.memories["constants"], array)

    def _field(self, record: str, name: str) -> Memory:
        return self.memories[record] + int(getattr(self.records, record).fields[name].start)

    def _memory(self, vector: Vector) -> Memory:
        if vector.op == CONST:
            return self._constant(vector.details["node"].array.astype(np.int32))
        if vector.op == INPUT:
            name = vector.details["node"].name
            return self._field("states" if name in self.records.states.fields else "inputs", name)
        if "target" in vector.details:
            owner, place = vector.details["target"]
            return self._memory(owner) + int(place) if isinstance(owner, Vector) else self._field(owner, place)
        return self.memories["arena"] + self.schedule.offsets[vector]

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
        if vector.op != READ:
            operands = [self._read(operand, position, lanes, values) for operand in vector.operands]
            return primitives.ELEMENTWISE[vector.op](*operands, **vector.details)
        table, chosen = vector.operands
        index = self._read(chosen, position, lanes, values).times(vector.details["stride"])
        if vector.details["one_index"]:
            return self._load(self._narrow_memory(table.vector) + index, table.index, position, lanes)
        if table.index is not None and table.index.any():
            index += self._constant(table.index.astype(np.int32)).load(position, lanes)
        return self.machine.gather(self._memory(table.vector), index)

    def _fuse(self, step: Step, position: Value, lanes: int) -> dict[Vector, Value]:
        values: dict[Vector, Value] = {}
        for vector in step.fused:
            values[vector] = self._compute(vector, position, lanes, values)
        for vector in step.stored:
            self._memory(vector).store(position, values[vector].spread(lanes))
        return values

    def _loop(self, step: Step) -> None:
        def body(position: Value, lanes: int) -> None:
            value = self._compute(step.vector, position, lanes, self._fuse(step, position, lanes))
            self._memory(step.vector).store(position, value.spread(lanes))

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
        source, k = step.vector.operands[0].vector, step.vector.details["k"]
        rows = step.vector.size // k
        with self.machine.rows(rows, source.size // rows) as (machine, row, start):
            result = self._memory(step.vector) + row.times(k)
            primitives.top_k(machine, self._memory(source) + start, source.size // rows, k, result.store)

    def _map(self, step: Step) -> None:
        assert step.scratch
        kernel = step.vector.details["kernel"]
        x, route = (self._memory(step.vector.operands[i].vector) for i in (0, -1))
        cursors = [Variable(self.code.constant(0, 64)) for _ in range(3)]
        with self.code.loop(step.vector.size // kernel.row_size):
            sizes = (4 * kernel.blocks, kernel.fan_in, kernel.row_size)
            places = zip((x, route, self._memory(step.vector)), cursors, sizes, strict=True)
            rows = [memory + cursor.advance(size) for memory, cursor, size in places]
            kernel.emit(self.machine, self._constant, *rows, self._memory(step.scratch))
            self.machine.barrier()

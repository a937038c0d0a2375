"""Emits each unit of a staged schedule as a function, which all the units that are alike share.

    unit(table, constants, arena, frame, scratch, states, inputs, outputs, integers...)

A transformer's layers differ only in where their vectors lie and in a few numbers. A unit reads those from its table.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from icosa.backends.codegen.code import Code, Memory, Value
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.places import CONSTANTS, Place, Plan
from icosa.backends.codegen.step import StepEmitter
from icosa.backends.kernels.maps import Row, Tile
from icosa.backends.schedule.stages import ARENA, FRAME, SCRATCH, Unit
from icosa.backends.schedule.vectors import CacheProduct, Constant, Field, Map, Pointwise, Vector
from icosa.backends.schedule.views import View
from icosa.ir.artifact.container import narrowest
from icosa.ir.graph import Node
from icosa.ir.strided import Strided

MEMORIES = CONSTANTS, ARENA, FRAME, SCRATCH, "states", "inputs", "outputs"
_WIRING = ("operands", "waits_for", "live", "target", "start", "in_place")  # fields that say what lies where
type Finder = Callable[[Plan, Any], Place]


def _number(_: Plan, constant: Constant) -> Place:
    """A table holds a number as it holds a place."""
    return Place("", constant.node.bounds[0])


def _is_scalar_sum(vector: Vector) -> bool:
    """Whether it may be one that moves an exponent, by an amount that differs from layer to layer."""
    return vector.in_register and isinstance(vector, Pointwise) and vector.op in ("add", "sub")


class _Parts:
    """A unit's vectors and views, numbered in the order in which they appear."""

    def __init__(self, plan: Plan, unit: Unit) -> None:
        assert plan.stages
        self.plan, self.unit, self.places = plan, unit, plan.stages.places
        self.computed = [vector for step in unit for vector in (*step.fused, step.vector)]
        views = [view for step in unit for view in step.views]
        vectors = dict.fromkeys([*self.computed, *(view.vector for view in views)])
        self.all: list[Any] = [*vectors, *(step.scratch for step in unit if step.scratch), *views]
        self.numbers = {part: number for number, part in reversed(list(enumerate(self.all)))}
        self.given = [x for x in vectors if x not in self.computed]
        self.has_map = any(isinstance(vector, Map) for vector in self.computed)
        built_in = {view.vector for x in self.computed if not _is_scalar_sum(x) for view in x.views}
        self.numbers_given = {x for x in self.given if isinstance(x, Constant) and x.size == 1} - built_in

    def _view(self, view: View) -> Hashable:
        places = view.places
        return self.numbers[view.vector], places if isinstance(places, Strided) else places.tobytes()

    def _storage(self, vector: Vector) -> Hashable:
        if vector in self.numbers_given:
            return "a number"
        if isinstance(vector, Constant):
            low, high = vector.node.bounds
            return vector.size, low if low == high else None, np.dtype(narrowest((low, high))).name
        is_placed = vector.home in self.places or isinstance(vector.home, Field)
        return vector.size, vector.in_register, self.plan.place(vector).memory if is_placed else None

    def _work(self, vector: Vector) -> Hashable:
        settings = (getattr(vector, x.name) for x in dataclasses.fields(vector) if x.name not in _WIRING)
        row_size = vector.live and vector.live.row_size
        return type(vector).__name__, row_size, *map(_setting, settings), *map(self._view, vector.views)

    @cached_property
    def key(self) -> Hashable:
        """Equal for units whose code is the same. It cannot tell that of a map, which depends on its kernel."""
        steps = [(len(step.fused), *map(self.numbers.get, step.stored)) for step in self.unit]
        storage = [self._storage(part) for part in self.all if isinstance(part, Vector)]
        return *steps, *storage, *map(self._work, self.computed)


def _setting(value: Any) -> Hashable:
    if isinstance(value, Node):
        return value.op, _setting(value.attributes), *((x.type, x.bounds) for x in value.inputs)
    return tuple(value.items()) if isinstance(value, Mapping) else value


class _Entry(NamedTuple):
    """One number of a unit's table: how its place is found, and whose that is."""

    find: Finder
    part: Any
    place: Place


class _UnitEmitter(StepEmitter):
    """`table` lists what its code reads from its table."""

    def __init__(self, machine: Machine, parts: _Parts) -> None:
        table, *memories = machine.code.pointers
        super().__init__(machine, parts.plan, dict(zip(MEMORIES, memories, strict=True)))
        self._table, self._parts = table.of(64), parts
        self.table: list[_Entry] = []
        self._loaded: dict[tuple[Finder, int], Memory] = {}

    @contextmanager
    def _on_entry(self) -> Iterator[None]:
        """Emits at the top of the function, and not in the loop that asks."""
        builder, self.code.builder = self.code.builder, self.code.entry
        yield
        self.code.builder = builder

    def _entry(self, find: Finder, part: Any) -> Value:
        self.table.append(_Entry(find, part, find(self.plan, part)))
        return self._table.load(len(self.table) - 1)

    def _address(self, find: Finder, part: Any) -> Memory:
        if find is Plan.constant and not self._parts.has_map:  # a table of a view's places, which units share too
            return super()._address(find, part)
        if (find, id(part)) not in self._loaded:
            with self._on_entry():
                start = self._entry(find, part)
                place = self.table[-1].place
                self._loaded[find, id(part)] = self.memories[place.memory].of(place.bits) + start
        return self._loaded[find, id(part)]

    def _load_scalars(self) -> None:
        parts = self._parts
        for vector in parts.given:
            if vector in parts.numbers_given:
                self.registers[vector] = self._entry(_number, vector).resized(32)
            elif vector.in_register and not isinstance(vector, Constant):
                self.registers[vector] = self._memory(vector).load()

    def emit_heads(self) -> None:
        """One thread's heads of a product. Its own scratch lies `offset` words after the first thread's."""
        (step,), (offset, first, stop) = self._parts.unit, self.code.integers
        assert isinstance(step.vector, CacheProduct)
        assert step.scratch
        self._load_scalars()
        self.cache_product(step.vector, self._memory(step.scratch) + offset, first, stop)

    def emit_steps(self) -> None:
        parts = self._parts
        self._load_scalars()
        self.emit(parts.unit)
        for vector in parts.computed:
            if vector.in_register and vector in parts.places:
                self.store_scalar(vector, self.registers[vector])

    def _row(self, vector: Map, number: Value, frame: Value) -> Row:
        """That row of the token whose frame is that many words after the first."""
        kernel = vector.kernel

        def start(own: Vector, size: int) -> Memory:
            first = self._memory(own) + number.times(size)
            return first + frame if not isinstance(own, Constant) and self.plan.place(own).memory == FRAME else first

        x, route = vector.operands[0].vector, vector.operands[-1].vector
        return Row(start(x, 4 * kernel.blocks), start(route, kernel.fan_in), start(vector, kernel.row_size))

    def emit_map(self, frame_size: int) -> None:
        """For `count` tokens, whose frames are `frame_size` apart. If that is zero, there is one token."""
        (step,), code, (count, part) = self._parts.unit, self.code, self.code.integers
        vector = step.vector
        assert isinstance(vector, Map)
        assert step.scratch
        kernel, scratch = vector.kernel, self._memory(step.scratch)
        own_part = part if kernel.parts > 1 else None

        def emit(rows: list[Row], count: Value | None = None) -> None:
            kernel.emit(self.machine, self._constant, Tile(rows, scratch, own_part, count))

        if kernel.tile_rows > 1 and not frame_size:
            self.map_tile(vector, code.index(0), kernel.rows, scratch, own_part)
            return
        with code.loop(kernel.rows) as number:
            if kernel.tile_rows > 1:
                emit([self._row(vector, number, code.index(frame)) for frame in (0, frame_size)], count)
            else:
                with code.loop(count) as token:
                    emit([self._row(vector, number, token.times(frame_size))])


type _Body = Callable[[_UnitEmitter], None]


class Units:
    """The functions of one module's units."""

    def __init__(self, plan: Plan, make_machine: Callable[[Code], Machine]) -> None:
        self._plan, self._make_machine = plan, make_machine
        self._by_key: dict[Hashable, tuple[str, list[tuple[Finder, int]]]] = {}
        self._by_text: dict[str, str] = {}
        self._names = (f"icosa_unit_{number}" for number in itertools.count())

    def _emit(self, caller: Code, parts: _Parts, body: _Body, integers: int) -> tuple[str, list[_Entry]]:
        """Emits a function, and drops it again if one with the same text is there."""
        name = next(self._names)
        code = Code(caller.module, caller.isa, name, 1 + len(MEMORIES), integers)
        code.function.linkage = "internal"
        body(emitter := _UnitEmitter(self._make_machine(code), parts))
        code.finish()
        first = self._by_text.setdefault(str(code.function).replace(name, ""), name)
        if first != name:
            del caller.module.globals[name]
        return first, emitter.table

    def _call(self, unit: Unit, body: _Body, memories: Mapping[str, Memory], *integers: Value) -> None:
        data, parts = memories[CONSTANTS], _Parts(self._plan, unit)
        key = None if parts.has_map else (body, parts.key)
        if known := self._by_key.get(key):
            name, places = known[0], [find(self._plan, parts.all[number]) for find, number in known[1]]
        else:
            name, entries = self._emit(data.code, parts, body, len(integers))
            places = [entry.place for entry in entries]
            if key:
                self._by_key[key] = name, [(entry.find, parts.numbers[entry.part]) for entry in entries]
        table = self._plan.constants.add(data, np.array([place.start for place in places], np.int64))
        data.code.call(name, None, table, *(memories.get(x, data) for x in MEMORIES), *integers)

    def call_steps(self, unit: Unit, memories: Mapping[str, Memory]) -> None:
        """Does a unit for one token."""
        self._call(unit, _UnitEmitter.emit_steps, memories)

    def call_heads(self, unit: Unit, memories: Mapping[str, Memory], offset: Value, first: Value, stop: Value) -> None:
        self._call(unit, _UnitEmitter.emit_heads, memories, offset, first, stop)

    def call_map(self, unit: Unit, memories: Mapping[str, Memory], frame_size: int, count: Value, part: Value) -> None:
        """Does one part of a map for `count` tokens."""
        self._call(unit, partial(_UnitEmitter.emit_map, frame_size=frame_size), memories, count, part)

"""The register-table kernel: a vector of outputs at a time, with each input's table read by shuffles.

    for each group of outputs that share a route
        for each run of 8 inputs:  build their tables
            for each tile of outputs:  add 8 terms in 16 bits, then widen into the result

The instructions that read a table are in x86.py.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from icosa.backends.emitter.code import Code, Memory, Value, Variable, joined
from icosa.backends.emitter.machine import Machine
from icosa.backends.emitter.maps import AddConstant, MapKernel
from icosa.geometry.alphabet import ZERO_BLOCK
from icosa.ir import kernel
from icosa.ir.graph import Node
from icosa.ir.kernel import RUN
from icosa.ir.types import Array

_PLANE = 8  # 16-bit words: four components, then their negatives
_BIAS = 1 << 15


def _merge_groups(codes: Array, route: Array, count: int) -> tuple[Array, Array]:
    """Joins each `count` groups into one that reads all their inputs, with zero blocks where an output does not."""
    width = len(codes) // len(route)
    unions = [np.unique(route[start : start + count]) for start in range(0, len(route), count)]
    merged = np.full((len(unions) * count * width, max(map(len, unions))), ZERO_BLOCK, codes.dtype)
    routes = np.zeros((len(unions), merged.shape[1]), route.dtype)
    for number, union in enumerate(unions):
        routes[number, : len(union)] = union
        first = number * count * width
        rows, slots = np.nonzero(codes[first : first + count * width] != ZERO_BLOCK)
        rows += first
        merged[rows, union.searchsorted(route[rows // width, slots])] = codes[rows, slots]
    fits = np.count_nonzero(merged != ZERO_BLOCK) == np.count_nonzero(codes != ZERO_BLOCK)
    return (merged, routes) if fits else (codes, route)  # it does not if an output reads one input twice


class TiledKernel(MapKernel):
    lanes: ClassVar[int]  # outputs in a tile, one to a 16-bit lane
    table_size: ClassVar[int]  # 16-bit words
    record_size: ClassVar[int]  # bytes of weights for one tile and one input

    @abstractmethod
    def pack(self, codes: Array) -> Array:
        """`[..., lanes]` blocks as `[..., record_size]` bytes."""

    @abstractmethod
    def plane_lookup(self, plane: Memory, order: list[int]) -> Value:
        """Words of an 8-word plane. -1 gives zero."""

    @abstractmethod
    def store_table(self, planes: list[Memory], table: Memory) -> None:
        """Builds one input's table from its three planes."""

    @abstractmethod
    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        """Each component's term before the mantissa, and the mantissa's high and low bit as conditions."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        outputs, codes, route = len(self.codes), self.codes, self.route
        if (count := min(len(route), self.lanes // (outputs // len(route)))) > 1:
            codes, route = _merge_groups(codes, route, count)
        groups, width = len(route), len(codes) // len(route)
        self.tiles, self.runs = -(-width // self.lanes), -(-route.shape[1] // RUN)
        spare = self.runs * RUN - route.shape[1]
        self.route = np.pad(route, ((0, 0), (0, spare)), constant_values=self.blocks)  # a block of zeros
        padding = ((0, 0), (0, self.tiles * self.lanes - width), (0, spare * self.static))
        tiled = np.pad(codes.reshape(groups, width, -1), padding, constant_values=ZERO_BLOCK)
        # Widening separates even lanes from odd ones, so the first half of a tile's outputs takes the even lanes.
        tiled = tiled.reshape(groups, self.tiles, 2, self.lanes // 2, -1, RUN if self.static else 1)
        self.weights = self.pack(tiled.transpose(0, 4, 1, 5, 3, 2).reshape(-1, self.lanes))

        self.row_size = groups * self.tiles * self.lanes * self.components
        block = np.arange(outputs) // width * self.tiles * self.lanes + np.arange(outputs) % width
        self.places = (block[:, None] * self.components + np.arange(self.components)).ravel()
        self.plane_size = -(-(self.blocks + 1) // 4) * 4 * _PLANE
        self.scratch_size = (RUN * self.table_size + 3 * self.plane_size) // 2 + self.route.shape[1]

    def table_entries(self, planes: list[Memory], entries: range) -> Value:
        """Those entries of the table, as sums of words from the planes."""
        total = None
        for kind, plane in enumerate(planes):
            words = [[c + 4 * (s < 0) for k, c, s in kernel.table_terms()[entry] if k == kind] for entry in entries]
            for term in range(max(map(len, words))):
                part = self.plane_lookup(plane, [row[term] if term < len(row) else -1 for row in words])
                total = total + part if total else part
        assert total
        return total

    def emit(
        self, machine: Machine, constant: AddConstant, x: Memory, route: Memory, y: Memory, scratch: Memory
    ) -> None:
        code, tables = machine.code, scratch.of(16)
        planes = [tables + (RUN * self.table_size + kind * self.plane_size) for kind in range(3)]

        def prepare(position: Value, lanes: int) -> None:
            order = (np.arange(lanes).reshape(-1, 1, 4) + np.array([[0], [lanes]])).ravel()
            for plane, scaled in zip(planes, kernel.scalings(x.load(position, lanes).resized(16)), strict=True):
                plane.store(position << 1, scaled.shuffled(order, -scaled))

        machine.sweep(4 * self.blocks, prepare, self.lanes)
        for plane in planes if self.route.max() == self.blocks else ():
            plane.store(self.blocks * _PLANE, code.constant(0, 16, _PLANE))
        offsets = (planes[2] + self.plane_size).of(32)
        if not self.static:
            stride = self.tiles * self.record_size
            machine.sweep(self.fan_in, lambda k, lanes: offsets.store(k, route.load(k, lanes).times(stride)))
            for spare in range(self.fan_in, self.runs * RUN):
                offsets.store(spare, code.constant(0))
        pointers = (
            constant(self.weights),
            constant((self.route * _PLANE).astype(np.int32)),
            offsets,
            tables,
            y,
            *planes,
        )
        counts = (len(self.route), self.runs, self.tiles * self.lanes * self.components)
        code.call(self._function(code), None, *pointers, *(code.constant(count, 64) for count in counts))

    def _function(self, caller: Code) -> str:
        """Maps share their inner loops, which keeps those in the instruction cache."""
        name = f"icosian_{'static' if self.static else 'dynamic'}_{self.components}"
        if name not in caller.module.globals:
            code = Code(caller.module, name, 8, [64] * 3)
            code.function.linkage = "internal"
            self._loops(code)
            code.finish()
        return name

    def _loops(self, code: Code) -> None:
        weights, routes, offsets, tables, y, *planes = code.pointers
        groups, runs, group_size = code.integers
        half, tile_size = self.lanes // 2, self.lanes * self.components
        route_at, weights_at, y_at = (Variable(code.constant(0, 64)) for _ in range(3))
        with code.loop(groups):
            sums = y + y_at.advance(group_size)
            with code.loop(group_size, self.lanes) as position:
                sums.store(position, (-runs.times(7 * _BIAS)).resized(32).spread(half))
                sums.store(position + half, code.constant(0, 32, half))
            with code.loop(runs) as run:
                route = routes + route_at.advance(RUN)
                with code.loop(RUN) as k:
                    table = tables.of(16) + k.times(self.table_size)
                    self.store_table([plane.of(16) + route.load(k) for plane in planes], table)
                if not self.static:
                    weights_at.value = code.constant(0, 64)
                with code.loop(group_size, tile_size) as position:
                    start = weights.of(8) + weights_at.advance(self.record_size * (RUN if self.static else 1))
                    self._add_run(start, offsets + (run << 3), tables.of(16), sums + position)
            with code.loop(group_size, tile_size) as position:
                self._finish(sums + position)

    def _add_run(self, records: Memory, offsets: Memory, tables: Memory, sums: Memory) -> None:
        """Three 16-bit sums a component stand for the mantissa: of every term, and of those with each of its bits.

        Read as 32-bit lanes, their total is `65536 odd + even`, once a bias has made the even lanes unsigned. That
        and the total of the odd lanes alone are kept, modulo 2^32.
        """
        code, half = sums.code, self.lanes // 2
        biased = code.constant(_BIAS, 32, half).viewed(16)
        narrow = [[Variable(biased) for _ in range(3)] for _ in range(self.components)]
        with code.loop(RUN) as k:  # unrolled, LLVM would hoist every table read and spill them
            record = records + (k.times(self.record_size) if self.static else offsets.load(k))
            terms, high, low = self.terms(record, tables + k.times(self.table_size))
            for (a, b, c), term in zip(narrow, terms, strict=True):
                a.value, b.value, c.value = (
                    a.value + term,
                    self.add_if(high, b.value, term),
                    self.add_if(low, c.value, term),
                )
        for component, three in enumerate(narrow):
            both = [part.value.viewed(32) for part in three]
            for at, (every, halves, quarters) in ((0, both), (half, [part >> 16 for part in both])):
                place = component * self.lanes + at
                sums.store(place, sums.load(place, half) + ((every << 1) + halves << 1) + quarters)

    def add_if(self, condition: Value, total: Value, term: Value) -> Value:
        return condition.choose(total + term, total)

    def _finish(self, sums: Memory) -> None:
        """Recovers the even lanes, and puts each output's components side by side."""
        half, count = self.lanes // 2, self.components
        odd = [sums.load(component * self.lanes + half, half) for component in range(count)]
        even = [sums.load(component * self.lanes, half) - (odd[component] << 16) for component in range(count)]
        for at, parts in ((0, even), (half * count, odd)):
            sums.store(at, joined(parts).shuffled(np.arange(count * half).reshape(count, half).T.ravel()))

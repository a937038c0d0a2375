"""The register-table kernel: a vector of outputs at a time, with each input's table read by shuffles.

    for each group of outputs that share a route
        for each run of 8 inputs:  build their tables
            for each tile of outputs:  add 8 terms in 16 bits, then widen into the result

The instructions that read a table are in x86.py and neon.py.
"""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from icosa.backends.codegen.code import Code, Memory, Value, Variable, joined
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.maps import BIAS, AddConstant, MapKernel, Row, with_mantissas
from icosa.ir.encodings import kernel
from icosa.ir.encodings.kernel import RUN
from icosa.ir.graph import Node
from icosa.ir.types import Array

_PLANE = 8  # 16-bit words: four components, then their negatives
_SLAB = 1024  # the most outputs in a group, so that their sums stay in the first cache
_AHEAD = 5120  # bytes that weights are prefetched by
_LINE = 64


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

    def __init__(self, node: Node, parts: int = 1) -> None:
        super().__init__(node)
        self.regroup()
        tiles = -(-self.width // self.lanes)
        least = -(-self.width // _SLAB)
        slabs = next((n for n in range(least, tiles + 1) if len(self.route) * n % parts == 0), tiles)
        self.tiles = -(-tiles // slabs)
        self.split_groups(slabs, self.tiles * self.lanes, RUN)  # a spare input is a block of zeros
        groups, self.runs = len(self.route), self.route.shape[1] // RUN
        self.parts = min(parts, groups)
        # Widening separates even lanes from odd ones, so the first half of a tile's outputs takes the even lanes.
        tiled = self.codes.reshape(groups, self.tiles, 2, self.lanes // 2, -1, RUN if self.static else 1)
        self.weights = self.pack(tiled.transpose(0, 4, 1, 5, 3, 2).reshape(-1, self.lanes))
        self.plane_size = -(-(self.blocks + 1) // 4) * 4 * _PLANE
        self.scratch_size = (RUN * self.table_size + 3 * self.plane_size) // 2 + self.route.shape[1] + RUN

    def regroup(self) -> None:
        self.merge_groups(self.lanes, self.lanes)

    @staticmethod
    def byte_order(code: Code, order: list[int]) -> Value:
        """An order of words, as one of bytes."""
        return code.vector([-1 if word < 0 else 2 * word + byte for word in order for byte in (0, 1)], 8)

    @staticmethod
    def component_order(component: int, count: int) -> Array:
        """Where a component's own table finds its entries, among `count` of the first's followed by their negatives."""
        entry = np.arange(count)
        return np.asarray((entry ^ component) + count * (kernel.COMPONENT_SIGNS[component, entry & 3] < 0))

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

    def emit(self, machine: Machine, constant: AddConstant, row: Row, part: Value | None = None) -> None:
        code, tables = machine.code, row.scratch.of(16)
        planes = [tables + (RUN * self.table_size + kind * self.plane_size) for kind in range(3)]

        def prepare(position: Value, lanes: int) -> None:
            order = (np.arange(lanes).reshape(-1, 1, 4) + np.array([[0], [lanes]])).ravel()
            for plane, scaled in zip(planes, kernel.scalings(row.x.load(position, lanes).resized(16)), strict=True):
                plane.store(position << 1, scaled.shuffled(order, -scaled))

        machine.sweep(4 * self.blocks, prepare, self.lanes)
        for plane in planes if self.route.max() == self.blocks else ():
            plane.store(self.blocks * _PLANE, code.constant(0, 16, _PLANE))
        offsets = (planes[2] + self.plane_size).of(32)
        if not self.static:
            stride = self.tiles * self.record_size
            machine.sweep(self.fan_in, lambda k, lanes: offsets.store(k, row.route.load(k, lanes).times(stride)))
            for spare in range(self.fan_in, (self.runs + 1) * RUN):
                offsets.store(spare, code.constant(0))
        first, stop = code.index(0), code.index(len(self.route))
        if part:
            bounds = constant(np.arange(self.parts + 1, dtype=np.int32) * len(self.route) // self.parts)
            first, stop = (code.index(bounds.load(part + side)) for side in (0, 1))
        group_bytes, group_size = self.weights.size // len(self.route), self.width * self.components
        weights = constant(self.weights) + first.times(group_bytes)
        routes = constant((self.route * _PLANE).astype(np.int32)) + first.times(self.runs * RUN)
        pointers = weights, routes, offsets, tables, row.y + first.times(group_size), *planes
        counts = stop - first, *map(code.index, (self.runs, group_size, group_bytes))
        # Maps share their inner loops, which keeps those in the instruction cache.
        code.outlined(
            f"{type(self).__name__}_{'static' if self.static else 'dynamic'}_{self.components}",
            self._loops,
            *pointers,
            *counts,
        )

    def _loops(self, weights: Memory, routes: Memory, offsets: Memory, tables: Memory, y: Memory, *rest: Any) -> None:
        *planes, groups, runs, group_size, group_bytes = rest
        code, half, tile_size = y.code, self.lanes // 2, self.lanes * self.components
        route_at, group_at, weights_at, y_at = (Variable(code.index(0)) for _ in range(4))
        with code.loop(groups):
            sums, group_start = y + y_at.advance(group_size), group_at.advance(group_bytes)
            with code.loop(group_size, self.lanes) as position:
                sums.store(position, (-runs.times(7 * BIAS)).resized(32).spread(half))
                sums.store(position + half, code.constant(0, 32, half))
            with code.loop(runs) as run:
                route = routes + route_at.advance(RUN)
                with code.loop(RUN) as k:
                    self.store_table([plane + route.load(k) for plane in planes], tables + k.times(self.table_size))
                if not self.static:
                    weights_at.value = group_start
                with code.loop(group_size, tile_size) as position:
                    start = weights + weights_at.advance(self.record_size * (RUN if self.static else 1))
                    self._add_run(start, offsets + (run << 3), tables, sums + position)
            with code.loop(group_size, tile_size) as position:
                self._finish(sums + position)

    def _add_run(self, records: Memory, offsets: Memory, tables: Memory, sums: Memory) -> None:
        """Sums a run in 16 bits. Read as 32-bit lanes that is `65536 odd + even`, once a bias has made the even lanes
        unsigned. That and the total of the odd lanes alone are kept, modulo 2^32.
        """
        code, half = sums.code, self.lanes // 2
        biased = code.constant(BIAS, 32, half).viewed(16)
        narrow = [[Variable(biased) for _ in range(3)] for _ in range(self.components)]
        cursor = Variable(code.index(0))
        with code.loop(RUN) as k:  # unrolled, LLVM would hoist every table read and spill them
            record = records + (cursor.advance(self.record_size) if self.static else offsets.load(k))
            ahead = record + _AHEAD if self.static else records + offsets.load(k + RUN)
            for line in range(0, self.record_size, _LINE):
                ahead.prefetch(line)
            terms, high, low = self.terms(record, tables + k.times(self.table_size))
            for (a, b, c), term in zip(narrow, terms, strict=True):
                a.value, b.value, c.value = (
                    a.value + term,
                    self.add_if(high, b.value, term),
                    self.add_if(low, c.value, term),
                )
        for component, three in enumerate(narrow):
            both = [part.value.viewed(32) for part in three]
            for at, parts in ((0, both), (half, [part >> 16 for part in both])):
                place = component * self.lanes + at
                sums.store(place, sums.load(place, half) + with_mantissas(*parts))

    def add_if(self, condition: Value, total: Value, term: Value) -> Value:
        return condition.choose(total + term, total)

    def _finish(self, sums: Memory) -> None:
        """Recovers the even lanes, and puts each output's components side by side."""
        half, count = self.lanes // 2, self.components
        odd = [sums.load(component * self.lanes + half, half) for component in range(count)]
        even = [sums.load(component * self.lanes, half) - (odd[component] << 16) for component in range(count)]
        for at, parts in ((0, even), (half * count, odd)):
            sums.store(at, joined(parts).shuffled(np.arange(count * half).reshape(count, half).T.ravel()))

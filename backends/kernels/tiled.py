"""The register-table kernel: a vector of outputs at a time, with each input's table read by shuffles.

    for each group of outputs that share a route
        for each run of 8 inputs:  build their tables, for every row of the tile
            for each vector of outputs:  add 8 terms in 16 bits, then widen into the result

The rows of a tile share the loads and the decoding of the weights. A table is built from three planes, which hold
every input times 1/2, phi/2 and 1/(2 phi).

The instructions that read a table are in x86.py and neon.py.
"""

from abc import abstractmethod
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from icosa.backends.codegen.code import Code, Memory, Value, Variable, joined
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.maps import BIAS, AddConstant, MapKernel, Tile, divided_up, rounded_up
from icosa.geometry.icosian.snap import row_slices
from icosa.ir.encodings import kernel, mantissa
from icosa.ir.encodings.kernel import RUN
from icosa.ir.graph import Node
from icosa.ir.types import Array

_PLANE = 8  # 16-bit words for each input in a plane: four components, then their negatives
_SLAB = 1024  # the most outputs in a group, so that their sums stay in the first cache
_AHEAD = 5120  # how many bytes ahead the weights are prefetched
_LINE = 64


def _threes(planes: list[Memory]) -> list[list[Memory]]:
    """Each row's three planes."""
    return [planes[start : start + 3] for start in range(0, len(planes), 3)]


class TiledKernel(MapKernel):
    lanes: ClassVar[int]  # outputs in a vector, one to a 16-bit lane
    table_size: ClassVar[int]  # 16-bit words
    record_sizes: ClassVar[dict[int, int]]  # bytes of weights for one vector and one input, by the terms in a block

    @abstractmethod
    def pack(self, codes: Array) -> Array:
        """`[..., lanes]` blocks as `[..., record_size]` bytes."""

    @abstractmethod
    def plane_lookup(self, plane: Memory, order: list[int]) -> Value:
        """Picks from one input's 8 words in a plane. A position of -1 gives zero."""

    @abstractmethod
    def store_table(self, planes: list[Memory], table: Memory) -> None:
        """Builds one input's table from its three planes."""

    @abstractmethod
    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        """Each component's term before the mantissa, and the mantissa's high and low bit as conditions."""

    def __init__(self, node: Node, parts: int = 1) -> None:
        super().__init__(node)
        self.record_size = self.record_sizes[self.alphabet.terms]
        self.regroup()
        vectors, fewest_slabs = divided_up(self.width, self.lanes), divided_up(self.width, _SLAB)
        even_splits = (n for n in range(fewest_slabs, vectors + 1) if (len(self.route) * n) % parts == 0)
        slabs = next(even_splits, vectors)
        self.vectors = divided_up(vectors, slabs)  # in one group
        self.split_groups(slabs, self.vectors * self.lanes, RUN)  # a spare input is a block of zeros
        self.runs = self.route.shape[1] // RUN
        self.parts = min(parts, len(self.route))
        if self.static and parts == 1:  # on a dynamic route, each row reads other weights
            self.tile_rows = min(self.rows, self.rows_worth_sharing())
        self.plane_size = rounded_up(self.blocks + 1, 4) * _PLANE
        tables_and_planes = self.tile_rows * (RUN * self.table_size + 3 * self.plane_size)
        self.scratch_size = tables_and_planes // 2 + self.route.shape[1] + RUN  # the rest is a dynamic route's offsets

    def regroup(self) -> None:
        self.merge_groups(self.lanes, self.lanes)

    def rows_worth_sharing(self) -> int:
        """The size of tile that is fastest on this instruction set."""
        return 1

    @property
    def weight_bytes(self) -> int:
        return self.codes.size // self.lanes * self.record_size

    @cached_property
    def weights(self) -> Array:
        """Records in the order in which they are read."""
        # Widening separates even lanes from odd ones, so the first half of a vector's outputs takes the even lanes.
        shape = len(self.route), self.vectors, 2, self.lanes // 2, -1, RUN if self.static else 1
        in_order = self.codes.reshape(shape).transpose(0, 4, 1, 5, 3, 2)
        records = np.empty((*in_order.shape[:4], self.record_size), np.uint8)
        for groups in row_slices(len(in_order), in_order[0].size):
            for runs in row_slices(in_order.shape[1], in_order[groups, 0].size):
                own = records[groups, runs]
                own[:] = self.pack(in_order[groups, runs].reshape(-1, self.lanes)).reshape(own.shape)
        return records

    @staticmethod
    def byte_order(code: Code, order: list[int]) -> Value:
        """Turns the indices of a shuffle of 16-bit words into those of a shuffle of bytes."""
        return code.vector([-1 if word < 0 else 2 * word + byte for word in order for byte in (0, 1)], 8)

    @staticmethod
    def component_order(component: int, count: int) -> Array:
        """The shuffle that makes a component's table from `count` entries of component 0's and their negatives."""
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

    def _fill_planes(self, machine: Machine, x: Memory, planes: list[Memory]) -> None:
        def scale(position: Value, lanes: int) -> None:
            each_block_then_its_negative = (np.arange(lanes).reshape(-1, 1, 4) + np.array([[0], [lanes]])).ravel()
            for plane, scaled in zip(planes, kernel.scalings(x.load(position, lanes).resized(16)), strict=True):
                plane.store(position << 1, scaled.shuffled(each_block_then_its_negative, -scaled))

        machine.sweep(4 * self.blocks, scale, self.lanes)
        if self.route.max() == self.blocks:  # some slot reads the spare input
            for plane in planes:
                plane.store(self.blocks * _PLANE, machine.code.constant(0, 16, _PLANE))

    def _fill_offsets(self, machine: Machine, route: Memory, offsets: Memory) -> None:
        """Stores the byte offset of the weights of each choice of a dynamic route. Prefetching reads a run beyond."""
        stride = self.vectors * self.record_size
        machine.sweep(self.fan_in, lambda k, lanes: offsets.store(k, route.load(k, lanes).times(stride)))
        for spare in range(self.fan_in, (self.runs + 1) * RUN):
            offsets.store(spare, machine.code.constant(0))

    def emit(self, machine: Machine, constant: AddConstant, tile: Tile) -> None:
        code, count, tables = machine.code, len(tile.rows), tile.scratch.of(16)
        planes = [tables + (count * RUN * self.table_size + n * self.plane_size) for n in range(3 * count)]
        for row, own_planes in zip(tile.rows, _threes(planes), strict=True):
            self._fill_planes(machine, row.x, own_planes)
        offsets = (planes[-1] + self.plane_size).of(32)
        if not self.static:
            self._fill_offsets(machine, tile.rows[0].route, offsets)
        first, stop = code.index(0), code.index(len(self.route))  # of the groups to compute
        if tile.part:
            bounds = constant(np.arange(self.parts + 1, dtype=np.int32) * len(self.route) // self.parts)
            first, stop = (code.index(bounds.load(tile.part + side)) for side in (0, 1))
        group_bytes, group_size = self.weight_bytes // len(self.route), self.width * self.components
        weights = constant(self.weights) + first.times(group_bytes)
        routes = constant((self.route * _PLANE).astype(np.int32)) + first.times(self.runs * RUN)
        results = [row.y + first.times(group_size) for row in tile.rows]
        counts = stop - first, *map(code.index, (self.runs, group_size, group_bytes))
        # Maps share their inner loops, which keeps those in the instruction cache.
        name = f"{type(self).__name__}_{self.kind}"
        name += f"_{count}_rows" if count > 1 else ""
        code.outlined(name, partial(self._loops, count), weights, routes, offsets, tables, *results, *planes, *counts)

    def _loops(self, count: int, weights: Memory, routes: Memory, offsets: Memory, tables: Memory, *rest: Any) -> None:
        """The body of the shared function, for `count` rows. `rest` has each row's result, and then its planes."""
        *addresses, groups, runs, group_size, group_bytes = rest
        results, planes = addresses[:count], _threes(addresses[count:])
        row_tables = [tables + row * RUN * self.table_size for row in range(count)]
        code, half, vector_size = tables.code, self.lanes // 2, self.lanes * self.components
        route_at, group_at, weights_at, y_at = (Variable(code.index(0)) for _ in range(4))
        with code.loop(groups):
            first_output = y_at.advance(group_size)
            row_sums, group_start = [y + first_output for y in results], group_at.advance(group_bytes)
            with code.loop(group_size, self.lanes) as position:
                for sums in row_sums:  # they start by cancelling the bias that each run will add
                    sums.store(position, (-runs.times(mantissa.LARGEST * BIAS)).resized(32).spread(half))
                    sums.store(position + half, code.constant(0, 32, half))
            with code.loop(runs) as run:
                route = routes + route_at.advance(RUN)
                with code.loop(RUN) as k:
                    for own_planes, own_tables in zip(planes, row_tables, strict=True):
                        inputs = [plane + route.load(k) for plane in own_planes]
                        self.store_table(inputs, own_tables + k.times(self.table_size))
                if not self.static:
                    weights_at.value = group_start
                with code.loop(group_size, vector_size) as position:
                    start = weights + weights_at.advance(self.record_size * (RUN if self.static else 1))
                    self._add_run(start, offsets + (run << 3), row_tables, [sums + position for sums in row_sums])
            with code.loop(group_size, vector_size) as position:
                for sums in row_sums:
                    self._finish(sums + position)

    def _add_run(self, records: Memory, offsets: Memory, row_tables: list[Memory], row_sums: list[Memory]) -> None:
        """Sums a run of inputs in 16 bits, and adds that to the 32-bit sums of one vector of outputs in each row."""
        code = records.code
        biased = code.constant(BIAS, 32, self.lanes // 2).viewed(16)
        # For each row and component: the sum of every term, and of those with each bit of the mantissa.
        narrow = [[[Variable(biased) for _ in range(3)] for _ in range(self.components)] for _ in row_sums]
        cursor = Variable(code.index(0))
        with code.loop(RUN) as k:  # unrolled, LLVM would hoist every table read and spill them
            record = records + (cursor.advance(self.record_size) if self.static else offsets.load(k))
            ahead = record + _AHEAD if self.static else records + offsets.load(k + RUN)
            for line in range(0, self.record_size, _LINE):
                ahead.prefetch(line)
            for tables, own in zip(row_tables, narrow, strict=True):  # LLVM merges their decoding of the record
                terms, high, low = self.terms(record, tables + k.times(self.table_size))
                for (every, if_high, if_low), term in zip(own, terms, strict=True):
                    every.value, if_high.value, if_low.value = (
                        every.value + term,
                        self.add_if(high, if_high.value, term),
                        self.add_if(low, if_low.value, term),
                    )
        for sums, own in zip(row_sums, narrow, strict=True):
            self._widen(own, sums)

    def _widen(self, narrow: list[list[Variable]], sums: Memory) -> None:
        """Adds a run's 16-bit sums to the 32-bit ones.

        Two 16-bit lanes, read as one of 32 bits, are `65536 odd + even`, since the bias keeps the even one unsigned.
        That and the odd lane alone are summed modulo 2^32, and `_finish` recovers the even lane from the two.
        """
        half = self.lanes // 2
        for component, three in enumerate(narrow):
            both = [part.value.viewed(32) for part in three]
            odd = [part >> 16 for part in both]
            for at, parts in ((0, both), (half, odd)):
                place = component * self.lanes + at
                sums.store(place, sums.load(place, half) + mantissa.combined(*parts))

    def add_if(self, condition: Value, total: Value, term: Value) -> Value:
        return condition.choose(total + term, total)

    def _finish(self, sums: Memory) -> None:
        """Recovers the even lanes, and puts each output's components side by side."""
        half, count = self.lanes // 2, self.components
        odd = [sums.load(component * self.lanes + half, half) for component in range(count)]
        even = [sums.load(component * self.lanes, half) - (odd[component] << 16) for component in range(count)]
        for at, parts in ((0, even), (half * count, odd)):
            sums.store(at, joined(parts).shuffled(np.arange(count * half).reshape(count, half).T.ravel()))

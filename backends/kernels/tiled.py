"""The register-table kernel: a vector of outputs at a time, with each input's table read by shuffles.

    for each group of outputs that share a route
        for each run of 8 inputs:  build their tables
            for each vector of outputs:  add 8 terms in 16 bits, then widen into the result

A table is built from three planes, which hold every input times 1/2, phi/2 and 1/(2 phi). Each instruction set's
subclass says how to read one. Many rows on a static route go to across_rows.py, which reads the same weights.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from icosa.backends.codegen.code import Code, Memory, Value, Variable, joined
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.across_rows import AcrossRows, BlockFields, Groups, Rows
from icosa.backends.kernels.maps import AddConstant, MapKernel, Row, Tile, divided_up, rounded_up
from icosa.backends.kernels.wide_sums import WideSums
from icosa.geometry.icosian.snap import row_slices
from icosa.ir.encodings import kernel
from icosa.ir.encodings.kernel import RUN, Term
from icosa.ir.graph import Node
from icosa.ir.types import Array

_PLANE = 8  # 16-bit words for each input in a plane: four components, then their negatives
_SLAB = 1024  # the most outputs in a group, so that their sums stay in the first cache
_AHEAD = 5120  # how many bytes ahead the weights are prefetched
_LINE = 64


class RowTile(NamedTuple):
    lanes: int  # the rows that are computed at once
    fewest: int  # fewer rows are done sooner in a smaller tile, or one by one


def _distance(first: Memory, second: Memory) -> Value:
    """The bytes from one address to another."""
    code = first.code
    start, stop = (Value(code, code.builder.ptrtoint(x.raw, code.index(0).raw.type)) for x in (first, second))
    return (stop - start).hidden()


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

    @abstractmethod
    def block_fields(self, record: Memory) -> BlockFields:
        """What a record holds, for the kernel that has rows in its lanes."""

    @abstractmethod
    def row_tiles(self) -> list[RowTile]:
        """The sizes in which that kernel is worth using, from the largest."""

    def __init__(self, node: Node, parts: int, rows: int) -> None:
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
        self.plane_size = rounded_up(self.blocks + 1, 4) * _PLANE
        tables_and_planes = RUN * self.table_size + 3 * self.plane_size
        self.scratch_size = tables_and_planes // 2 + self.route.shape[1] + RUN  # the rest is a dynamic route's offsets
        self.across_rows = [
            (tile, AcrossRows(self, tile.lanes)) for tile in self.row_tiles() if self.static and rows >= tile.fewest
        ]
        for tile, across in self.across_rows:
            self.tile_rows = max(self.tile_rows, tile.lanes)
            self.scratch_size = max(self.scratch_size, across.scratch_size)

    def regroup(self) -> None:
        self.merge_groups(self.lanes, self.lanes)

    @property
    def weight_bytes(self) -> int:
        return self.codes.size // self.lanes * self.record_size

    @property
    def weights(self) -> Array:
        """Records in the order in which they are read. They are not kept, since the program's constants hold a copy."""
        # Widening separates even lanes from odd ones, so the first half of a vector's outputs takes the even lanes.
        shape = len(self.route), self.vectors, 2, self.lanes // 2, -1, RUN if self.static else 1
        in_order = self.codes.reshape(shape).transpose(0, 4, 1, 5, 3, 2)
        records = np.empty((*in_order.shape[:4], self.record_size), np.uint8)
        for groups in row_slices(len(in_order), in_order[0].size):
            for runs in row_slices(in_order.shape[1], in_order[groups, 0].size):
                own = records[groups, runs]
                own[:] = self.pack(in_order[groups, runs].reshape(-1, self.lanes)).reshape(own.shape)
        return records

    def cells(self) -> tuple[Array, Array]:
        """The number by which a record names each axis and then zero, and whether that stands for the axis negated."""
        return np.arange(kernel.TABLE_SIZE), np.zeros(kernel.TABLE_SIZE, bool)

    def divided(self, product: Value, shift: Value) -> Value:
        """`product / 2^shift`, with this op's rounding."""
        if self.unbiased:
            product += (product.code.constant(1, 16, product.lanes) << shift) >> 1
        return product >> shift

    def shifted_alike(self, vector: Value, count: Memory) -> Value:
        """Shifts every 16-bit lane right by one count, which is stored in 64 bits."""
        return vector >> count.of(16).load()

    @staticmethod
    def byte_order(code: Code, order: list[int]) -> Value:
        """Turns the indices of a shuffle of 16-bit words into those of a shuffle of bytes."""
        return code.vector([-1 if word < 0 else 2 * word + byte for word in order for byte in (0, 1)], 8)

    @staticmethod
    def component_order(component: int, count: int) -> Array:
        """The shuffle that makes a component's table from `count` entries of component 0's and their negatives."""
        entry = np.arange(count)
        return np.asarray((entry ^ component) + count * (kernel.COMPONENT_SIGNS[component, entry & 3] < 0))

    def table_entries(self, planes: list[Memory], entries: Sequence[Sequence[Term]]) -> Value:
        """Entries of a table, from the terms of each, as sums of words from the planes."""
        total = None
        for kind, plane in enumerate(planes):
            words = [[c + 4 * (s < 0) for k, c, s in entry if k == kind] for entry in entries]
            for term in range(max(map(len, words))):
                part = self.plane_lookup(plane, [row[term] if term < len(row) else -1 for row in words])
                total = total + part if total else part
        assert total
        return total

    def _fill_planes(self, machine: Machine, x: Memory, planes: list[Memory]) -> None:
        def scale(position: Value, lanes: int) -> None:
            each_block_then_its_negative = (np.arange(lanes).reshape(-1, 1, 4) + np.array([[0], [lanes]])).ravel()
            scalings = kernel.scalings(x.load(position, lanes).resized(16), self.unbiased)
            for plane, scaled in zip(planes, scalings, strict=True):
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

    def _groups(self, code: Code, constant: AddConstant, part: Value | None) -> tuple[Groups, Value]:
        """The groups that a thread computes, and where their results start in a row's."""
        first, stop = code.index(0), code.index(len(self.route))
        if part:
            bounds = constant(np.arange(self.parts + 1, dtype=np.int32) * len(self.route) // self.parts)
            first, stop = (code.index(bounds.load(part + side)) for side in (0, 1))
        group_bytes, group_size = self.weight_bytes // len(self.route), self.width * self.components
        weights = constant(self.weights) + first.times(group_bytes)
        routes = constant(self.route.astype(np.int32)) + first.times(self.runs * RUN)
        sizes = map(code.index, (self.runs, group_size, group_bytes))
        return Groups(weights, routes, stop - first, *sizes), first.times(group_size)

    def emit(self, machine: Machine, constant: AddConstant, tile: Tile) -> None:
        groups, start = self._groups(machine.code, constant, tile.part)
        if len(tile.rows) == 1:
            self._emit_row(machine, groups, replace(tile.rows[0], y=tile.rows[0].y + start), tile.scratch)
        else:
            self._emit_rows(machine, constant, tile, groups, start)

    def _emit_rows(self, machine: Machine, constant: AddConstant, tile: Tile, groups: Groups, start: Value) -> None:
        """Takes the rows in the largest tiles that pay, and the rest one by one."""
        code, first = machine.code, tile.rows[0]
        x_stride, y_stride = _distance(first.x, tile.rows[1].x), _distance(first.y, tile.rows[1].y)
        left = Variable(code.index(tile.count or len(tile.rows)))
        x_at, y_at = Variable(code.index(0)), Variable(start << 2)  # in bytes

        @contextmanager
        def turns(size: RowTile) -> Iterator[tuple[Row, Value]]:
            """Loops for as long as enough rows are left. Gives a turn's first row, and how many it has."""
            with code.loop(left.value - (size.fewest - 1), size.lanes):
                x = first.x.of(8) + x_at.advance(x_stride.times(size.lanes))
                y = first.y.of(8) + y_at.advance(y_stride.times(size.lanes))
                yield Row(x.of(32), first.route, y.of(32)), left.advance(-size.lanes).minimum(size.lanes)

        known = len(tile.rows)  # the rows that are left, unless `count` gives them
        for size, across in self.across_rows:
            if tile.count or known >= size.fewest:
                with turns(size) as (row, count):
                    rows = Rows(code.index(self.blocks), count, x_stride, y_stride)
                    across.emit(constant, groups, row, rows, tile.scratch)
                known -= rounded_up(known - (size.fewest - 1), size.lanes)
        if tile.count or known > 0:
            with turns(RowTile(1, 1)) as (row, _):
                self._emit_row(machine, groups, row, tile.scratch)

    def _emit_row(self, machine: Machine, groups: Groups, row: Row, scratch: Memory) -> None:
        tables = scratch.of(16)
        planes = [tables + (RUN * self.table_size + n * self.plane_size) for n in range(3)]
        self._fill_planes(machine, row.x, planes)
        offsets = (planes[-1] + self.plane_size).of(32)
        if not self.static:
            self._fill_offsets(machine, row.route, offsets)
        # Maps share their inner loops, which keeps those in the instruction cache.
        name = f"{type(self).__name__}_{self.kind}"
        machine.code.outlined(name, self._loops, offsets, tables, row.y, *planes, *groups)

    def _loops(self, offsets: Memory, tables: Memory, y: Memory, *rest: Any) -> None:
        """The body of the shared function. `rest` has the three planes, and then the fields of the groups."""
        code, planes, groups = tables.code, rest[:3], Groups(*rest[3:])
        vector_size = self.lanes * self.components
        route_at, group_at, weights_at, y_at = (Variable(code.index(0)) for _ in range(4))
        with code.loop(groups.number):
            sums, group_start = y + y_at.advance(groups.size), group_at.advance(groups.weight_bytes)
            with code.loop(groups.size, self.lanes) as position:
                WideSums(sums + position, self.lanes).start(groups.runs)
            with code.loop(groups.runs) as run:
                route = groups.routes + route_at.advance(RUN)
                with code.loop(RUN) as k:
                    in_plane = route.load(k).times(_PLANE)
                    self.store_table([plane + in_plane for plane in planes], tables + k.times(self.table_size))
                if not self.static:
                    weights_at.value = group_start
                with code.loop(groups.size, vector_size) as position:
                    records = groups.weights + weights_at.advance(self.record_size * (RUN if self.static else 1))
                    self._add_run(records, offsets + (run << 3), tables, sums + position)
            with code.loop(groups.size, vector_size) as position:
                self._finish(sums + position)

    def _component_sums(self, sums: Memory) -> list[WideSums]:
        return [WideSums(sums + component * self.lanes, self.lanes) for component in range(self.components)]

    def _add_run(self, records: Memory, offsets: Memory, tables: Memory, sums: Memory) -> None:
        """Sums a run of inputs in 16 bits, and adds that to the 32-bit sums of one vector of outputs."""
        code, wide = records.code, self._component_sums(sums)
        # For each component: the sum of every term, and of those with each bit of the mantissa.
        narrow = [[Variable(own.narrow_zero()) for _ in range(3)] for own in wide]
        cursor = Variable(code.index(0))
        with code.loop(RUN) as k:  # unrolled, LLVM would hoist every table read and spill them
            record = records + (cursor.advance(self.record_size) if self.static else offsets.load(k))
            ahead = record + _AHEAD if self.static else records + offsets.load(k + RUN)
            for line in range(0, self.record_size, _LINE):
                ahead.prefetch(line)
            terms, high, low = self.terms(record, tables + k.times(self.table_size))
            for (every, if_high, if_low), term in zip(narrow, terms, strict=True):
                every.value += term
                if_high.value = self.add_if(high, if_high.value, term)
                if_low.value = self.add_if(low, if_low.value, term)
        for own, three in zip(wide, narrow, strict=True):
            own.add(self.run_sums(*(part.value for part in three)))

    def add_if(self, condition: Value, total: Value, term: Value) -> Value:
        return condition.choose(total + term, total)

    def run_sums(self, every: Value, if_high: Value, if_low: Value) -> list[Value]:
        """The three sums that `mantissa.combined` takes, from those that `add_if` made."""
        return [every, if_high, if_low]

    def _finish(self, sums: Memory) -> None:
        """Puts each output's components side by side."""
        half, count = self.lanes // 2, self.components
        halves = zip(*(own.even_and_odd() for own in self._component_sums(sums)), strict=True)
        for at, parts in zip((0, half * count), halves, strict=True):
            sums.store(at, joined(parts).shuffled(np.arange(count * half).reshape(count, half).T.ravel()))

"""The memory-table kernel as a CUDA thread block runs it, with its tables in shared memory."""

from icosa.backends.codegen.code import Code, Memory, Value, joined
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.nvptx import TABLE_BYTES, THREADS, shared_array, table_memory
from icosa.backends.kernels.direct_kernel import DirectKernel
from icosa.backends.kernels.maps import MapKernel, Row, Tile, blocks_read
from icosa.backends.kernels.packed import COSETS, Locate, PackedKernel, TaskOperands, coset_coordinates, multiples
from icosa.ir.graph import Node
from icosa.ir.types import Array

WIDE_BLOCKS = 1 << 15  # one thread block finishes a map with fewer weight blocks in less time than a launch takes
_MULTIPLES, _PLANE_WORDS = 9, 128  # a plane holds one multiple of every input component of two tasks
_MOST_SHARES = 4  # with four shares of 16 slots, each thread takes the four blocks of one load


def _look_up(nibbles: Array, index: Value) -> Value:
    """One of 16 small numbers, read from a 64-bit constant, which is quicker than from memory."""
    packed = sum(int(nibble) << (4 * position) for position, nibble in enumerate(nibbles))
    return (index.code.constant(packed, 64) >> (index << 2)).resized(32) & 15


class BlockKernel(PackedKernel):
    """A thread builds one coset of one table, and then serves one output. Sixteen tables span the 32 banks."""

    slots = 16

    def __init__(self, node: Node, slab: int | None = None, together: int = 2) -> None:
        super().__init__(node, slab, together, skewed=True)
        assert 4 * self.scratch_size <= TABLE_BYTES
        self.scratch_size = 0
        while self.shares < _MOST_SHARES and 2 * self.shares * self.together * self.width <= THREADS:
            self.shares *= 2

    def tables(self, machine: Machine, tile: Tile) -> Memory:
        return table_memory(machine.code)

    def build_tables(self, machine: Machine, locate: Locate) -> None:
        """Scales each input once, so that a coset is the sum of four reads."""
        code = machine.code
        planes = shared_array(code, "multiples", 4 * _MULTIPLES * _PLANE_WORDS)

        def scale(item: Value, _: int) -> None:
            x, _table = locate(item >> 2)
            for plane, value in enumerate(multiples(x.load(item & 3), self.unbiased)):
                planes.store(item + plane * _PLANE_WORDS, value)

        def build(item: Value, _: int) -> None:
            coset, slot = (item >> 4) & (COSETS - 1), ((item >> 8) << 4) | (item & 15)
            places = (_look_up(column, coset).times(_PLANE_WORDS) + (slot << 2) for column in coset_coordinates().T)
            blocks = [planes.load(place, 4, aligned=True) for place in places]
            _x, table = locate(slot)
            scaled = [[block.lane(c) for c in range(4)] for block in blocks]
            self.store_coset(scaled, table + coset.times(4 * self.entry_stride))

        machine.sweep(self.together * self.slots * 4, scale, 1)
        machine.barrier()
        machine.sweep(self.together * self.slots * COSETS, build, 1)

    def add_task(self, machine: Machine, operands: TaskOperands) -> None:
        self.add_terms(machine, operands)


class GridKernel(BlockKernel):
    """For a wide map: each block does one task, and adds its sums to the result in global memory.

    An atomic add there costs by the 32-byte sector. So the sums go through shared memory, to leave it in order.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node, slab=THREADS, together=1)

    def _sums(self, code: Code) -> Memory:
        return shared_array(code, "sums", 16 * THREADS)

    def destination(self, row: Row, item: Value, output: Value) -> Memory:
        return self._sums(item.code) + item.times(self.components)

    def deliver(self, machine: Machine, totals: list[Value], y: Memory) -> None:
        y.store(0, joined(totals), aligned=True)

    def finish_pass(self, machine: Machine, row: Row, first_output: Memory) -> None:
        sums, size = self._sums(machine.code), self.width * self.components
        y = row.y + first_output.load().times(self.components)

        def add(position: Value, _: int) -> None:
            first, *others = (sums.load(position + share * size) for share in range(self.shares))
            machine.accumulate(y + position, sum(others, first))

        machine.sweep(size, add)


def cuda_kernel(node: Node) -> MapKernel:
    if blocks_read(node) >= WIDE_BLOCKS:
        return GridKernel(node)
    return DirectKernel.if_suitable(node) or BlockKernel(node)

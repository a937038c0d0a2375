"""The memory-table kernel as a CUDA thread block runs it, with its tables in shared memory."""

from icosa.backends.emitter.code import Memory, Value
from icosa.backends.emitter.machine import Machine
from icosa.backends.emitter.maps import AddConstant, Row, blocks_read
from icosa.backends.emitter.nvptx import THREADS, shared_array
from icosa.backends.emitter.packed import COSETS, Locate, PackedKernel, coset_coordinates, multiples
from icosa.ir.graph import Node
from icosa.ir.types import Array

WIDE_BLOCKS = 1 << 15  # a map with fewer takes one block less time than a launch
_TABLE_BYTES = 33_408  # two tasks
_MULTIPLES, _PLANE_WORDS = 9, 128  # a plane holds one multiple of every input component of two tasks
SLAB, MOST_SHARES = THREADS, 4


def _look_up(nibbles: Array, index: Value) -> Value:
    """One of 16 small numbers, read from a 64-bit constant, which is quicker than from memory."""
    packed = sum(int(nibble) << (4 * position) for position, nibble in enumerate(nibbles))
    return (index.code.constant(packed, 64) >> (index << 2)).resized(32) & 15


class BlockKernel(PackedKernel):
    """A thread builds one coset of one table, and then serves one output. Sixteen tables span the 32 banks."""

    slots = 16

    def __init__(self, node: Node, _: int = 1) -> None:
        wide = blocks_read(node) >= WIDE_BLOCKS
        super().__init__(node, SLAB if wide else None, 1 if wide else 2, skewed=True)
        assert 4 * self.scratch_size <= _TABLE_BYTES
        self.scratch_size = 0
        while self.shares < MOST_SHARES and 2 * self.shares * self.together * self.width <= THREADS:
            self.shares *= 2

    def tables(self, machine: Machine, row: Row) -> Memory:
        return shared_array(machine.code, "tables", _TABLE_BYTES)

    def build_tables(self, machine: Machine, constant: AddConstant, locate: Locate) -> None:
        """Scales each input once, so that a coset is the sum of four reads."""
        code = machine.code
        planes = shared_array(code, "multiples", 4 * _MULTIPLES * _PLANE_WORDS)

        def scale(item: Value, _: int) -> None:
            x, _table = locate(item >> 2)
            for plane, value in enumerate(multiples(x.load(item & 3))):
                planes.store(item + plane * _PLANE_WORDS, value)

        def build(item: Value, _: int) -> None:
            coset, slot = (item >> 4) & (COSETS - 1), ((item >> 8) << 4) | (item & 15)
            places = (_look_up(column, coset).times(_PLANE_WORDS) + (slot << 2) for column in coset_coordinates().T)
            blocks = [planes.load(place, 4, aligned=True) for place in places]
            _x, table = locate(slot)
            scaled = [[block.lane(c) for c in range(4)] for block in blocks]
            self.store_coset(scaled, table + coset.times(4 * self.strides[0]))

        machine.sweep(self.together * self.slots * 4, scale, 1)
        machine.barrier()
        machine.sweep(self.together * self.slots * COSETS, build, 1)

    def add_task(self, machine: Machine, *operands: Memory | Value) -> None:
        self.add_terms(machine, *operands)  # type: ignore[arg-type]

"""The memory-table kernel as a CUDA thread block runs it, with its tables in shared memory."""

from icosa.backends.emitter.code import Memory, Value
from icosa.backends.emitter.machine import Machine
from icosa.backends.emitter.maps import AddConstant, Row, blocks_read
from icosa.backends.emitter.nvptx import THREADS, shared_array
from icosa.backends.emitter.packed import COSETS, Locate, PackedKernel, coset_words
from icosa.ir.graph import Node

WIDE_BLOCKS = 1 << 15  # a map with fewer takes one block less time than a launch
_TABLE_BYTES = 33_408  # two tasks


class BlockKernel(PackedKernel):
    """A thread builds one coset of one table, and then serves one output. Sixteen tables span the 32 banks."""

    slots = 16

    def __init__(self, node: Node, _: int = 1) -> None:
        wide = blocks_read(node) >= WIDE_BLOCKS
        super().__init__(node, THREADS if wide else None, 1 if wide else 2, skewed=True)
        assert 4 * self.scratch_size <= _TABLE_BYTES
        self.scratch_size = 0

    def tables(self, machine: Machine, row: Row) -> Memory:
        return shared_array(machine.code, "tables", _TABLE_BYTES)

    def build_tables(self, machine: Machine, constant: AddConstant, locate: Locate) -> None:
        def build(item: Value, _: int) -> None:
            coset = item >> 4 & COSETS - 1
            x, table = locate(item >> 8 << 4 | item & 15)
            word = constant(coset_words()).load(coset)
            block = x.load(0, 4, aligned=True)
            self.store_coset([block.lane(c) for c in range(4)], word, table + coset.times(4 * self.strides[0]))

        machine.sweep(self.together * self.slots * COSETS, build)

    def add_task(self, machine: Machine, *operands: Memory | Value) -> None:
        self.add_terms(machine, *operands)  # type: ignore[arg-type]

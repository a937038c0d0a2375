"""What the icosian map kernels share, and the scalar one, which serves portable CPUs and CUDA threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from icosa.backends.emitter.code import Memory, Value, Variable
from icosa.backends.emitter.machine import Machine
from icosa.ir import kernel
from icosa.ir.graph import Node
from icosa.ir.types import Array

AddConstant = Callable[[Array], Memory]


def bit_fields(*fields: tuple[Array, int]) -> Array:
    """Packs (values, width) pairs, from the lowest bit."""
    packed, shift = np.zeros(fields[0][0].shape, np.uint32), 0
    for values, width in fields:
        packed |= values.astype(np.uint32) << shift
        shift += width
    return packed


def negated_components(axis: Array) -> Array:
    """Bit c says that component c of the product with this axis is a negated table entry."""
    masks = ((kernel.COMPONENT_SIGNS < 0) << np.arange(4)[:, None]).sum(0).astype(np.uint8)
    return np.asarray(masks[axis & 3])


class MapKernel(ABC):
    """One map on one target. It lays out the weights, and computes one row at a time."""

    row_size: int  # the words that a row's result takes
    places: Array  # where in those each output lies
    scratch_size: int

    def __init__(self, node: Node) -> None:
        x, codes, route = node.inputs
        self.static = node.attributes["route"] == "static"
        self.components: int = node.attributes["components"]
        self.blocks, self.fan_in, self.codes = x.shape[1] // 4, route.shape[1], codes.array
        self.route = route.array if self.static else np.arange(self.fan_in)[None]

    def terms_of(
        self, machine: Machine, constant: AddConstant, route: Memory, words: Array, stride: int
    ) -> Callable[[Value], AbstractContextManager[tuple[Value, Value]]]:
        """A loop over the words of one output, each with the number of its input block times `stride`."""
        outputs, choices = words.shape
        # Threads read adjacent words together; one thread reads its output's words in turn.
        across, along = (1, outputs) if machine.threads > 1 else (choices, 1)
        weights = constant(words.T if machine.threads > 1 else words)
        blocks = constant((self.route * stride).astype(np.int32))
        route_starts = constant((np.arange(outputs) // (outputs // len(self.route)) * self.fan_in).astype(np.int32))

        @contextmanager
        def terms(j: Value) -> Iterator[tuple[Value, Value]]:
            own, offsets, cursor = weights + j.times(across), blocks + route_starts.load(j), Variable(j & 0)
            with machine.code.loop(self.fan_in) as k:
                yield own.load(cursor.advance(along) if self.static else route.load(k).times(along)), offsets.load(k)

        return terms

    @abstractmethod
    def emit(
        self, machine: Machine, constant: AddConstant, x: Memory, route: Memory, y: Memory, scratch: Memory
    ) -> None:
        """`route` holds the row's choices if the route is dynamic."""


class ScalarKernel(MapKernel):
    """A table for every input block, then an output at a time, each with four sums."""

    _TABLE = kernel.TABLE_SIZE + 2  # an odd number of words, so that threads building tables use different banks

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.row_size = len(self.codes) * self.components
        self.places = np.arange(self.row_size)
        self.scratch_size = self.blocks * self._TABLE // 2

    def _build_table(self, x: Memory, table: Memory) -> None:
        scaled = [kernel.scalings(x.load(component)) for component in range(4)]
        for entry, terms in enumerate(kernel.table_terms()):
            total = x.code.constant(0)
            for kind, component, sign in terms:
                total = total + scaled[component][kind] if sign > 0 else total - scaled[component][kind]
            table.store(entry, total.resized(16))

    def emit(
        self, machine: Machine, constant: AddConstant, x: Memory, route: Memory, y: Memory, scratch: Memory
    ) -> None:
        code, tables = machine.code, scratch.of(16)
        machine.sweep(self.blocks, lambda k, _: self._build_table(x + (k << 2), tables + k.times(self._TABLE)), 1)
        machine.barrier()

        first, second, negative, opposed, m, shift = kernel.decode(self.codes)
        signs = negated_components(first), negated_components(second) ^ 15 * opposed
        words = bit_fields((first, 6), (second, 6), (shift, 4), (m, 2), (negative, 1), (signs[0], 4), (signs[1], 4))
        read_terms = self.terms_of(machine, constant, route, words, self._TABLE)

        def output(j: Value, _: int) -> None:
            sums = [Variable(code.constant(0)) for _ in range(self.components)]
            with read_terms(j) as (word, offset):
                table = tables + offset
                for c, total in enumerate(sums):
                    v1, v2 = (table.load((word >> 6 * g) & 63 ^ c).resized(32) for g in range(2))
                    v1, v2 = (word.has_bit(bit + c).choose(-v, v) for bit, v in ((19, v1), (23, v2)))
                    term = (v1 << 2) + v2 >> (word >> 12 & 15)
                    term = word.has_bit(18).choose(-term, term)
                    total.advance(
                        (term << 2) + word.has_bit(17).choose(term << 1, 0) + word.has_bit(16).choose(term, 0)
                    )
            for c, total in enumerate(sums):
                y.store(j.times(self.components) + c, total.value)

        machine.sweep(len(words), output, 1)

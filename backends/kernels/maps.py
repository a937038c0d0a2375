"""What the map kernels share: their interface, and the regrouping of outputs that read the same inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from icosa.backends.codegen.code import Memory, Value
from icosa.backends.codegen.machine import Machine
from icosa.geometry.icosian.alphabet import ZERO_BLOCK
from icosa.ir.graph import Node
from icosa.ir.types import Array

type AddConstant = Callable[[Array], Memory]
BIAS = 1 << 15  # that keeps the lower of two 16-bit sums in a word from borrowing


@dataclass(frozen=True)
class Row:
    """Where one row's operands lie. `route` holds its choices if the route is dynamic."""

    x: Memory
    route: Memory
    y: Memory
    scratch: Memory


def blocks_read(node: Node) -> int:
    """By one call of a map."""
    return node.shape[0] * node.inputs[1].shape[0] * node.inputs[2].shape[1]


def bit_fields(*fields: tuple[Array, int]) -> Array:
    """Packs (values, width) pairs, from the lowest bit."""
    packed, shift = np.zeros(fields[0][0].shape, np.uint32), 0
    for values, width in fields:
        packed |= values.astype(np.uint32) << shift
        shift += width
    return packed


def with_mantissas(every: Value, halves: Value, quarters: Value) -> Value:
    """Three sums stand for the mantissa: of every term, and of those with each of its bits."""
    return ((every << 1) + halves << 1) + quarters


def _unions(route: Array, count: int) -> list[Array]:
    return [np.unique(route[start : start + count]) for start in range(0, len(route), count)]


def _merged(codes: Array, route: Array, count: int) -> tuple[Array, Array]:
    """Joins each `count` groups into one that reads all their inputs, with zero blocks where an output does not."""
    width, unions = len(codes) // len(route), _unions(route, count)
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


class MapKernel(ABC):
    """One map on one target. It lays out the weights, and computes one row at a time."""

    accumulates: ClassVar[bool] = False  # whether the result must start at zero
    scratch_size = 0  # words
    parts = 1  # that a row can be computed in, by different threads

    def __init__(self, node: Node) -> None:
        x, codes, route = node.inputs
        self.static = node.attributes["route"] == "static"
        self.components: int = node.attributes["components"]
        self.blocks, self.fan_in, self.codes = x.shape[1] // 4, route.shape[1], codes.array
        self.route = route.array if self.static else np.arange(self.fan_in)[None]
        self.outputs, self.rows, self.work = len(self.codes), node.shape[0], blocks_read(node)
        self.row_size = node.shape[1]  # the words that a row's result takes
        self.places = np.arange(self.row_size)  # where in those each output lies

    @property
    def width(self) -> int:
        """The outputs in a group."""
        return len(self.codes) // len(self.route)

    def merge_groups(self, lanes: int, table_cost: int) -> None:
        """Narrow groups are joined while that saves work. Building a table costs as much as `table_cost` blocks."""

        def cost(count: int) -> int:
            unions = _unions(self.route, count)
            return len(unions) * max(map(len, unions)) * (table_cost + -(-count * self.width // lanes) * lanes)

        most = min(len(self.route), 4 * max(lanes, table_cost) // self.width)
        counts = {max(min(most, lanes // self.width), 1), *(1 << bits for bits in range(most.bit_length()))}
        if (count := min(sorted(counts), key=cost) if most > 1 else 1) > 1:
            self.codes, self.route = _merged(self.codes, self.route, count)

    def split_groups(self, slabs: int, width: int, run: int) -> None:
        """Makes each group `slabs` groups of `width` outputs, with whole runs of inputs. Spare blocks are zero."""
        spare, old = -self.route.shape[1] % run, self.width
        padding = (0, 0), (0, slabs * width - old), (0, spare * self.static)
        grouped = np.pad(self.codes.reshape(len(self.route), old, -1), padding, constant_values=ZERO_BLOCK)
        self.codes = grouped.reshape(-1, grouped.shape[2])
        self.route = np.pad(self.route, ((0, 0), (0, spare)), constant_values=self.blocks).repeat(slabs, 0)
        self.row_size = len(self.codes) * self.components
        block = np.arange(self.outputs) // old * slabs * width + np.arange(self.outputs) % old
        self.places = (block[:, None] * self.components + np.arange(self.components)).ravel()

    @abstractmethod
    def emit(self, machine: Machine, constant: AddConstant, row: Row, part: Value | None = None) -> None:
        """Computes the row, or one of its `parts`."""

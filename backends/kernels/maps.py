"""What the map kernels share: their interface, and the regrouping of outputs that read the same inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from icosa.backends.codegen.code import Memory, Value
from icosa.backends.codegen.machine import Machine
from icosa.ir.encodings import ENCODINGS
from icosa.ir.graph import Node
from icosa.ir.types import Array

type AddConstant = Callable[[Array], Memory]
BIAS = 1 << 15  # added to the lower of two 16-bit sums in a word, so that it never borrows from the upper


def divided_up(count: int, size: int) -> int:
    """`count / size`, rounded up."""
    return -(-count // size)


def rounded_up(count: int, multiple: int) -> int:
    return divided_up(count, multiple) * multiple


@dataclass(frozen=True)
class Row:
    """The addresses of one row's input, route and result. `route` is used only if the route is dynamic."""

    x: Memory
    route: Memory
    y: Memory


@dataclass(frozen=True)
class Tile:
    """The rows that a kernel computes together: at least one, and at most its `tile_rows`. They are evenly spaced."""

    rows: Sequence[Row]
    scratch: Memory
    part: Value | None = None  # which of the kernel's `parts` to compute, if not all of them
    count: Value | None = None  # if `tile_rows` is above 1, any number of rows, of which `rows` gives the first two


def blocks_read(node: Node) -> int:
    """Weight blocks read in one call of a map, over all of its rows."""
    return node.shape[0] * node.weights.shape[0] * node.route.shape[1]


def bit_fields(*fields: tuple[Array, int]) -> Array:
    """Packs (values, width) pairs, from the lowest bit."""
    packed, shift = np.zeros(fields[0][0].shape, np.uint32), 0
    for values, width in fields:
        packed |= values.astype(np.uint32) << shift
        shift += width
    return packed


def _unions(route: Array, count: int) -> list[Array]:
    """For each `count` adjacent groups, the inputs that any of them reads."""
    return [np.unique(route[start : start + count]) for start in range(0, len(route), count)]


def _merged(codes: Array, route: Array, count: int, zero_block: int) -> tuple[Array, Array]:
    """Joins each `count` groups into one that reads all their inputs, with zero blocks where an output does not."""
    width, unions = len(codes) // len(route), _unions(route, count)
    merged = np.full((len(unions) * count * width, max(map(len, unions))), zero_block, codes.dtype)
    routes = np.zeros((len(unions), merged.shape[1]), route.dtype)
    for number, union in enumerate(unions):
        routes[number, : len(union)] = union
        first = number * count * width
        rows, slots = np.nonzero(codes[first : first + count * width] != zero_block)
        rows += first
        merged[rows, union.searchsorted(route[rows // width, slots])] = codes[rows, slots]
    fits = np.count_nonzero(merged != zero_block) == np.count_nonzero(codes != zero_block)
    return (merged, routes) if fits else (codes, route)  # blocks collide if an output reads one input twice


class MapKernel(ABC):
    """One map on one target. It lays out the weights, and emits the code for a tile of rows.

    A group is a run of adjacent outputs that read the same inputs. `route[g]` lists the input blocks of group g, and
    `codes[j, k]` is the weight of output j for the k-th of its group's.
    """

    accumulates: ClassVar[bool] = False  # whether the result must start at zero
    scratch_size = 0  # words of working memory for one tile
    tile_rows = 1  # the most rows that it wants in a tile
    parts = 1  # how many threads can share one row

    def __init__(self, node: Node) -> None:
        self.static = node.attributes["route"] == "static"
        self.components: int = node.attributes["components"]  # 4 for a quaternion map, and 1 for a real one
        self.blocks = node.inputs[0].shape[1] // 4  # in a row of input
        self.fan_in = node.route.shape[1]
        encoding = ENCODINGS[node.weights.dtype]
        self.codes, self.alphabet, self.zero_block = node.weights.array, encoding.alphabet, encoding.zero_block
        self.unbiased = any(product.unbiased for product in encoding.products.values() if product.op == node.op)
        self.kind = f"{node.op}_{node.attributes['route']}_{self.components}"  # maps of one kind can share code
        self.route = node.route.array if self.static else np.arange(self.fan_in)[None]
        self.outputs, self.rows, self.work = len(self.codes), node.shape[0], blocks_read(node)
        self.row_size = node.shape[1]  # the words that a row's result takes, with padding
        self.places = np.arange(self.row_size)  # where in those words each of the map's results lies

    @property
    @abstractmethod
    def weight_bytes(self) -> int:
        """The size of the weights that it can read, in its own layout. It must not need them packed."""

    @property
    def width(self) -> int:
        """The outputs in a group."""
        return len(self.codes) // len(self.route)

    def merge_groups(self, lanes: int, table_cost: int) -> None:
        """Joins narrow groups where that saves work. Building a table costs as much as `table_cost` blocks."""

        def cost(count: int) -> int:
            unions = _unions(self.route, count)
            return len(unions) * max(map(len, unions)) * (table_cost + rounded_up(count * self.width, lanes))

        most = min(len(self.route), 4 * max(lanes, table_cost) // self.width)
        counts = {max(min(most, lanes // self.width), 1), *(1 << bits for bits in range(most.bit_length()))}
        count = min(sorted(counts), key=cost) if most > 1 else 1
        if count > 1:
            self.codes, self.route = _merged(self.codes, self.route, count, self.zero_block)

    def split_groups(self, slabs: int, width: int, run: int) -> None:
        """Makes each group `slabs` groups of `width` outputs, with whole runs of inputs. Spare blocks are zero."""
        spare_inputs, old_width = -self.route.shape[1] % run, self.width
        padding = (0, 0), (0, slabs * width - old_width), (0, spare_inputs if self.static else 0)
        if np.any(padding):
            grouped = self.codes.reshape(len(self.route), old_width, -1)
            self.codes = np.pad(grouped, padding, constant_values=self.zero_block).reshape(
                len(grouped) * slabs * width, -1
            )
        self.route = np.pad(self.route, ((0, 0), (0, spare_inputs)), constant_values=self.blocks).repeat(slabs, 0)
        self.row_size = len(self.codes) * self.components
        group, within_group = np.divmod(np.arange(self.outputs), old_width)
        block = group * slabs * width + within_group
        self.places = (block[:, None] * self.components + np.arange(self.components)).ravel()

    @abstractmethod
    def emit(self, machine: Machine, constant: AddConstant, tile: Tile) -> None:
        """Emits the code that computes a tile. `constant` stores an array with the program, and gives its address."""

"""Each tensor of weights that is snapped, with the places that use it and what they allow."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.snap import Snap
from icosa.ir import encodings
from icosa.ir.graph import Node, Program
from icosa.ir.types import Array
from icosa.lowering.precision import Precisions
from icosa.quantise.weights import Encoded, Quantised
from icosa.rules.sheet import array_hash

_EXACT = 1e-5  # the relative error below which weights are on the pair alphabet already
_TRIAL_OUTPUTS = 4
_MOST_EXACT_PRODUCTS, _MOST_CLASSICAL_PRODUCTS = 1 << 16, 1 << 11
_LARGE_TABLE = 1 << 20  # weights
_MOST_COPIES = 1 << 14  # of input values in a row, that overlapping groups may gather for themselves


def _as_blocks(rows: Array) -> Array:
    """A table's rows as the weights of a real map, whose blocks are conjugated."""
    return icosians.conjugate(rows.reshape(len(rows), -1, 4))


@dataclass(frozen=True, eq=False)
class Site:
    """The weights of some maps, the rows of an embedding table, or both if a head is tied to the table."""

    maps: list[Node]
    table: Node | None = None
    keeps_small_values: bool = False  # whether an output matters even when it is far smaller than the others
    reads_exact_values: bool = False  # whether the input is finer than a map's result, and so may span many octaves

    @property
    def weights(self) -> Node:
        if self.maps:
            return self.maps[0].weights
        assert self.table
        return self.table

    @property
    def array(self) -> Array:
        """The float weights, `[outputs, fan_in, 4]`. A large one is made anew for each read."""
        return self.weights.array if self.maps else _as_blocks(self.weights.array)

    @property
    def blocks(self) -> int:
        return self.weights.size // 4

    @property
    def fan_in(self) -> int:
        return self.blocks // self.weights.shape[0]

    @property
    def components(self) -> int:
        return int(self.maps[0].attributes["components"]) if self.maps else 1

    @property
    def input_blocks(self) -> int:
        return self.maps[0].inputs[0].shape[1] // 4 if self.maps else self.fan_in

    @property
    def place(self) -> str:
        return next((x.location.scope for x in self.maps), "") or self.weights.name

    @cached_property
    def is_static(self) -> bool:
        """Whether every map that has these weights reads the same blocks of rows of the same length."""
        return all(
            x.route.data is not None
            and np.array_equal(x.route.array, self.maps[0].route.array)
            and (x.inputs[0].shape[1], x.attributes["components"]) == (4 * self.input_blocks, self.components)
            for x in self.maps
        )

    @property
    def is_dynamic(self) -> bool:
        return all(x.route.data is None for x in self.maps)

    @cached_property
    def hash(self) -> str:
        return array_hash(self.array)

    @property
    def route(self) -> Array:
        """The static route, or else one group that lists every column of the weights."""
        return self.maps[0].route.array if self.maps and self.is_static else np.arange(self.fan_in)[None]

    @property
    def wants_groups_apart(self) -> bool:
        """Whether each group should scale its own inputs, so that a loud group cannot erase a quiet one."""
        affordable = self.route.size <= max(2 * self.input_blocks, _MOST_COPIES // 4)
        return self.keeps_small_values and self.reads_exact_values and len(self.route) > 1 and affordable

    @property
    def products(self) -> int:
        """The multiply-adds of one call."""
        return sum(4 * x.size * x.route.shape[1] for x in self.maps)

    @property
    def may_be_exact(self) -> bool:
        """Whether it is a real map that is small enough to serve as elementwise products."""
        return self.is_static and not self.table and self.components == 1 and self.products <= _MOST_EXACT_PRODUCTS

    @property
    def is_classical(self) -> bool:
        """Whether it is a tiny map from exact values straight to a result. Such a map's terms may all but cancel."""
        is_direct = self.reads_exact_values and self.keeps_small_values
        return is_direct and self.may_be_exact and self.products <= _MOST_CLASSICAL_PRODUCTS

    @cached_property
    def is_on_alphabet(self) -> bool:
        """Whether pairs hold the weights exactly, as after training with the snap. A few outputs are tried first."""
        weights = self.array
        parts = (weights[:_TRIAL_OUTPUTS], weights)
        return all(encodings.PAIR.snap(part, Snap()).error(part) <= _EXACT for part in parts)


def _large_tables(program: Program, precisions: Precisions) -> list[Node]:
    """The tables of whole blocks that are only ever read by rows, as embeddings."""

    def is_read_by_rows(table: Node) -> bool:
        return all(x in precisions.embeddings and x.attributes["axis"] == 0 for x in program.users[table])

    tables = dict.fromkeys(node.table for node in program.nodes if node in precisions.embeddings)
    large = (x for x in tables if x.size >= _LARGE_TABLE and len(x.shape) == 2 and x.shape[1] % 4 == 0)
    return list(filter(is_read_by_rows, large))


def _is_tied(head: Site, table: Node) -> bool:
    """Whether the site's maps multiply by the table's own rows. The first row is compared first."""
    rows, blocks = table.shape[0], table.shape[1] // 4
    if head.table or head.weights.shape != (rows, blocks, 4) or not head.is_static or head.components != 1:
        return False
    if head.input_blocks != blocks or not np.array_equal(head.route, np.arange(blocks)[None]):
        return False
    weights, values = head.array, table.array
    return all(np.array_equal(weights[part], _as_blocks(values[part])) for part in (slice(1), slice(None)))


def find_sites(program: Program, with_tables: bool = True) -> list[Site]:
    """The sites of a recognised program. A model whose maps are all on the alphabet keeps its tables in 16 bits."""
    precisions, users = Precisions(program), defaultdict[Node, list[Node]](list)
    for node in program.nodes:
        if node.op == "quaternion_map":
            users[node.weights].append(node)
    sites = [
        Site(
            maps,
            keeps_small_values=any(map(precisions.keeps_small_values, maps)),
            reads_exact_values=not all(precisions.is_noisy(x.inputs[0]) for x in maps),
        )
        for maps in users.values()
    ]
    tables = _large_tables(program, precisions) if with_tables else []
    for table in tables if tables and not all(site.is_on_alphabet for site in sites) else ():
        if head := next((site for site in sites if _is_tied(site, table)), None):
            sites[sites.index(head)] = replace(head, table=table)
        else:
            sites.insert(0, Site([], table))
    return sites


def by_node(site: Site, weights: Quantised) -> dict[Node, Quantised]:
    """The site's weights under each constant of the float program that they stand for."""
    nodes = {site.weights: weights} if site.maps else {}
    if site.table and isinstance(weights, Encoded):
        nodes[site.table] = replace(weights, is_table=True)
    return nodes

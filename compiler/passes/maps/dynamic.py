"""A product with weights that a run-time index gathers becomes a map with a dynamic route.

    before:  %chosen = take @w, %index     %y = matmul %x, %chosen
    after:   %y = quaternion_map %x, @w, %index {route = dynamic, ...}

A *slot* is one element of the index. Its value is a *choice*, which picks one row from each table of weights. A *cell*
is a place in those rows, laid end to end. The product is a map if every slot is used in the same way.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from icosa.ir import build
from icosa.ir.graph import CONST, Node, constant
from icosa.ir.types import Array, Share
from icosa.passes.linear.value import GatheredWeights
from icosa.passes.maps.blocks import BlockMatrix, hamilton_blocks, real_blocks
from icosa.passes.maps.building import EXACT_TERMS, Rewrite, make_map, read_positions
from icosa.passes.maps.stage import Stage
from icosa.passes.sparse_rows import Csr, row_lengths


class _Terms(NamedTuple):
    """The terms of the product. Each array has an element for each."""

    output: Array  # the row of the stage's matrix
    column: Array  # the column of the stage's matrix
    slot: Array
    signed_cell: Array  # the weight's cell, counted from 1, and negative where the term is subtracted


class _Layout(NamedTuple):
    """A regular product: the index has `rows` of `k` slots, and each slot meets `depth` inputs."""

    outputs: Array  # [rows, outputs]: the row of the stage's matrix
    columns: Array  # [rows, k, depth]: the column of the stage's matrix
    signed_cells: Array  # [outputs, depth]: the same for every slot


def _by_choice(read: Node) -> Array:
    """The table of a `take`, with the indexed axis first."""
    return np.moveaxis(read.table.array, read.attributes["axis"], 0)


def _find_terms(matrix: Csr, index: Node, reads: list[Node], gathered: GatheredWeights) -> _Terms | None:
    """Decodes the weight numbers in `matrix`. None if there is none, or one is not from `reads`."""
    entries = matrix.tocoo()
    numbers = np.abs(entries.data).astype(np.int64)
    slot = np.full_like(numbers, -1)
    cell = np.zeros_like(numbers)
    first_cell = 0
    for read in reads:
        position = numbers - gathered.starts[read]
        here = (position >= 0) & (position < read.size)
        # The read's result has the axes [outer, slot, inner].
        inner_size = math.prod(read.table.shape[read.attributes["axis"] + 1 :])
        leading, inner = np.divmod(position[here], inner_size)
        outer, slot[here] = np.divmod(leading, index.size)
        cell[here] = first_cell + outer * inner_size + inner
        first_cell += _by_choice(read)[0].size
    if not entries.nnz or slot.min() < 0:
        return None
    return _Terms(entries.row, entries.col, slot, np.sign(entries.data).astype(np.int64) * (cell + 1))


def _find_layout(matrix: Csr, terms: _Terms, slot_count: int) -> _Layout | None:
    """Each output must read all the slots of one row of the index, and treat each slot alike."""
    output_count = matrix.shape[0]
    terms_per_output = len(terms.slot) // output_count
    k = len(np.unique(terms.slot[terms.output == 0]))
    if not k or terms_per_output % k or slot_count % k:
        return None
    rows, depth = slot_count // k, terms_per_output // k
    if output_count % rows or (row_lengths(matrix) != terms_per_output).any():
        return None

    order = np.lexsort((terms.column, terms.slot, terms.output))
    first_slot = terms.slot[order][::terms_per_output]
    outputs_by_row = first_slot.argsort(kind="stable")

    def as_grid(values: Array) -> Array:
        """Arranges one value for each term as `[rows, outputs, k, depth]`."""
        by_output = values[order].reshape(output_count, k, depth)
        return by_output[outputs_by_row].reshape(rows, -1, k, depth)

    slots, columns, cells = as_grid(terms.slot), as_grid(terms.column), as_grid(terms.signed_cell)
    reads_own_slots = (slots == np.arange(slot_count).reshape(rows, 1, k, 1)).all()
    outputs_share_inputs = (columns == columns[:, :1]).all()
    slots_share_cells = (cells == cells[:1, :, :1]).all()
    if not (reads_own_slots and outputs_share_inputs and slots_share_cells):
        return None
    return _Layout(outputs_by_row.reshape(rows, -1), columns[:, 0], cells[0, :, 0])


def _pad_to_blocks(values: Array, fill: int) -> Array:
    """Pads the last of three axes to a multiple of four."""
    return np.pad(values, ((0, 0), (0, 0), (0, -values.shape[2] % 4)), constant_values=fill)


def _blocks_of_all_choices(tables: list[Array], signed_cells: Array, term_count: int) -> BlockMatrix | None:
    """The weights as blocks, with the choices side by side. None for real weights that are few enough to stay exact."""
    cells = np.hstack([table.reshape(len(table), -1) for table in tables])
    weights = cells[:, np.abs(signed_cells) - 1] * np.sign(signed_cells)  # [choices, outputs, depth]
    by_output = _pad_to_blocks(weights.swapaxes(0, 1), fill=0)
    matrix = sparse.csr_array(by_output.reshape(len(by_output), -1).astype(np.float32))
    if blocks := hamilton_blocks(matrix, adjacent_inputs=True):
        return blocks
    return real_blocks(matrix) if term_count > EXACT_TERMS else None


def _is_chosen(node: Node, choices: int) -> bool:
    """Whether `node` was itself picked at run time from that many parts of an activation, and at most scaled since."""
    while node.rearranges or node.op == "mul":
        node = max(node.inputs, key=lambda x: x.size) if node.op == "mul" else node.inputs[0]
    if node.op not in ("take", "take_along") or node.table.op == CONST:
        return False
    return bool(node.table.shape[node.attributes["axis"]] % choices == 0)


def dynamic_map(stage: Stage, matrix: Csr, index: Node, gathered: GatheredWeights) -> Rewrite | None:
    """`matrix` holds the numbers that `gathered` gave the weights. None leaves the product as it is."""
    reads = [read for read in gathered.starts if read.index is index]
    tables = [_by_choice(read) for read in reads]
    choices = len(tables[0])
    if any(len(table) != choices for table in tables):
        return None
    terms = _find_terms(matrix, index, reads, gathered)
    layout = _find_layout(matrix, terms, index.size) if terms else None
    if layout is None:
        return None
    rows, k, depth = layout.columns.shape
    term_count = k * depth
    blocks = _blocks_of_all_choices(tables, layout.signed_cells, term_count)
    if blocks is None:
        return None

    source = stage.linear.source
    available = choices * depth if _is_chosen(source, choices) else max(term_count, source.shape[-1])
    channels = Share(term_count, available)
    positions = _pad_to_blocks(stage.reads[0][layout.columns], fill=-1).reshape(rows, -1, 4)
    component_order = blocks.inputs[0]

    def apply(source: Node, index: Node) -> Node:
        if depth > 4:  # a choice spans several blocks, and the route must name each
            blocks_of_choice = np.arange(len(blocks.inputs)).reshape(choices, -1)
            index = build.take(constant(blocks_of_choice), index)
        x = read_positions(source, positions[..., component_order])
        weights = constant(blocks.dense_weights(), stage.linear.name)
        route = build.reshape(index, rows, -1)
        y = make_map(x, weights, route, components=blocks.components, channels=channels, terms=term_count, masked=False)
        return stage.result(y, layout.outputs[:, blocks.outputs])

    return Rewrite([source, index], apply)

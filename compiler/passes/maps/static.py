"""A stage with constant weights becomes a map with a fixed route, unless it is simple enough to stay exact.

before:  %y = matmul %x, @w
after:   %y = quaternion_map %x, @w, @w.route {route = static, ...}
or:      %products = mul %gathered, @w     %y = reduce_sum %products
"""

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, constant
from icosa.ir.types import Share
from icosa.passes.maps.blocks import BlockMatrix, hamilton_blocks, real_blocks
from icosa.passes.maps.building import EXACT_TERMS, Rewrite, make_map, read_positions
from icosa.passes.maps.stage import Stage
from icosa.passes.maps.top_k_mask import top_k_masked_map
from icosa.passes.sparse_rows import Csr, group_equal_rows, padded_rows, row_lengths, row_totals

_EXACT_TAPS = 128  # a filter over a single channel is not snapped, up to this many taps


def _only_averages(matrix: Csr) -> bool:
    """Whether the stage is a pool: all weights are equal, and most outputs read different inputs.

    A layer that is filled with one value is no pool, since its outputs all read the same inputs.
    """
    if np.ptp(matrix.data):
        return False
    signatures = np.stack([row_totals(matrix, matrix.indices, np.int64), row_lengths(matrix)], 1)
    distinct, _ = group_equal_rows(signatures)
    return bool(len(distinct) > matrix.shape[0] // 2)


def _exact_products(stage: Stage, matrix: Csr) -> Rewrite | None:
    """Keeps the weights exact, as elementwise products and a sum. With no matmul, the stage already has that form."""
    if not stage.linear.matmuls:
        return None
    columns = padded_rows(matrix.indices, matrix.indptr).T  # [terms, outputs]
    weights = padded_rows(matrix.data, matrix.indptr).T

    def apply(source: Node) -> Node:
        products = read_positions(source, stage.reads[:, columns]) * constant(weights, stage.linear.name)
        return stage.result(build.reduce_sum(products, [1]), np.arange(columns.shape[1]))

    return Rewrite([stage.linear.source], apply)


def _routed_map(stage: Stage, blocks: BlockMatrix, channels: Share, terms: int) -> Rewrite:
    """Sorts the outputs so that those which read the same input blocks are adjacent, and share a row of the route."""
    linear = stage.linear
    # The source is masked if it computed most of a full product, and some of its weights are zero.
    masked = linear.span > max(terms, EXACT_TERMS, len(stage.columns) // 2, channels.whole // 2)

    blocks_read = padded_rows(blocks.columns, blocks.starts)
    _, group = group_equal_rows(blocks_read)
    order = group.argsort(kind="stable")
    outputs_per_row = np.gcd.reduce(np.bincount(group))
    weights = constant(padded_rows(blocks.weights, blocks.starts)[order], linear.name)
    route = constant(blocks_read[order][::outputs_per_row], f"{linear.name}.route")
    positions = blocks.source_positions(stage.reads)
    outputs = blocks.outputs[order]
    components = blocks.components

    def apply(source: Node) -> Node:
        x = read_positions(source, positions)
        y = make_map(x, weights, route, components=components, channels=channels, terms=terms, masked=masked)
        return stage.result(y, outputs)

    return Rewrite([linear.source], apply)


def static_map(stage: Stage, matrix: Csr, exact_terms: int, scores_codebook: bool) -> Rewrite | None:
    """None leaves the stage as it is."""
    linear = stage.linear
    terms = int(row_lengths(matrix).max())
    stays_exact = terms <= exact_terms and (scores_codebook or linear.is_plain_sum)
    blocks = hamilton_blocks(matrix) if linear.span >= 4 and not stays_exact else None

    if blocks:
        starts = 4 * blocks.starts  # a block counts whole, even where a component is zero
        terms = int(np.diff(starts).max())
        channels = stage.channels(starts, blocks.inputs[blocks.columns].ravel())
    else:
        channels = stage.channels(matrix.indptr, matrix.indices) if terms > exact_terms else Share(1, 1)
        is_short_filter = channels.part <= 1 and terms <= _EXACT_TAPS
        if is_short_filter or _only_averages(matrix):
            return _exact_products(stage, matrix)
        blocks = real_blocks(matrix)
    return top_k_masked_map(stage, blocks) or _routed_map(stage, blocks, channels, terms)

"""Replaces each stage of weights with one map, recognised from its linear form and never from a name.

    before:  %rows = take %x, @order     %y = matmul %rows, @w      (or any other spelling)
    after:   %y = quaternion_map %x, @w, @w.route {route = static, fan_in = 32/128, ...}

A real stage with few terms, one channel or equal weights keeps its exact weights, as elementwise products. So does
a codebook, even one that has Hamilton blocks, as the icosians do.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from icosa.ir import build
from icosa.ir.graph import CONST, INPUT, Node, Program, ancestors, constant, evaluate, make
from icosa.ir.types import Array, Shape, Share
from icosa.passes.blocks import BlockMatrix, hamilton_blocks, padded, real_blocks
from icosa.passes.forms import classes
from icosa.passes.linear import Gathered, LinearValues
from icosa.passes.one_hot import lookups
from icosa.passes.searches import scoring_nodes
from icosa.passes.stage import Stage

EXACT_TERMS = 8  # a real stage with no more terms than this is not snapped
_EXACT_TAPS = 128  # nor is one that reads a single channel, up to this many taps
_MASK_OPS = 64  # the most that may build a mask from its scores
_SUMS = ("reduce_sum", "add", "sub", "concat")


class _Rewrite(NamedTuple):
    reads: list[Node]
    apply: Callable[..., Node]  # given the new nodes for `reads`


def _read(source: Node, positions: Array) -> Node:
    """Flat positions of `source`, where -1 is zero."""
    if positions.min() < 0:
        source = build.concat([build.reshape(source, -1), constant(np.zeros(1))], 0)
    return build.select_elements(source, positions % source.size)


def _block_positions(reads: Array, blocks: BlockMatrix) -> Array:
    """`[rows, blocks, 4]` positions in the source."""
    return np.hstack([reads, np.full((len(reads), blocks.inputs.size - reads.shape[1]), -1)])[:, blocks.inputs]


def _all_choices(blocks: BlockMatrix) -> Array:
    weights = np.zeros((len(blocks.outputs), len(blocks.inputs), 4), np.float32)
    weights[np.arange(len(weights)).repeat(np.diff(blocks.starts)), blocks.columns] = blocks.weights
    return weights


def _map(x: Node, weights: Node, route: Node, outputs: Array, channels: Share, terms: int, masked: bool) -> Node:
    components = outputs.shape[1]
    in_blocks = components == 4 and channels.part % 4 == channels.whole % 4 == 0 and channels.part > 4
    return make(
        "quaternion_map",
        build.reshape(x, x.shape[0], -1),
        weights,
        route,
        route="dynamic" if route.data is None else "static",
        fan_in=Share(channels.part // 4, channels.whole // 4) if in_blocks else channels,
        terms=terms,
        components=components,
        masked=int(masked),
    )


def _exact(stage: Stage, matrix: Any) -> _Rewrite:
    columns, weights = (padded(part, matrix.indptr).T for part in (matrix.indices, matrix.data))

    def apply(source: Node) -> Node:
        products = _read(source, stage.reads[:, columns]) * constant(weights, stage.linear.name)
        return stage.result(build.reduce_sum(products, [1]), np.arange(columns.shape[1]))

    return _Rewrite([stage.linear.source], apply)


def _top_k_kept(mask: Node, shape: Shape, positions: Array) -> Node | None:
    """The top-k whose blocks `mask` keeps, found by running the mask on trial scores, however it was built."""
    top = next((node for node in reversed(ancestors([mask], limit=_MASK_OPS)) if node.op == "top_k"), None)
    if top is None or (score := top.inputs[0]).size != positions.size // 4 or score.shape[-1] != positions.shape[1]:
        return None
    nodes = ancestors([mask], stop=[score], limit=_MASK_OPS)
    if len(nodes) >= _MASK_OPS or any(
        node.op == "opaque" or (node.data is None and not node.inputs) for node in nodes if node is not score
    ):
        return None
    values = evaluate(nodes, {score: np.random.default_rng(0).random((4, *score.shape))})
    kept = np.zeros((4, *positions.shape[:2]))
    np.put_along_axis(kept, values[top].reshape(4, len(positions), -1), 1, -1)
    found = [np.broadcast_to(sample, shape).ravel()[positions] for sample in values[mask]]
    return top if np.array_equal(found, np.broadcast_to(kept[..., None], (4, *positions.shape))) else None


def _top_k_mask(stage: Stage, blocks: BlockMatrix) -> _Rewrite | None:
    """A full map of `x * mask`, where the mask keeps the top k blocks of some score."""
    source, positions = stage.linear.source, _block_positions(stage.reads, blocks)
    if source.op == "select" and source.inputs[2].data is not None and not source.inputs[2].array.any():
        candidates = [source.inputs[:2]]
    else:
        candidates = [source.inputs, source.inputs[::-1]] if source.op == "mul" else []
    matches = [(x, top) for mask, x in candidates if (top := _top_k_kept(mask, source.shape, positions))]
    if not matches:
        return None
    x, top = matches[0]
    k = top.shape[-1]

    def apply(x: Node, top: Node) -> Node:
        route = build.reshape(top, -1, k)
        index = build.broadcast(build.reshape(route, -1, k, 1), (*route.shape, 4))
        chosen = make("take_along", _read(build.broadcast(x, source.shape), positions), index, axis=1)
        weights = constant(_all_choices(blocks), stage.linear.name)
        y = _map(chosen, weights, route, blocks.outputs, Share(4 * k, blocks.inputs.size), 4 * k, masked=True)
        return stage.result(y, blocks.outputs)

    return _Rewrite([x, top], apply)


def _only_averages(matrix: Any) -> bool:
    """Equal weights over inputs that differ from output to output. A layer filled with one value is not that."""
    if np.ptp(matrix.data):
        return False
    totals = np.add.reduceat(matrix.indices, matrix.indptr[:-1].clip(max=matrix.nnz - 1), dtype=np.int64)
    return bool(len(classes(np.stack([totals, np.diff(matrix.indptr)], 1))[0]) > matrix.shape[0] // 2)


def _static(stage: Stage, matrix: Any, exact_terms: int, scores: bool) -> _Rewrite | None:
    linear, starts, columns = stage.linear, matrix.indptr, matrix.indices
    no_map = (scores or (linear.only_signs and not linear.matmuls)) and np.diff(starts).max() <= exact_terms
    blocks = hamilton_blocks(matrix) if linear.span >= 4 and not no_map else None
    if blocks:  # a block counts whole, even where a component is zero
        starts, columns = 4 * blocks.starts, blocks.inputs[blocks.columns].ravel()
    terms = int(np.diff(starts).max())
    channels = stage.channels(starts, columns) if blocks or terms > exact_terms else Share(1, 1)
    if not blocks and ((channels.part <= 1 and terms <= _EXACT_TAPS) or _only_averages(matrix)):
        return _exact(stage, matrix) if linear.matmuls else None
    found = blocks or real_blocks(matrix)
    if rewrite := _top_k_mask(stage, found):
        return rewrite
    masked = terms < linear.span > max(EXACT_TERMS, stage.reads.shape[1] // 2, channels.whole // 2)
    route = padded(found.columns, found.starts)
    group = classes(route)[1]
    order = group.argsort(kind="stable")
    weights = constant(padded(found.weights, found.starts)[order], linear.name)
    routes = constant(route[order][:: np.gcd.reduce(np.bincount(group))], f"{linear.name}.route")

    positions, outputs = _block_positions(stage.reads, found), found.outputs[order]

    def apply(source: Node) -> Node:
        return stage.result(_map(_read(source, positions), weights, routes, outputs, channels, terms, masked), outputs)

    return _Rewrite([linear.source], apply)


def _is_chosen(node: Node, choices: int) -> bool:
    """Whether `node` was itself picked at run time from that many parts of an activation, and at most scaled since."""
    while node.rearranges or node.op == "mul":
        node = max(node.inputs[: 1 + (node.op == "mul")], key=lambda x: x.size)
    picks = node.op in ("take", "take_along") and node.inputs[0].op != CONST
    return picks and node.inputs[0].shape[node.attributes["axis"]] % choices == 0


def _dynamic(stage: Stage, matrix: Any, index: Node, gathered: Gathered) -> _Rewrite | None:
    """A product with gathered weights is a routed map if every slot of the index is used in the same way."""
    entries = matrix.tocoo()
    numbers = np.abs(entries.data).astype(np.int64)
    reads = [read for read in gathered.starts if read.inputs[1] is index]
    tables = [np.moveaxis(read.inputs[0].array, read.attributes["axis"], 0) for read in reads]
    slot, cell, choices, cells = np.full_like(numbers, -1), np.zeros_like(numbers), len(tables[0]), 0
    for read, table in zip(reads, tables, strict=True):
        position = numbers - gathered.starts[read]
        here = (position >= 0) & (position < read.size)
        inner = math.prod(read.inputs[0].shape[read.attributes["axis"] + 1 :])
        slot[here] = position[here] // inner % index.size
        cell[here] = cells + position[here] // (inner * index.size) * inner + position[here] % inner
        cells += table[0].size
    if not entries.nnz or slot.min() < 0 or any(len(table) != choices for table in tables):
        return None

    # Each output must read k whole slots of its own row, and each slot `depth` inputs.
    order = np.lexsort((entries.col, slot, entries.row))
    outputs, terms = entries.shape[0], entries.nnz // entries.shape[0]
    k = len(np.unique(slot[entries.row == 0]))
    if not k or terms % k or index.size % k or outputs % (index.size // k) or (np.diff(matrix.indptr) != terms).any():
        return None
    rows, depth = index.size // k, terms // k
    by_row = slot[order][::terms].argsort(kind="stable")
    slot, column, signed = (
        part[order].reshape(outputs, k, depth)[by_row].reshape(rows, -1, k, depth)
        for part in (slot, entries.col, np.sign(entries.data).astype(np.int64) * (cell + 1))
    )
    regular = (slot == np.arange(index.size).reshape(rows, 1, k, 1)) & (column == column[:, :1])
    if not (regular & (signed == signed[:1, :, :1])).all():
        return None

    table = np.hstack([table.reshape(choices, -1) for table in tables])
    spare = ((0, 0), (0, 0), (0, -depth % 4))
    real = np.pad((table[:, np.abs(signed[0, :, 0]) - 1] * np.sign(signed[0, :, 0])).swapaxes(0, 1), spare)
    every = sparse.csr_array(real.reshape(len(real), -1).astype(np.float32))
    blocks = hamilton_blocks(every, adjacent_inputs=True) or (real_blocks(every) if terms > EXACT_TERMS else None)
    if blocks is None:
        return None
    positions = np.pad(stage.reads[0][column[:, 0]], spare, constant_values=-1).reshape(rows, -1, 4)
    source = stage.linear.source
    channels = Share(terms, choices * depth if _is_chosen(source, choices) else max(terms, source.shape[-1]))

    def apply(source: Node, index: Node) -> Node:
        if depth > 4:
            index = build.take(constant(np.arange(len(blocks.inputs)).reshape(choices, -1)), index)
        x, weights = _read(source, positions[..., blocks.inputs[0]]), constant(_all_choices(blocks), stage.linear.name)
        y = _map(x, weights, build.reshape(index, rows, -1), blocks.outputs, channels, terms, masked=False)
        return stage.result(y, by_row.reshape(rows, -1)[:, blocks.outputs])

    return _Rewrite([stage.linear.source, index], apply)


def recognise(program: Program, exact_terms: int = EXACT_TERMS) -> Program:
    scoring, reads = scoring_nodes(program), lookups(program)
    values = LinearValues(program, scoring, reads)
    rewrites: dict[Node, _Rewrite] = {}
    needed = set(program.outputs.values())
    for node in reversed(program.nodes):
        if node in needed and node.op != INPUT:
            linear, rewrite = values.weighted.get(node), None
            sums = node.op in _SUMS and all(x.data is None for x in node.inputs)
            sums &= not (linear and node.op == "concat" and len(linear.matmuls) == 1)  # that only reorders one product
            if node in reads:
                rewrite = _Rewrite(reads[node].reads, reads[node].apply)
            elif linear and (node.op == "matmul" or sums) and (linear.matmuls or linear.span > min(3, exact_terms)):
                stage, matrix = Stage.of(linear)
                if linear.index:
                    rewrite = _dynamic(stage, matrix, linear.index, values.gathered)
                else:
                    rewrite = _static(stage, matrix, exact_terms, node in scoring)
            if rewrite:
                rewrites[node] = rewrite
            needed.update(rewrite.reads if rewrite else node.inputs)

    def replace(node: Node, _: list[Node], new: Mapping[Node, Node]) -> Node | None:
        return rewrites[node].apply(*(new[x] for x in rewrites[node].reads)) if node in rewrites else None

    return program.rewrite("recognise", replace)

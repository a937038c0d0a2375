"""Replaces each stage of weights with one map, recognised from its linear form and never from a name.

    before:  %rows = take %x, @order     %y = matmul %rows, @w      (or any other spelling)
    after:   %y = quaternion_map %x, @w, @w.route {route = static, fan_in = 32/128, ...}

A real stage with few terms, one channel or equal weights keeps its exact weights, as elementwise products.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from icosa.ir import build
from icosa.ir.graph import INPUT, Node, Program, ancestors, constant, evaluate, make
from icosa.ir.types import Array, Shape, Share
from icosa.passes.blocks import BlockMatrix, hamilton_blocks, padded, real_blocks
from icosa.passes.linear import Form, Gathered, LinearForms, classes, shifted_rows

EXACT_TERMS = 8  # a real stage with no more terms than this is not snapped
_STAGE_ENDS = ("matmul", "reduce_sum", "add", "sub", "concat")


class _Rewrite(NamedTuple):
    reads: list[Node]
    apply: Callable[..., Node]  # given the new nodes for `reads`


@dataclass(frozen=True)
class _Stage:
    """A form as one matrix, applied to every row of its source."""

    form: Form
    matrix: Any  # [outputs, inputs]
    reads: Array  # [rows, inputs]: flat positions in the source
    row: Array  # for each element of the result, its row
    output: Array  # and its output

    @staticmethod
    def of(form: Form) -> "_Stage":
        pattern, base = form.pattern.ravel(), form.base.ravel()
        first, output = classes(pattern[:, None])
        start = np.full(len(first), base.max())
        np.minimum.at(start, output, base)
        rows, row = np.unique(base - start[output], return_inverse=True)
        if form.index or len(rows) * len(first) != len(classes(np.stack([pattern, base], 1))[0]):
            first, output = classes(np.stack([pattern, base], 1))  # no grid of rows: treat it all as one
            start, rows, row = base[first], np.zeros(1, np.int64), np.zeros_like(output)
        matrix = shifted_rows(form.matrix, pattern[first], start)
        matrix.eliminate_zeros()
        used = np.bincount(matrix.indices, minlength=1) > 0
        used[0] |= not matrix.nnz
        compact = (matrix.data, (used.cumsum() - 1)[matrix.indices], matrix.indptr)
        matrix = sparse.csr_array(compact, shape=(len(first), used.sum()))
        shape = form.base.shape
        return _Stage(form, matrix, rows[:, None] + np.flatnonzero(used), row.reshape(shape), output.reshape(shape))

    def channels(self, matrix: Any) -> Share:
        """The most channels that an output reads. Axes along which rows differ (batch, time, space) are ignored."""
        for shape in filter(None, (self.form.source.shape, self.form.unflattened)):
            across_rows, in_row = (np.unravel_index(part, shape) for part in (self.reads[:, 0], self.reads[0]))
            if axes := [axis for axis in range(len(shape)) if np.ptp(in_row[axis]) and not np.ptp(across_rows[axis])]:
                break
        else:
            return Share(1, 1)
        sizes = [shape[axis] for axis in axes]
        channel = np.ravel_multi_index([in_row[axis] for axis in axes], sizes)
        reads = sparse.csr_array((np.ones(matrix.nnz, bool), channel[matrix.indices], matrix.indptr.copy()))
        reads.sum_duplicates()
        return Share(int(np.diff(reads.indptr).max()), math.prod(sizes))

    def result(self, y: Node, outputs: Array) -> Node:
        """Puts the map's rows, whose columns are the matrix rows `outputs`, in the shape that the source had."""
        return build.select_elements(y, self.row * outputs.size + outputs.ravel().argsort()[self.output])


def _read(source: Node, positions: Array) -> Node:
    """Flat positions of `source`, where -1 is zero."""
    if positions.min() < 0:
        source = build.concat([build.reshape(source, -1), constant(np.zeros(1))], 0)
    return build.select_elements(source, positions % source.size)


def _block_positions(reads: Array, blocks: BlockMatrix) -> Array:
    """`[rows, blocks, 4]` positions in the source."""
    return np.pad(reads, ((0, 0), (0, blocks.inputs.size - reads.shape[1])), constant_values=-1)[:, blocks.inputs]


def _all_choices(blocks: BlockMatrix) -> Array:
    weights = np.zeros((len(blocks.outputs), len(blocks.inputs), 4), np.float32)
    weights[np.arange(len(weights)).repeat(np.diff(blocks.starts)), blocks.columns] = blocks.weights
    return weights


def _map(x: Node, weights: Node, route: Node, blocks: BlockMatrix, channels: Share, terms: int, masked: bool) -> Node:
    components = blocks.outputs.shape[1]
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


def _exact(stage: _Stage) -> _Rewrite:
    columns, weights = (padded(part, stage.matrix.indptr).T for part in (stage.matrix.indices, stage.matrix.data))

    def apply(source: Node) -> Node:
        products = _read(source, stage.reads[:, columns]) * constant(weights, stage.form.name)
        return stage.result(build.reduce_sum(products, [1]), np.arange(columns.shape[1]))

    return _Rewrite([stage.form.source], apply)


def _top_k_kept(mask: Node, shape: Shape, positions: Array) -> Node | None:
    """The top-k whose blocks `mask` keeps, found by running the mask on trial scores, however it was built."""
    top = next((node for node in reversed(ancestors([mask])) if node.op == "top_k"), None)
    if top is None or (score := top.inputs[0]).size != positions.size // 4 or score.shape[-1] != positions.shape[1]:
        return None
    nodes = ancestors([mask], stop=[score])
    if any(node.op == "opaque" or (node.data is None and not node.inputs) for node in nodes if node is not score):
        return None
    values = evaluate(nodes, {score: np.random.default_rng(0).random((4, *score.shape))})
    kept = np.zeros((4, *positions.shape[:2]))
    np.put_along_axis(kept, values[top].reshape(4, len(positions), -1), 1, -1)
    found = [np.broadcast_to(sample, shape).ravel()[positions] for sample in values[mask]]
    return top if np.array_equal(found, np.broadcast_to(kept[..., None], (4, *positions.shape))) else None


def _top_k_mask(stage: _Stage, blocks: BlockMatrix) -> _Rewrite | None:
    """A full map of `x * mask`, where the mask keeps the top k blocks of some score."""
    source, positions = stage.form.source, _block_positions(stage.reads, blocks)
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
        weights = constant(_all_choices(blocks), stage.form.name)
        y = _map(chosen, weights, route, blocks, Share(4 * k, blocks.inputs.size), 4 * k, masked=True)
        return stage.result(y, blocks.outputs)

    return _Rewrite([x, top], apply)


def _static(stage: _Stage) -> _Rewrite | None:
    form, support = stage.form, stage.matrix
    terms = int(np.diff(support.indptr).max())
    blocks = hamilton_blocks(support) if form.span >= 4 else None
    if blocks:  # a block counts whole, even where a component is zero
        whole = (np.ones(4 * len(blocks.columns), bool), blocks.inputs[blocks.columns].ravel(), 4 * blocks.starts)
        support, terms = sparse.csr_array(whole), 4 * int(np.diff(blocks.starts).max())
    channels = stage.channels(support)
    if not blocks and (terms <= EXACT_TERMS or channels.part == 1 or not np.ptp(support.data)):
        return _exact(stage) if form.has_matmul else None
    found = blocks or real_blocks(stage.matrix)
    if rewrite := _top_k_mask(stage, found):
        return rewrite
    masked = terms < form.span > max(EXACT_TERMS, stage.reads.shape[1] // 2, channels.whole // 2)
    route = padded(found.columns, found.starts)
    group = classes(route)[1]
    order = group.argsort(kind="stable")
    weights = constant(padded(found.weights, found.starts)[order], form.name)
    routes = constant(route[order][:: np.gcd.reduce(np.bincount(group))], f"{form.name}.route")

    def apply(source: Node) -> Node:
        y = _map(_read(source, _block_positions(stage.reads, found)), weights, routes, found, channels, terms, masked)
        return stage.result(y, found.outputs[order])

    return _Rewrite([form.source], apply)


def _dynamic(stage: _Stage, index: Node, gathered: Gathered) -> _Rewrite | None:
    """A product with gathered weights is a routed map if every slot of the index is used in the same way."""
    entries = stage.matrix.tocoo()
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
    if (
        not k
        or terms % k
        or index.size % k
        or outputs % (index.size // k)
        or (np.diff(stage.matrix.indptr) != terms).any()
    ):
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
    matrix = sparse.csr_array(real.reshape(len(real), -1).astype(np.float32))
    blocks = hamilton_blocks(matrix, adjacent_inputs=True) or (real_blocks(matrix) if terms > EXACT_TERMS else None)
    if blocks is None:
        return None
    positions = np.pad(stage.reads[0][column[:, 0]], spare, constant_values=-1).reshape(rows, -1, 4)
    channels = Share(terms, choices * depth)

    def apply(source: Node, index: Node) -> Node:
        if depth > 4:
            index = build.take(constant(np.arange(len(blocks.inputs)).reshape(choices, -1)), index)
        x, weights = _read(source, positions[..., blocks.inputs[0]]), constant(_all_choices(blocks), stage.form.name)
        y = _map(x, weights, build.reshape(index, rows, -1), blocks, channels, terms, masked=False)
        return stage.result(y, by_row.reshape(rows, -1)[:, blocks.outputs])

    return _Rewrite([stage.form.source, index], apply)


def recognise(program: Program) -> Program:
    forms = LinearForms(program)
    rewrites: dict[Node, _Rewrite] = {}
    needed = set(program.outputs.values())
    for node in reversed(program.nodes):
        if node in needed and node.op != INPUT:
            form, rewrite = forms.weighted.get(node), None
            if form and node.op in _STAGE_ENDS:
                stage = _Stage.of(form)
                rewrite = _dynamic(stage, form.index, forms.gathered) if form.index else _static(stage)
            if rewrite:
                rewrites[node] = rewrite
            needed.update(rewrite.reads if rewrite else node.inputs)

    def replace(node: Node, _: list[Node], new: Mapping[Node, Node]) -> Node | None:
        return rewrites[node].apply(*(new[x] for x in rewrites[node].reads)) if node in rewrites else None

    return program.rewrite("recognise", replace)

"""A full map of an input that is masked to its top k blocks becomes a map that reads only those blocks.

before:  %top = top_k %scores    %mask = ...    %kept = mul %x, %mask    %y = matmul %kept, @w
after:   %chosen = take_along %x, %top          %y = quaternion_map %chosen, @w, %top {route = dynamic, ...}
"""

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, constant, evaluate, make
from icosa.ir.types import Array, Shape, Share
from icosa.passes.maps.blocks import BlockMatrix
from icosa.passes.maps.building import Rewrite, make_map, read_positions
from icosa.passes.maps.stage import Stage
from icosa.passes.trials import nearest_top_k, ops_between

_MASK_OPS = 64  # the most ops that may build a mask from its scores
_TRIALS = 4  # sets of random scores that a mask is tried on


def _mask_candidates(node: Node) -> list[tuple[Node, Node]]:
    """Each way to read `node` as a mask and the value that it masks."""
    if node.op == "mul":
        first, second = node.inputs
        return [(first, second), (second, first)]
    if node.op == "select":
        condition, kept, otherwise = node.inputs
        if otherwise.data is not None and not otherwise.array.any():
            return [(condition, kept)]
    return []


def may_be_masked(node: Node) -> bool:
    """Whether `node` is a product or a select with something that a top-k has just gone into."""
    return any(nearest_top_k(mask, _MASK_OPS) for mask, _ in _mask_candidates(node))


def _top_k_behind(mask: Node, shape: Shape, positions: Array) -> Node | None:
    """The top-k whose blocks `mask` keeps, found by running the mask on random scores, however it was built.

    `positions` is `[rows, blocks, 4]`: where each block lies in the mask, once that is broadcast to `shape`.
    """
    rows, blocks, _ = positions.shape
    top = nearest_top_k(mask, _MASK_OPS)
    if top is None:
        return None
    scores = top.inputs[0]
    if scores.size != rows * blocks or scores.shape[-1] != blocks:
        return None
    nodes = ops_between(scores, mask, _MASK_OPS)
    if nodes is None:
        return None

    values = evaluate(nodes, {scores: np.random.default_rng(0).random((_TRIALS, *scores.shape))})
    kept = np.zeros((_TRIALS, rows, blocks))
    np.put_along_axis(kept, values[top].reshape(_TRIALS, rows, -1), 1, axis=-1)
    expected = np.broadcast_to(kept[..., None], (_TRIALS, *positions.shape))
    found = [np.broadcast_to(trial, shape).ravel()[positions] for trial in values[mask]]
    return top if np.array_equal(found, expected) else None


def _rewrite(stage: Stage, blocks: BlockMatrix, positions: Array, unmasked: Node, top: Node) -> Rewrite:
    k = top.shape[-1]
    channels = Share(4 * k, blocks.inputs.size)

    def apply(x: Node, top: Node) -> Node:
        route = build.reshape(top, -1, k)
        index = build.broadcast(build.reshape(route, -1, k, 1), (*route.shape, 4))
        all_blocks = read_positions(build.broadcast(x, stage.linear.source.shape), positions)
        chosen = make("take_along", all_blocks, index, axis=1)
        weights = constant(blocks.dense_weights(), stage.linear.name)
        y = make_map(chosen, weights, route, components=blocks.components, channels=channels, terms=4 * k, masked=True)
        return stage.result(y, blocks.outputs)

    return Rewrite([unmasked, top], apply)


def top_k_masked_map(stage: Stage, blocks: BlockMatrix) -> Rewrite | None:
    """None if the stage's source is not masked by a top-k."""
    source = stage.linear.source
    for mask, unmasked in _mask_candidates(source):
        positions = blocks.source_positions(stage.reads)
        if top := _top_k_behind(mask, source.shape, positions):
            return _rewrite(stage, blocks, positions, unmasked, top)
    return None

"""Converters for tree ensembles, in the two layouts that `ai.onnx.ml` has had."""

from dataclasses import dataclass, replace

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError
from icosa.frontend.forests import Forest
from icosa.frontend.onnx_ml import (
    best_class,
    both_signs,
    class_labels,
    converts_ml,
    feature_rows,
    floats,
    label_of,
    numbers,
    transformed,
)
from icosa.ir import build
from icosa.ir.graph import Node, constant
from icosa.ir.types import F32, Array, Type

# The newer layout gives these by their positions.
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(len(_MODES))
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
# They tell a runtime how to order nodes, and where a NaN goes. Serving refuses a NaN.
_WITHOUT_EFFECT = "nodes_hitrates", "nodes_hitrates_as_tensor", "nodes_missing_value_tracks_true"


@dataclass(frozen=True)
class _Ensemble:
    """Splits are numbered from 0, and leaf n is `~n`."""

    roots: Array
    features: Array
    thresholds: Array
    modes: Array
    branches: Array  # [splits, 2]: the node if the test holds, and the node if it fails
    scores: Array  # [leaves, targets], with NaN where a leaf gives a target nothing

    def with_ordered_tests(self) -> _Ensemble:
        """Replaces each test of equality by two of order. An equal feature is not above the value, nor below it."""
        equal = np.flatnonzero(np.isin(self.modes, (_EQ, _NEQ)))
        second = np.where(self.modes[equal, None] == _EQ, self.branches[equal], self.branches[equal, ::-1])
        modes, branches = self.modes.copy(), self.branches.copy()
        modes[equal] = _LEQ
        branches[equal] = np.stack([len(modes) + np.arange(len(equal)), second[:, 1]], 1)
        return replace(
            self,
            features=np.concatenate([self.features, self.features[equal]]),
            thresholds=np.concatenate([self.thresholds, self.thresholds[equal]]),
            modes=np.concatenate([modes, np.full(len(equal), _GTE)]),
            branches=np.concatenate([branches, second]),
        )

    def forest(self, leaf_numbers: Array) -> Forest:
        """The trees, with every test as `<=`, and leaf n as `leaf_numbers[n]`."""
        trees = self.with_ordered_tests()

        def numbered(nodes: Array) -> Array:
            return np.where(nodes < 0, len(trees.features) + leaf_numbers[np.maximum(~nodes, 0)], nodes)

        with np.errstate(over="ignore"):
            below = np.nextafter(trees.thresholds, np.float32(-np.inf))
        thresholds = np.where(np.isin(trees.modes, (_LT, _GTE)), below, trees.thresholds)
        children = np.where(np.isin(trees.modes, (_GTE, _GT))[:, None], trees.branches[:, ::-1], trees.branches)
        return Forest(numbered(trees.roots), trees.features, thresholds, numbered(children))

    def tree_of_each_leaf(self) -> Array | None:
        """The position of each leaf's tree, or -1 if none reaches it. None if two trees share a node."""
        owners = np.full(len(self.features) + len(self.scores), -1)  # the leaves are at its end, in reverse
        nodes, trees = self.roots, np.arange(len(self.roots))
        while nodes.size:
            is_new = owners[nodes] < 0
            owners[nodes[is_new]] = trees[is_new]
            if (owners[nodes] != trees).any():
                return None
            splits = np.unique(nodes[is_new & (nodes >= 0)])
            nodes, trees = self.branches[splits].ravel(), owners[splits].repeat(2)
        return owners[::-1][: len(self.scores)]

    def trees_by_target(self) -> Array | None:
        """`[targets, trees]`, if each tree scores one target and every target has as many, as in boosting."""
        owners, (count, targets) = self.tree_of_each_leaf(), (len(self.roots), self.scores.shape[1])
        if owners is None or count % targets:
            return None
        leaves, scored = np.nonzero(~np.isnan(self.scores) & (owners >= 0)[:, None])
        pairs = np.unique(np.stack([scored, owners[leaves]], 1), axis=0)
        is_even = np.array_equal(pairs[:, 0], np.arange(targets).repeat(count // targets))
        return pairs[:, 1].reshape(targets, -1) if is_even and len(np.unique(pairs[:, 1])) == count else None


def _leaf_scores(trees: _Ensemble, x: Node, scores: Array) -> Node:
    """The row of `scores` for the leaf that each tree reaches. Leaves with equal scores share a row."""
    distinct, leaf_numbers = np.unique(scores, axis=0, return_inverse=True)
    return build.take(constant(distinct, "trees.scores"), trees.forest(leaf_numbers).leaves(x))


def _aggregated(trees: _Ensemble, x: Node, aggregate: str) -> Node:
    """`[rows, targets]`. A target that no leaf scores is 0."""
    if aggregate not in _AGGREGATES:
        raise ValueError(f"there is no aggregate_function {aggregate!r}")
    rows, scores = x.shape[0], trees.scores
    if aggregate in ("MIN", "MAX"):
        sign = 1 if aggregate == "MAX" else -1
        best = build.reduce_max(_leaf_scores(trees, x, np.where(np.isnan(scores), -np.inf, scores * sign)), [1])
        return build.reshape(build.select(best > -np.inf, best * sign, 0), rows, -1)
    if (groups := trees.trees_by_target()) is not None:
        each = _leaf_scores(replace(trees, roots=trees.roots[groups.ravel()]), x, np.nansum(scores, 1, keepdims=True))
        total = build.reduce_sum(build.reshape(each, rows, *groups.shape), [2])
    else:
        total = build.reduce_sum(_leaf_scores(trees, x, np.where(np.isnan(scores), 0, scores)), [1])
    total = build.reshape(total, rows, -1)
    return total / len(trees.roots) if aggregate == "AVERAGE" else total


def _integers(call: Call, name: str) -> Array:
    return numbers(call, name).astype(np.int64)


def _score_table(count: int, targets: int, leaves: Array, scored: Array, weights: Array) -> Array:
    """Sums the weights that each leaf gives each target."""
    if not ((scored >= 0) & (scored < targets)).all():
        raise ValueError(f"a leaf scores a target that is not among its {targets}")
    table = np.full(Type(F32, (count, targets)).shape, np.nan, np.float32)
    table[leaves, scored] = 0
    np.add.at(table, (leaves, scored), weights)
    return table


def _listed_ensemble(call: Call, prefix: str, targets: int, scored: Array) -> _Ensemble:
    """Reads the older layout: one list of all nodes, each named by its tree and a number within it."""
    call.ignore(*_WITHOUT_EFFECT)
    names, kinds = np.unique(np.array(call.get("nodes_modes"), str), return_inverse=True)
    if unknown := set(names.tolist()) - (set(_MODES) - {"BRANCH_MEMBER"}):
        raise UnsupportedError(f"the mode {min(unknown)}")
    modes = np.array([_MODES.index(name) for name in names])[kinds]
    is_split, trees = modes != _LEAF, _integers(call, "nodes_treeids")
    renumbered = np.where(is_split, is_split.cumsum() - 1, -(~is_split).cumsum())
    keys = (trees << 32) + _integers(call, "nodes_nodeids")
    order = keys.argsort()

    def find(tree: Array, node: Array) -> Array:
        wanted = (tree << 32) + node
        found = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        if (keys[found] != wanted).any():
            raise ValueError("it names a node that its tree does not have")
        return np.asarray(renumbered[found])

    sides = [find(trees[is_split], _integers(call, f"nodes_{side}nodeids")[is_split]) for side in ("true", "false")]
    leaves = ~find(_integers(call, f"{prefix}_treeids"), _integers(call, f"{prefix}_nodeids"))
    weights, at_leaf = floats(call, f"{prefix}_weights"), leaves >= 0  # a split's own weights are never read
    return _Ensemble(
        roots=renumbered[np.sort(np.unique(trees, return_index=True)[1])],
        features=_integers(call, "nodes_featureids")[is_split],
        thresholds=floats(call, "nodes_values")[is_split],
        modes=modes[is_split],
        branches=np.stack(sides, 1),
        scores=_score_table(int((~is_split).sum()), targets, leaves[at_leaf], scored[at_leaf], weights[at_leaf]),
    )


def _with_base(scores: Node, base: Array) -> Node:
    return scores + constant(base, "base_values") if base.any() else scores


@converts_ml("TreeEnsembleRegressor")
def _regressor(call: Call) -> Node:
    trees = _listed_ensemble(call, "target", call.get("n_targets"), _integers(call, "target_ids"))
    scores = _aggregated(trees, feature_rows(call), call.get("aggregate_function", "SUM"))
    return _regression(call, _with_base(scores, floats(call, "base_values")), call.get("post_transform", "NONE"))


def _regression(call: Call, scores: Node, transform: str) -> Node:
    """ONNX Runtime leaves a lone score as it is, unless the transform is PROBIT."""
    return transformed(call, scores, transform) if scores.shape[1] > 1 or transform == "PROBIT" else scores


def _binary(call: Call, labels: Array, score: Node, transform: str) -> list[Node]:
    """The label and both classes' scores, from that of the second: a probability, unless a weight is negative."""
    if transform not in ("NONE", "LOGISTIC"):
        raise UnsupportedError(f"{transform} of one score", reads=[score])
    if transform == "NONE" and (floats(call, "class_weights") >= 0).all():
        return [label_of(call, labels, score > 0.5), build.concat([1 - score, score], 1)]
    return [label_of(call, labels, score > 0), transformed(call, both_signs(score), transform)]


@converts_ml("TreeEnsembleClassifier")
def _classifier(call: Call) -> list[Node]:
    labels, scored, base = class_labels(call), _integers(call, "class_ids"), floats(call, "base_values")
    transform, has_one_score = call.get("post_transform", "NONE"), len(labels) == 2 and len(np.unique(scored)) == 1
    trees = _listed_ensemble(call, "class", *((1, np.zeros_like(scored)) if has_one_score else (len(labels), scored)))
    scores = _aggregated(trees, feature_rows(call), "SUM")
    if has_one_score and base.size > 1:
        raise UnsupportedError("two base values for one score", reads=[scores])
    scores = _with_base(scores, base)
    if has_one_score:
        return _binary(call, labels, scores, transform)
    return [label_of(call, labels, best_class(scores)), transformed(call, scores, transform)]


def _with_equalities(trees: _Ensemble, members: Array) -> _Ensemble:
    """Replaces each test of membership by a chain that tests one member at a time. NaN ends each set of `members`."""
    features, thresholds, modes = trees.features.tolist(), trees.thresholds.tolist(), trees.modes.tolist()
    branches, sets = trees.branches.tolist(), np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    for split, values in zip(np.flatnonzero(trees.modes == _MEMBER), sets, strict=False):
        first, *others = values[~np.isnan(values)]
        thresholds[split], modes[split] = first, _EQ
        for value in others:
            features.append(features[split])
            thresholds.append(value)
            modes.append(_EQ)
            branches.append(list(branches[split]))
            branches[split][1] = len(branches) - 1
    return _Ensemble(
        trees.roots, np.array(features), np.float32(thresholds), np.array(modes), np.array(branches), trees.scores
    )


@converts_ml("TreeEnsemble")
def _ensemble(call: Call) -> Node:
    """Reads the newer layout, which lists splits and leaves apart."""
    call.ignore(*_WITHOUT_EFFECT)
    weights, sides = floats(call, "leaf_weights"), []
    for side in ("true", "false"):
        nodes = _integers(call, f"nodes_{side}nodeids")
        sides.append(np.where(_integers(call, f"nodes_{side}leafs"), ~nodes, nodes))
    targets = call.get("n_targets"), np.arange(len(weights)), _integers(call, "leaf_targetids")
    trees = _Ensemble(
        roots=_integers(call, "tree_roots"),
        features=_integers(call, "nodes_featureids"),
        thresholds=numbers(call, "nodes_splits").astype(np.float32),
        modes=_integers(call, "nodes_modes"),
        branches=np.stack(sides, 1),
        scores=_score_table(len(weights), *targets, weights),
    )
    trees = _with_equalities(trees, numbers(call, "membership_values"))
    if not np.isin(trees.modes, range(_MEMBER)).all():
        raise ValueError("a node has an unknown mode, or no set of members")
    scores = _aggregated(trees, feature_rows(call), _AGGREGATES[call.get("aggregate_function", 1)])
    return _regression(call, scores, _TRANSFORMS[call.get("post_transform", 0)])

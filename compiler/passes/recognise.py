"""Replaces each stage of weights with one map, recognised from its linear form and never from a name.

    before:  %rows = take %x, @order     %y = matmul %rows, @w      (or any other spelling)
    after:   %y = quaternion_map %x, @w, @w.route {route = static, fan_in = 32/128, ...}

A real stage with few terms, one channel or equal weights keeps its exact weights, as elementwise products. So does
a codebook, even one that has Hamilton blocks, as the icosians do.
"""

from collections.abc import Mapping

from icosa.ir.graph import INPUT, Node, Program
from icosa.passes.linear.analysis import LinearValues
from icosa.passes.linear.value import Linear
from icosa.passes.maps.building import EXACT_TERMS, Rewrite
from icosa.passes.maps.dense import dense_map
from icosa.passes.maps.dynamic import dynamic_map
from icosa.passes.maps.stage import Stage
from icosa.passes.maps.static import static_map
from icosa.passes.one_hot import lookups
from icosa.passes.searches import scoring_nodes

_JOINING_OPS = ("reduce_sum", "add", "sub", "concat")


def _ends_stage(node: Node, linear: Linear, exact_terms: int) -> bool:
    """Whether `node` completes a stage of weights that is large enough to examine."""
    if not linear.matmuls and linear.span <= min(3, exact_terms):
        return False
    if node.op == "concat" and len(linear.matmuls) == 1:  # it only reorders one product
        return False
    joins_variables = node.op in _JOINING_OPS and all(x.data is None for x in node.inputs)
    return node.op == "matmul" or joins_variables


def _find_rewrites(program: Program, exact_terms: int) -> dict[Node, Rewrite]:
    """Works back from the outputs, so that each stage is taken whole and the nodes inside it are skipped."""
    scoring = scoring_nodes(program)
    one_hot_reads = lookups(program)
    values = LinearValues(program, scoring, one_hot_reads)

    def rewrite_of(node: Node) -> Rewrite | None:
        if lookup := one_hot_reads.get(node):
            return Rewrite(lookup.reads, lookup.apply)
        linear = values.weighted.get(node)
        if not linear or not _ends_stage(node, linear, exact_terms):
            return None
        if dense := dense_map(node, linear, exact_terms):
            return dense
        stage, matrix = Stage.of(linear)
        if linear.index:
            return dynamic_map(stage, matrix, linear.index, values.gathered)
        return static_map(stage, matrix, exact_terms, scores_codebook=node in scoring)

    rewrites = {}
    needed = set(program.outputs.values())
    for node in reversed(program.nodes):
        if node not in needed or node.op == INPUT:
            continue
        if rewrite := rewrite_of(node):
            rewrites[node] = rewrite
            needed.update(rewrite.reads)
        else:
            needed.update(node.inputs)
    return rewrites


def recognise(program: Program, exact_terms: int = EXACT_TERMS) -> Program:
    """A real stage whose outputs have at most `exact_terms` terms does not become a map."""
    rewrites = _find_rewrites(program, exact_terms)

    def replace(node: Node, _: list[Node], new: Mapping[Node, Node]) -> Node | None:
        rewrite = rewrites.get(node)
        return rewrite.apply(*(new[x] for x in rewrite.reads)) if rewrite else None

    return program.rewrite("recognise", replace)

"""Respells a few float ops in the forms that the lowering serves best."""

from collections.abc import Mapping

from icosa.ir import build
from icosa.ir.chains import chain_sources
from icosa.ir.graph import Node, Program
from icosa.ir.ops.contraction import MOST_TERMS
from icosa.ir.types import F32
from icosa.passes.writes import as_write, untransposed_write

_FEWEST_TERMS = _FEWEST_COLUMNS = 8  # of a contraction: a smaller product is faster element by element


def _is_contraction(product: Node) -> bool:
    (_, rows, columns), terms = product.shape, product.inputs[0].shape[2]
    return product.dtype == F32 and _FEWEST_TERMS <= terms <= MOST_TERMS and max(rows, columns) >= _FEWEST_COLUMNS


def _elementwise_product(a: Node, b: Node) -> Node:
    groups, rows, terms = a.shape
    columns = build.reshape(build.transpose(b, 0, 2, 1), groups, 1, -1, terms)
    products = build.reshape(a, groups, rows, 1, terms) * columns
    return build.reshape(build.reduce_sum(products, [3]), groups, rows, -1)


def prepare(program: Program) -> Program:
    """A quotient becomes a product, so that the reciprocal can join the chain before it."""
    sources = chain_sources(program)

    def rule(node: Node, operands: list[Node], _: Mapping[Node, Node]) -> Node | None:
        if node.op == "div" and node not in sources and operands[1].data is None:
            return operands[0] * (1 / operands[1])
        if node.op == "matmul" and not _is_contraction(node):
            return _elementwise_product(*operands)
        if node.op == "update" and operands[0].op == "transpose":
            table, rows, start = operands
            return untransposed_write(table, rows, start, node.attributes["axis"])
        return as_write(*operands) if node.op == "select" else None

    return program.rewrite(program.stage, rule)

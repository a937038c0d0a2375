"""Emits the two products of attention (ir/ops/attention.py) group by group, over the first places of a cache."""

from icosa.backends.codegen import key_scores, value_sums
from icosa.backends.codegen.cache_operands import Operands
from icosa.backends.codegen.machine import Machine
from icosa.ir.graph import Node

_KERNELS = {"key_scores": key_scores, "value_sum": value_sums}


def scratch_size(node: Node) -> int:
    return int(_KERNELS[node.op].scratch_size(node))


def emit_product(machine: Machine, node: Node, operands: Operands) -> None:
    """`operands` are the whole tensors, and their heads are counted through all the groups."""
    kernel, (groups, heads, _) = _KERNELS[node.op], node.shape
    with machine.code.loop(groups) as group:
        tensors = zip((operands.left, operands.cache, operands.result), (*node.inputs, node), strict=True)
        left, cache, result = (memory + group.times(x.size // groups) for memory, x in tensors)
        first = (operands.first_head - group.times(heads)).maximum(0)
        stop = (operands.stop_head - group.times(heads)).minimum(heads)
        own = Operands(left, cache, result, operands.scratch, operands.count, first, stop)
        with machine.code.when(first < stop):
            (kernel.on_one_thread if machine.threads == 1 else kernel.on_many_threads)(machine, node, own)

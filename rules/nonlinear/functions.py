"""D23 and D25 on functions: normalised exponentials and banned activations. They run before constants are folded."""

from collections.abc import Hashable, Iterator
from itertools import islice

import numpy as np

from icosa.ir.graph import Node, Program
from icosa.ir.types import F32, Array
from icosa.rules.findings import Finding
from icosa.rules.nonlinear import fitting, integer_softmax, packed_tables, softmax
from icosa.rules.nonlinear.exponentials import Exponentials
from icosa.rules.nonlinear.one_input import Chains, is_affine, is_compound
from icosa.rules.sums import shift_add
from icosa.rules.sums.elements import is_table_read

_BANNED_OPS = {"sigmoid": "a sigmoid", "tanh": "a tanh", "softplus": "a softplus", "erf": fitting.ERF}
_TABLE_ENTRIES = 16  # a shorter table is not judged
_SLOPE_ERROR = 0.02  # by which a slope may differ from its step, since a curvature term makes up the rest
_CHAINS = 4  # the most inputs that are tried for a spelled-out activation


def _tabulated(entries: Array, tolerance: float) -> str | None:
    if entries.dtype.kind == "i" and (name := packed_tables.function(entries, tolerance)):
        return name
    orders = entries, np.roll(entries, len(entries) // 2)  # the second is for signed indices
    return next(filter(None, (fitting.tabulated_function(order, tolerance) for order in orders)), None)


def _reads_slopes(program: Program, read: Node) -> bool:
    """Whether its table only holds the steps of another that the same index reads, as for interpolation."""
    slopes = read.inputs[0].array.ravel()
    others = (x.inputs[0] for x in program.users[read.inputs[1]] if is_table_read(x) and x is not read)
    steps = (np.diff(x.array.ravel()) for x in others if x.size == len(slopes))
    return any(np.abs(step - slopes[:-1]).max() <= _SLOPE_ERROR * np.abs(slopes).max() for step in steps)


def tables(program: Program, tolerance: float) -> dict[Node, str]:
    """Each read of a table by a run-time index, if the table follows a known function."""
    found, verdicts = {}, dict[bytes, str | None]()
    for node in program.nodes:
        table = node.inputs[0] if node.op in ("take", "take_along") and not node.rearranges else None
        while table and table.op == "broadcast":
            table = table.inputs[0]
        if table and table.data is not None and _TABLE_ENTRIES <= table.size == max(table.shape):
            if (key := table.array.tobytes()) not in verdicts:
                verdicts[key] = _tabulated(table.array.ravel(), tolerance)
            if (name := verdicts[key]) and not (is_table_read(node) and _reads_slopes(program, node)):
                found[node] = name
    return found


def banned_activations(
    program: Program, chains: Chains, tabulated: dict[Node, str], tolerance: float
) -> Iterator[Finding]:
    reported: set[Node] = set()
    verdicts: dict[Hashable, str | None] = {}

    def spelled_out(end: Node) -> str | None:
        """Tries each earlier value as the input. Scales and shifts on either side are left to the fit."""
        if end.dtype != F32 or is_affine(end) or not chains.may_curve(end):
            return None
        for chain in islice(chains.ending_at(end), _CHAINS):
            if not reported.isdisjoint(chain.nodes):
                return None
            if is_compound(chain):
                if (key := chain.signature) not in verdicts:
                    verdicts[key] = fitting.banned_function(chain, tolerance)
                if verdicts[key]:
                    return verdicts[key]
        return None

    for node in program.nodes:
        has_cap = node.op == "attention" and node.inputs[4].array.any()
        name = _BANNED_OPS.get("tanh" if has_cap else node.op) or spelled_out(node)
        if tabulated.get(node) in (*fitting.BANNED, fitting.ERF):
            name = f"{tabulated[node]}, from a table"
        if name:
            reported.add(node)
            if not any(x in reported and x.location == node.location for x in node.inputs):
                yield Finding("banned-activation", f"it computes {name}", (node.location,))


def findings(program: Program, tolerance: float) -> Iterator[Finding]:
    chains, tabulated = Chains(program), tables(program, tolerance)
    exponential_tables = {node for node, name in tabulated.items() if name == fitting.EXPONENTIAL}
    if not shift_add.is_compiled(program):  # there a value is a mantissa, and evaluating it would mislead
        yield from softmax.findings(program, chains, Exponentials(chains, exponential_tables, tolerance))
    for node in program.nodes:
        if node.op in ("attention", "value_sum"):
            yield Finding("softmax", "attention weighs its values by a softmax", (node.location,))
    yield from integer_softmax.findings(program, exponential_tables)
    yield from banned_activations(program, chains, tabulated, tolerance)

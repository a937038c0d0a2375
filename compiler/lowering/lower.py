"""Lowers float IR to the served program, and records each place where the two differ in kind."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from icosa.geometry.snap import SnappedMap
from icosa.ir import build, ports
from icosa.ir.chains import Chain, chain_sources
from icosa.ir.errors import IcosaError
from icosa.ir.graph import CONST, INPUT, Node, Program, ancestors, at, constant, make, placeholder
from icosa.ir.ops import magnitude
from icosa.ir.types import F32, I32, LIMIT, Type
from icosa.ir.verify import SERVED
from icosa.lowering import obstacles, scaled, tables
from icosa.lowering.maps import lower_map
from icosa.lowering.scaled import Scaled
from icosa.passes.searches import scoring_nodes
from icosa.passes.simplify import simplify

CLAMPED = ".clamped."
TABLE_BITS = 15  # of the magnitude of an embedding's entries, and of a codebook's
_FUNCTIONS = frozenset({"sqrt", "exp", "log", "tanh", "sigmoid", "softplus", "erf", "sin", "cos", "atan", "asinh"})


@dataclass
class Lowered:
    program: Program = field(init=False)
    gaps: list[dict[str, Any]] = field(default_factory=list)


def _needs_table(node: Node) -> bool:
    return node.op in _FUNCTIONS or node.op == "pow" or (node.op == "div" and node.inputs[1].data is None)


def _prepare(program: Program) -> Program:
    """Spells quotients and matrix products elementwise, so that a reciprocal can join the chain before it."""
    sources = chain_sources(program)

    def rule(node: Node, operands: list[Node], _: Mapping[Node, Node]) -> Node | None:
        if node.op == "div" and node not in sources:
            return operands[0] * (1 / operands[1])
        if node.op == "matmul":
            a, b = operands[0], build.transpose(operands[1], 0, 2, 1)
            products = build.reshape(a, *a.shape[:2], 1, -1) * build.reshape(b, b.shape[0], 1, *b.shape[1:])
            return build.reshape(build.reduce_sum(products, [3]), *node.shape)
        return None

    return program.rewrite(program.stage, rule)


def _feedback(program: Program) -> set[Node]:
    """The nodes on a path from a state to its own next value."""
    found: set[Node] = set()
    for state, following in program.states.items():
        reached = {state}
        for node in ancestors([following]):
            if not reached.isdisjoint(node.inputs):
                reached.add(node)
        found |= reached
    return found


class _Lowering:
    def __init__(self, program: Program, snaps: Mapping[Node, SnappedMap], activations: str) -> None:
        self.program, self.snaps, self.activations, self.result = program, snaps, activations, Lowered()
        self.floats: dict[Node, Scaled] = {}
        self.integers: dict[Node, Node] = {}
        self.inputs: list[Node] = []
        self.saturated: dict[str, Node] = {}
        self.fitted: dict[Hashable, tables.Table | None] = {}
        self.feedback, self.sources = _feedback(program), chain_sources(program)
        self.scoring = scoring_nodes(program)

    def run(self, count_each: bool) -> Lowered:
        for node in self.program.nodes:
            if node not in self.sources:
                for operand in node.inputs:
                    self.lower_chain(operand)
                self.lower(node, None)
        outputs = {}
        for name, node in self.program.outputs.items():
            self.lower_chain(node)
            with at(node.location):
                outputs.update(self.output(name, node))
        if self.saturated:
            count = placeholder(ports.SATURATED, Type(I32, ()), (0, LIMIT))
            self.inputs.append(count)
            outputs[f"next_{count.name}"] = reduce(
                lambda a, b: build.minimum(a + b, LIMIT), self.saturated.values(), count
            )
        outputs |= self.saturated if count_each else {}
        self.result.program = simplify(Program(SERVED, tuple(self.inputs), outputs), SERVED)
        return self.result

    def lower(self, node: Node, chain: Chain | None) -> None:
        with at(node.location):
            self.define(node, self.tabulated(chain) if chain else self.lowered(node))

    def lower_chain(self, end: Node) -> None:
        """Lowers the end of a one-input chain when it is first read: as one table if that is needed and fits."""
        needed, plan = {end}, []
        for node in reversed(Chain(self.sources[end], end).nodes if end in self.sources else []):
            if node in needed and node not in self.floats and node not in self.integers:
                chain = Chain(self.sources[node], node)
                whole = node.dtype == F32 and any(map(_needs_table, chain.nodes)) and self.table(chain)
                plan.append((node, chain if whole else None))
                needed.update(() if whole else node.inputs)
        for node, tabulated in reversed(plan):
            self.lower(node, tabulated)

    def table(self, chain: Chain) -> tables.Table | None:
        signed = self.floats[chain.source].m.bounds[0] < 0
        if (key := (signed, chain.signature)) not in self.fitted:
            self.fitted[key] = tables.fit(chain, signed, lone_op=sum(bool(x.inputs) for x in chain.nodes) == 1)
        return self.fitted[key]

    def define(self, node: Node, value: Scaled | Node) -> None:
        if isinstance(value, Node):
            self.integers[node] = value
        elif value.m.shape == node.shape:
            self.floats[node] = value
        else:
            self.floats[node] = Scaled(build.broadcast(value.m, node.shape), value.e, value.slack)

    def record(self, kind: str, node: Node, what: str, error: float | None = None) -> None:
        measured = {} if error is None else {"error": float(f"{error:.3g}")}
        self.result.gaps.append({"kind": kind, "what": what, "where": str(node.location), **measured})

    def count(self, flags: Node) -> None:
        """Of the gap that was recorded last."""
        total = build.reshape(build.reduce_sum(flags, range(len(flags.shape))))
        self.saturated[f"{CLAMPED}{len(self.result.gaps) - 1}"] = total

    def clamped(self, x: Node, low: int, high: int, node: Node, what: str) -> Node:
        inside = build.clamp(x, low, high)
        if inside is not x:
            self.record("clamp", node, f"{what} is kept from {low} to {high}")
            self.count(1 - make("equal", inside, x))
        return inside

    def index(self, node: Node, size: int) -> Node:
        index = self.integers[node.inputs[-1]]
        if index.bounds[0] < 0:
            index = build.select(index < 0, index + size, index)
        return self.clamped(index, 0, size - 1, node, "an index")

    def tabulated(self, chain: Chain) -> Scaled:
        x, table = self.floats[chain.source], self.table(chain)
        assert table is not None
        ops = "+".join(dict.fromkeys(node.op for node in chain.nodes if _needs_table(node)))
        y, beyond = tables.look_up(table, x, f"table.{ops.replace('+', '_')}")
        domain = f", for inputs below 2^{table.low + table.rows - 1}" if beyond else ""
        self.record("table", chain.end, f"a chain with {ops}{domain}", table.error)
        if beyond:
            self.count(beyond)
        return y

    def lowered(self, node: Node) -> Scaled | Node:
        if node.op == INPUT:
            return self.input(node)
        if node.op == CONST:
            return self.constant(node)
        if node.op == "quaternion_map":
            return self.map(node)
        if node.op in ("take", "take_along"):
            return self.read(node)
        if node.inputs[-1].dtype == F32:
            return self.float_op(node, *(self.floats[x] for x in node.inputs if x.dtype == F32))
        return self.integer_op(node, *(self.integers[x] for x in node.inputs))

    def input(self, node: Node) -> Scaled | Node:
        if node.name.endswith((ports.EXPONENT, ports.SATURATED)):
            raise IcosaError(f"input {node.name} ends in a suffix that the served program uses: rename it")
        if node.dtype != F32:
            self.inputs.append(placeholder(node.name, node.type, obstacles.input_range(self.program, node)))
            return self.inputs[-1]
        m = placeholder(node.name, Type(I32, node.shape), (-LIMIT, LIMIT))
        e = placeholder(node.name + ports.EXPONENT, Type(I32, ports.exponent_shape(node.shape)), ports.EXPONENT_RANGE)
        self.inputs += [m, e]
        return Scaled(m, e, scaled.UNKNOWN).normalised(ports.row_axes(node.shape), zero_is_smallest=True)

    def constant(self, node: Node) -> Scaled | Node:
        if node.dtype != F32:
            return obstacles.integer_constant(node)
        if all(user.op == "quaternion_map" for user in self.program.users[node]) and self.program.users[node]:
            return node
        return Scaled.constant(node.array, node.name)

    def map(self, node: Node) -> Scaled:
        x, weights, _ = node.inputs
        snapped = self.snaps[weights]
        route = self.index(node, weights.shape[1] if node.attributes["route"] == "dynamic" else x.shape[1] // 4)
        what = f"{weights.name}: {snapped.codes.size} blocks" + ", and its inputs" * (self.activations == "icosian")
        self.record("snap", node, what, snapped.error(weights.array))
        return lower_map(node, self.floats[x], route, snapped, self.activations)

    def read(self, node: Node) -> Scaled | Node:
        x, axis = node.inputs[0], node.attributes["axis"]
        index = self.index(node, x.shape[axis])
        if x.dtype != F32:
            return make(node.op, self.integers[x], index, axis=axis)
        if x.data is None or node.op != "take":
            return self.floats[x].moved(lambda part: make(node.op, part, index, axis=axis))
        # A table of weights is stored in 16 bits, with an exponent for each row.
        rows = Scaled.constant(x.array, x.name, TABLE_BITS, [other for other in range(len(x.shape)) if other != axis])
        return Scaled.of_integers(build.take(rows.m, index, axis), build.take(rows.e, index, axis), 0)

    def float_op(self, node: Node, *x: Scaled) -> Scaled | Node:
        usual = TABLE_BITS if node in self.scoring else scaled.PRODUCT_BITS
        bits = scaled.FEEDBACK_BITS if node in self.feedback else usual
        match node.op:
            case "add" | "sub":
                return scaled.add(x[0], x[1], node.op)
            case "neg":
                return -x[0]
            case "abs":
                return abs(x[0])
            case "min" | "max":
                return scaled.extreme(node.op, *x)
            case "less" | "equal":
                return scaled.compare(node.op, *x)
            case "select":
                return scaled.select(self.integers[node.inputs[0]], *x)
            case "mul":
                return scaled.multiply(x[0], x[1], bits)
            case "div" if x[1].values is not None:
                with np.errstate(divide="ignore"):
                    return scaled.multiply(x[0], Scaled.constant((1 / x[1].values).astype(np.float32)), bits)
            case "div":
                return scaled.multiply(x[0], self.tabulated(Chain(node.inputs[1], 1 / node.inputs[1])), bits)
            case "floor":
                return scaled.floor(x[0])
            case "to_int":
                limit = obstacles.TRUNCATION_LIMIT
                return self.clamped(scaled.truncated(x[0], limit), -limit, limit, node, "a float made whole")
            case "reduce_sum":
                return scaled.total(x[0], node.attributes["axes"])
            case "reduce_max":
                return scaled.largest(x[0], node.attributes["axes"])
            case "top_k":
                return make("top_k", scaled.order_key(x[0], [len(node.shape) - 1]), **node.attributes)
            case "concat":
                return scaled.concat(x, node.attributes["axis"])
        if node.rearranges:
            return x[0].moved(lambda part: make(node.op, part, **node.attributes))
        (variable,) = {operand for operand in node.inputs if operand.op != CONST or operand.size > 1}
        return self.tabulated(Chain(variable, node))

    def integer_op(self, node: Node, *x: Node) -> Scaled | Node:
        if node.op == "to_float":
            return Scaled.of_integers(x[0], constant(0), 0 if magnitude(x[0].bounds) <= 1 else scaled.UNKNOWN)
        return obstacles.integer_op(node.op, x, node.attributes)

    def output(self, name: str, node: Node) -> dict[str, Node]:
        if name.endswith((ports.EXPONENT, ports.SATURATED)):
            raise IcosaError(f"output {name} ends in a suffix that the served program uses: rename it")
        state = next((x for x in self.program.states if f"next_{x.name}" == name), None)
        if node.dtype != F32:
            y = self.integers[node]
            return {name: self.clamped(y, *self.integers[state].bounds, node, f"state {state.name}") if state else y}
        axes = ports.row_axes(node.shape)
        x = self.floats[node].aligned(axes) if state else self.floats[node].normalised(axes)
        e = build.broadcast(build.clamp(x.e, *ports.EXPONENT_RANGE), ports.exponent_shape(node.shape))
        return {name: x.m, name + ports.EXPONENT: e}


def lower(program: Program, snaps: Mapping[Node, SnappedMap], activations: str, count_each: bool = False) -> Lowered:
    """The program must have no opaque op, no missing weights and none of the `obstacles`.

    `snaps` holds each map's weights. With `count_each`, the values that gap n clamps are counted in an output.
    """
    return _Lowering(_prepare(program), snaps, activations).run(count_each)

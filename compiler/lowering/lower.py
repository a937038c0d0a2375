"""Lowers float IR to the served program, and records each place where the two differ in kind."""

from collections import ChainMap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from icosa.ir import build
from icosa.ir.chains import Chain, chain_sources
from icosa.ir.graph import CONST, INPUT, Node, Program, at, constant, make
from icosa.ir.types import F32
from icosa.ir.verify import SERVED
from icosa.lowering import arithmetic, attention, functions, obstacles, ordering, scaled, tables
from icosa.lowering.chains import cancellation, is_function
from icosa.lowering.embeddings import read_table
from icosa.lowering.interface import InterfaceLowering
from icosa.lowering.loops import LoopLowering
from icosa.lowering.maps import lower_exact_map, lower_map
from icosa.lowering.precision import FULL, Precision, Precisions
from icosa.lowering.prepare import prepare
from icosa.lowering.scaled import Scaled
from icosa.passes.simplify import simplify
from icosa.quantise.weights import Encoded, Quantised

CLAMPED = ".clamped."
_EMBEDDING_BITS = 15  # of the magnitude of its entries


@dataclass
class Lowered:
    program: Program = field(init=False)
    gaps: list[dict[str, Any]] = field(default_factory=list)


def _without_probes(program: Program) -> Program:
    return replace(program, outputs={name: x for name, x in program.outputs.items() if not name.startswith(".")})


class _Lowering:
    def __init__(self, program: Program, snaps: Mapping[Node, Quantised], activations: str, probed: bool) -> None:
        self.program, self.snaps, self.activations = program, snaps, activations
        self.result = Lowered()
        self.floats: dict[Node, Scaled] = {}
        self.integers: dict[Node, Node] = {}
        self.caches: dict[Node, attention.Cache] = {}
        self.cache_nodes = attention.Caches(program)
        self.clamp_counts: dict[str, Node] = {}
        self.fitted: dict[Hashable, tables.Table | None] = {}  # chains that are spelled alike are fitted once
        self.sources = chain_sources(program)
        self.loops = LoopLowering(program)
        self.probed = probed
        model = _without_probes(program) if probed else program
        self.precisions = Precisions(model, snaps)
        self.interface = InterfaceLowering(model, self.precisions)

    def run(self) -> Lowered:
        for node in self.program.nodes:
            if node not in self.sources:
                for operand in node.inputs:
                    self.lower_chain(operand)
                self.lower(node, self.precisions[node])
        for name, node in self.program.outputs.items():
            self.lower_chain(node)
            with at(node.location):
                self.output(name, node)
        counts = {name: self.loops.summed_over_turns(x) for name, x in self.clamp_counts.items()}
        self.interface.add_counter(list(counts.values()))
        outputs = self.interface.outputs | (counts if self.probed else {})
        self.result.program = simplify(Program(SERVED, tuple(self.interface.inputs), outputs), SERVED)
        return self.result

    def output(self, name: str, node: Node) -> None:
        if node in self.caches:
            self.interface.outputs |= attention.next_state(self.caches[node.table], self.caches[node])
        elif node.dtype == F32:
            self.interface.add_output(name, self.floats[node])
        elif state := self.interface.states.get(name):
            assert isinstance(state, Node)
            self.interface.add_output(
                name, self.clamped(self.integers[node], *state.bounds, node, f"state {state.name}")
            )
        else:
            self.interface.add_output(name, self.integers[node])

    def lower(self, node: Node, precision: Precision) -> None:
        with at(node.location):
            if node in self.cache_nodes:
                self.caches[node] = self.cache(node)
            else:
                self.define(node, self.lowered(node, precision))

    def is_lowered(self, node: Node) -> bool:
        return node in self.floats or node in self.integers or node in self.caches

    def lower_chain(self, end: Node) -> None:
        """Lowers the end of a one-input chain when it is first read."""
        if self.is_lowered(end):
            return
        chain = Chain(self.sources[end], end)
        x = self.floats[chain.source]
        ops = "+".join(dict.fromkeys(node.op for node in chain.nodes if is_function(node)))  # none, if it is arithmetic
        if ops and (table := self.table(chain)):
            self.record("table", end, f"a chain with {ops}", table.error)
            with at(end.location):
                self.define(end, tables.look_up(table, x, f"table.{ops.replace('+', '_')}"))
            return
        for node in chain.nodes:
            if not self.is_lowered(node):
                self.lower(node, FULL if ops else self.precisions[node])
                if ops and (line := cancellation(node)) and line.source in self.floats:
                    with at(node.location):
                        small, y = self.floats[line.source], self.floats[node]
                        self.define(node, functions.linear_near_zero(small, y, line.limit, line.slope))

    def table(self, chain: Chain) -> tables.Table | None:
        """One table for the whole chain, if its input is noisy and one fits."""
        if chain.end.dtype != F32 or not self.precisions[chain.end].noisy:
            return None
        signed = self.floats[chain.source].is_signed
        if (key := (signed, chain.signature)) not in self.fitted:
            self.fitted[key] = tables.fit(chain, signed)
        table = self.fitted[key]
        return table if table and tables.pays(table, chain.end.size) else None

    def define(self, node: Node, value: Scaled | Node) -> None:
        if isinstance(value, Node):
            self.integers[node] = value
        elif value.m.shape == node.shape:
            self.floats[node] = value
        else:
            self.floats[node] = Scaled(build.broadcast(value.m, node.shape), value.e, value.slack, value.rough)

    def record(self, kind: str, node: Node, what: str, error: float | None = None) -> None:
        measured = {} if error is None else {"error": float(f"{error:.3g}")}
        self.result.gaps.append({"kind": kind, "what": what, "where": str(node.location), **measured})

    def count(self, flags: Node) -> None:
        """Counts clamped values for the latest approximation."""
        total = build.reshape(build.reduce_sum(flags, range(len(flags.shape))))
        self.clamp_counts[f"{CLAMPED}{len(self.result.gaps) - 1}"] = total

    def clamped(self, x: Node, low: int, high: int, node: Node, what: str) -> Node:
        inside = build.clamp(x, low, high)
        if inside is not x:
            self.record("clamp", node, f"{what} is kept from {low} to {high}")
            self.count(1 - make("equal", inside, x))
        return inside

    def index(self, node: Node, size: int, rows: int = 1) -> Node:
        """The node's last operand, kept where that many rows fit from it on. A negative one counts from the end."""
        index = self.integers[node.index]
        if index.bounds[0] < 0:
            index = build.select(index < 0, index + size, index)
        return self.clamped(index, 0, size - rows, node, "an index")

    def function(self, node: Node, *x: Scaled) -> Scaled:
        self.record("table", node, f"the function {node.op}", functions.ERROR)
        if node.op in ("sin", "cos"):
            self.record("clamp", node, f"{node.op} keeps its phase for inputs below 2^{functions.PERIODIC_LIMIT}")
            self.count(functions.at_least(x[0], functions.PERIODIC_LIMIT))
        if node.op == "div":
            return arithmetic.multiply(x[0], functions.reciprocal(x[1]))
        return functions.power(*x) if node.op == "pow" else functions.FUNCTIONS[node.op](*x)

    def lowered(self, node: Node, precision: Precision) -> Scaled | Node:
        if node.op == INPUT:
            return self.interface.add_input(node)
        if node.op == CONST:
            return self.constant(node)
        if node.op == "quaternion_map":
            return self.map(node)
        if node.op == "attention":
            return self.attend(node)
        if node.op in ("take", "take_along"):
            return self.read(node)
        if node.op == "update":
            return self.write(node)
        if node.op in ("loop", "carry", "end_loop", "after"):
            return self.loops.lower(
                node, ChainMap[Node, Any](self.floats, self.integers, self.caches), list(self.clamp_counts.values())
            )
        if node.inputs[-1].dtype == F32:
            return self.float_op(node, precision, *(self.floats[x] for x in node.inputs if x.dtype == F32))
        return self.integer_op(node, *(self.integers[x] for x in node.inputs))

    def constant(self, node: Node) -> Scaled | Node:
        if node.dtype != F32:
            return obstacles.integer_constant(node)
        users = self.program.users[node]
        if self.stored_table(node) or (users and all(user.op == "quaternion_map" for user in users)):
            return node
        return Scaled.constant(node.array, node.name)

    def stored_table(self, node: Node) -> Encoded | None:
        """The constant as it is stored, if it is an embedding table in the alphabet."""
        stored = self.snaps.get(node)
        return stored if isinstance(stored, Encoded) and stored.is_table else None

    def map(self, node: Node) -> Scaled:
        x, weights, _ = node.inputs
        snapped = self.snaps[weights]
        route = self.index(node, weights.shape[1] if node.attributes["route"] == "dynamic" else x.shape[1] // 4)
        what = f"{weights.name}: {weights.size // 4} blocks" + ", and its inputs" * (self.activations == "icosian")
        self.record("snap", node, what, snapped.error)
        if not isinstance(snapped, Encoded):
            return lower_exact_map(node, self.floats[x])
        return lower_map(node, self.floats[x], route, snapped, self.activations)

    def cache(self, node: Node) -> attention.Cache:
        if node.op == INPUT:
            state = self.cache_nodes.state(node)
            self.interface.inputs += state.stored()
            return state
        last = self.integers[node.inputs[-1]]
        if node.op == "carry":
            return self.cache_nodes.carry(node, last)
        if node.op == "after":
            return attention.cache_after(self.caches[node.table], last)
        return attention.written(self.caches[node.table], self.floats[node.inputs[1]], self.index(node, node.shape[0]))

    def attend(self, node: Node) -> Scaled:
        query, keys, values, bias, _, count = node.inputs
        self.record("table", node, "the weights of attention", attention.ERROR)
        caches = self.caches[keys], self.caches[values]
        return attention.attend(node, self.floats[query], *caches, self.floats[bias], self.integers[count])

    def read(self, node: Node) -> Scaled | Node:
        x, axis = node.table, node.attributes["axis"]
        index = self.index(node, x.shape[axis])
        if x.dtype != F32:
            return make(node.op, self.integers[x], index, axis=axis)
        if table := self.stored_table(x):
            return read_table(table, x.name, index, self.precisions[node])
        if node not in self.precisions.embeddings:
            return self.floats[x].moved(lambda part: make(node.op, part, index, axis=axis))
        rows = Scaled.constant(x.array, x.name, _EMBEDDING_BITS, [n for n in range(len(x.shape)) if n != axis])
        return Scaled.of_integers(build.take(rows.m, index, axis), build.take(rows.e, index, axis), 0, rough=True)

    def write(self, node: Node) -> Scaled | Node:
        (table, rows, _), axis = node.inputs, node.attributes["axis"]
        start = self.index(node, table.shape[axis], rows.shape[axis])
        if node.dtype != F32:
            return make("update", self.integers[table], self.integers[rows], start, axis=axis)
        old, new = self.floats[table].stored(), self.floats[rows].stored()
        m, e = (make("update", *pair, start, axis=axis) for pair in zip(old, new, strict=True))
        return Scaled(m, e, scaled.UNKNOWN)

    def float_op(self, node: Node, precision: Precision, *x: Scaled) -> Scaled | Node:
        if is_function(node):
            return self.function(node, *x)
        match node.op:
            case "add":
                return arithmetic.add(x[0], x[1], precision)
            case "sub":
                return arithmetic.add(x[0], -x[1], precision)
            case "neg":
                return -x[0]
            case "abs":
                return abs(x[0])
            case "min" | "max":
                return ordering.extreme(node.op, *x)
            case "less" | "equal":
                return ordering.compare(node.op, *x)
            case "select":
                return scaled.select(self.integers[node.inputs[0]], *x)
            case "mul":
                return arithmetic.multiply(x[0], x[1], precision)
            case "div":
                with np.errstate(divide="ignore"):
                    return arithmetic.times_constant(x[0], 1 / node.inputs[1].array.astype(np.float64), precision)
            case "matmul":
                return arithmetic.matrix_product(x[0], x[1], precision)
            case "floor":
                return ordering.floor(x[0])
            case "round":
                return ordering.rounded(x[0])
            case "to_int":
                limit = obstacles.TRUNCATION_LIMIT
                return self.clamped(ordering.truncated(x[0], limit), -limit, limit, node, "a float-to-integer cast")
            case "reduce_sum":
                return arithmetic.total(x[0], node.attributes["axes"], precision)
            case "reduce_max":
                return ordering.largest(x[0], node.attributes["axes"])
            case "top_k":
                return make("top_k", ordering.order_key(x[0], [len(node.shape) - 1]), **node.attributes)
            case "concat":
                return scaled.concat(x, node.attributes["axis"])
        return x[0].moved(lambda part: make(node.op, part, **node.attributes), precision.may_share)

    def integer_op(self, node: Node, *x: Node) -> Scaled | Node:
        if node.op == "to_float":
            return Scaled.of_integers(x[0], constant(0), scaled.UNKNOWN)
        return obstacles.integer_op(node.op, x, node.attributes)


def lower(program: Program, snaps: Mapping[Node, Quantised], activations: str, count_each: bool = False) -> Lowered:
    """The program must have no opaque op, no missing weights and none of the `obstacles`.

    `snaps` holds each map's weights. With `count_each`, the values that gap n clamps are counted in an output,
    and outputs whose names start with a dot are probes, which change nothing about how the rest is served.
    """
    return _Lowering(prepare(program), snaps, activations, count_each).run()

"""Builds rolled loops, and rewrites them for tools that must see each turn."""

from collections.abc import Mapping
from itertools import chain

from icosa.ir import build
from icosa.ir.graph import Node, Program, constant, make
from icosa.ir.loops import find_loops
from icosa.ir.types import F32, Bounds, Shape


def carry(initial: Node, turn: Node, shape: Shape | None = None, bounds: Bounds | None = None) -> Node:
    """`initial` is broadcast to `shape`. An integer needs the `bounds` that it stays in."""
    return make("carry", initial, turn, shape=initial.shape if shape is None else shape, range=bounds or ())


def end_loop(turn: Node, carried: Mapping[Node, Node]) -> Node:
    """`carried` gives each carry's value for the next turn."""
    return make("end_loop", turn, *chain.from_iterable(carried.items()))


def after(carry: Node, end: Node) -> Node:
    return make("after", carry, end)


def collector(x: Node, turn: Node, place: Node, count: int) -> tuple[Node, Node]:
    """A carry of `count` rows of zeros, to which each turn writes `x` at `place`, and its next value."""
    bounds = None if x.dtype == F32 else (min(x.bounds[0], 0), max(x.bounds[1], 0))
    rows = carry(constant(0, dtype=x.dtype), turn, (count, *x.shape), bounds)
    return rows, make("update", rows, build.reshape(x, 1, *x.shape), place, axis=0)


def with_turns_collected(program: Program) -> Program:
    """An output that lies inside a loop becomes its values from all turns, joined on its first axis."""
    loops, collected = find_loops(program.nodes), dict[Node, Node]()
    outputs = set(program.outputs.values())

    def rule(node: Node, operands: list[Node], new: Mapping[Node, Node]) -> Node | None:
        wanted = [x for x in loops[node].members if x in outputs] if node in loops else []
        if not wanted:
            return None
        turn = operands[0]
        collectors = {x: collector(new[x], turn, turn, turn.bounds[1] + 1) for x in wanted}
        end = make("end_loop", *operands, *chain.from_iterable(collectors.values()))
        collected.update({x: build.reshape(after(rows, end), -1, *x.shape[1:]) for x, (rows, _) in collectors.items()})
        return end

    if not loops:
        return program
    new = program.rewrite(program.stage, rule)
    return Program(
        new.stage, new.inputs, {name: collected.get(x, new.outputs[name]) for name, x in program.outputs.items()}
    )


def with_first_turns(program: Program, turns: int) -> Program:
    """The program with no loops: each is written out for at most that many turns, whatever its count."""
    last: dict[Node, Node] = {}

    def rule(node: Node, _: list[Node], new: Mapping[Node, Node]) -> Node | None:
        if loop := program.loops.get(node):
            values = {x: build.broadcast(new[x.inputs[0]], x.shape) for x in loop.carried}
            for turn in range(min(turns, loop.turn.bounds[1] + 1)):
                values[loop.turn] = constant(turn)
                for inner in loop.body:
                    values[inner] = inner.on([values.get(x, new[x]) for x in inner.inputs])
                values |= {x: values.get(following, new[following]) for x, following in loop.carried.items()}
            last.update(values)
        return last[node.inputs[0]] if node.op == "after" else None

    return program.rewrite(program.stage, rule) if program.loops else program

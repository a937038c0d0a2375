"""The verifier, which runs after every pass and on every artifact that is loaded."""

from icosa.ir.encodings import ENCODINGS
from icosa.ir.errors import IRError
from icosa.ir.graph import CONST, INPUT, STATE, Node, Program, infer, next_name, prove
from icosa.ir.loops import find_loops
from icosa.ir.ops import MAPS, require
from icosa.ir.ports import EXPONENT, EXPONENT_RANGE
from icosa.ir.types import F32, LIMIT

SERVED = "served"


def verify(program: Program) -> None:
    """Checks types, operands and the interface."""
    require(len({x.name for x in program.inputs}) == len(program.inputs), "two inputs have the same name")
    require(program.outputs, "the program has no output")
    defined: set[Node] = set()
    for node in program.nodes:
        require(defined.issuperset(node.inputs), "an op reads a value that is not defined before it")
        if node.op not in (CONST, INPUT):
            require(infer(node.op, node.inputs, node.attributes) == node.type, "an op's type is not the inferred one")
        if node.op in MAPS:
            fixed = node.inputs[1:] if node.attributes["route"] == "static" else node.inputs[1:2]
            require(all(x.op == CONST for x in fixed), f"{node.op} needs constant weights and a constant static route")
        defined.add(node)
    find_loops(program.nodes, program.outputs.values())
    for x in program.inputs:
        require(STATE not in x.attributes or next_name(x.name) in program.outputs, f"nothing feeds state {x.name}")
    for state, following in program.states.items():
        require(state.type == following.type, f"state {state.name} is {state.type}, but its next is {following.type}")


def verify_served(program: Program) -> None:
    """Also proves that only primitives remain, that none overflows, and that every table read is in bounds."""
    verify(program)
    for node in program.nodes:
        try:
            require(node.dtype != F32, "it is a float")
            require(node.size, "it is empty")
            if node.inputs:
                prove(node.op, node.inputs, node.attributes)
            elif node.dtype in ENCODINGS:
                require(ENCODINGS[node.dtype].is_valid(node.array), "an index is not an icosian's")
                require(all(x.op in (*MAPS, "take") for x in program.users[node]), "only a map or a take may read it")
            else:
                require(-(1 << 31) < node.bounds[0] <= node.bounds[1] < 1 << 31, "it does not fit 32 bits")
        except IRError as error:
            raise IRError(f"{node.op} {node.name or node.location}: {error}") from None
    ranges = {x.name: x.bounds for x in program.inputs}
    for name, (low, high) in ranges.items():
        whole = (-LIMIT, LIMIT) if name + EXPONENT in ranges else EXPONENT_RANGE if name.endswith(EXPONENT) else (0, 0)
        require(low <= whole[0] and whole[1] <= high, f"input {name} does not allow all that a caller may give it")
    for state, following in program.states.items():
        (low, high), (next_low, next_high) = state.bounds, following.bounds
        require(low <= min(next_low, 0) and max(next_high, 0) <= high, f"state {state.name} may leave its range")

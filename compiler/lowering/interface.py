"""Lowers a program's inputs, outputs and state. It chooses which have one exponent for each row (ir/ports.py)."""

import math
from collections.abc import Sequence

from icosa.ir import build, ports
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program, next_name, placeholder
from icosa.ir.types import F32, I32, LIMIT, Type
from icosa.lowering import obstacles
from icosa.lowering.precision import Precisions
from icosa.lowering.scaled import UNKNOWN, Scaled


def _only_maps_read(program: Program, precisions: Precisions, node: Node, row: int) -> bool:
    """Whether each use is by a map that takes whole rows of this size. It would align their exponents anyway."""

    def is_such_a_map(user: Node) -> bool:
        if user.op == "reshape":
            return _only_maps_read(program, precisions, user, row)
        return precisions.rounds_rows(user) and node.shape[1] % row == 0

    users = program.users[node]
    return bool(users) and node not in program.outputs.values() and all(map(is_such_a_map, users))


def _check_name(role: str, name: str) -> None:
    if name.endswith((ports.EXPONENT, ports.SATURATED)):
        raise IcosaError(f"{role} {name} ends in a suffix that the served program uses: rename it")


class InterfaceLowering:
    """Collects the served program's `inputs` and `outputs`."""

    def __init__(self, model: Program, precisions: Precisions) -> None:
        self._model, self._precisions = model, precisions
        self._given: list[Scaled | Node] = []  # the inputs that are not state
        self.inputs: list[Node] = []
        self.outputs: dict[str, Node] = {}
        self.states: dict[str, Scaled | Node] = {}  # each under the name of the output that feeds it

    def add_input(self, node: Node) -> Scaled | Node:
        _check_name("input", node.name)
        is_state = node in self._model.states
        value: Scaled | Node
        if node.dtype == F32:
            value = self._float_input(node, is_state)
            self.inputs += [value.m, value.e]
        else:
            value = placeholder(node.name, node.type, obstacles.input_range(self._model, node), is_state)
            self.inputs.append(value)
        if is_state:
            self.states[next_name(node.name)] = value
        else:
            self._given.append(value)
        return value

    def _float_input(self, node: Node, is_state: bool) -> Scaled:
        by_rows = ports.exponent_shape(node.shape)
        if is_state:
            shares = self._precisions.is_mapped(self._model.states[node])
        else:
            shares = _only_maps_read(self._model, self._precisions, node, node.size // math.prod(by_rows))
        exponent_type = Type(I32, by_rows if shares else node.shape)
        m = placeholder(node.name, Type(I32, node.shape), (-LIMIT, LIMIT), is_state)
        e = placeholder(node.name + ports.EXPONENT, exponent_type, ports.EXPONENT_RANGE, is_state)
        return Scaled(m, e, UNKNOWN, rough=shares)

    def add_output(self, name: str, value: Scaled | Node) -> None:
        _check_name("output", name)
        if isinstance(value, Node):
            self.outputs[name] = value
            return
        state, shape = self.states.get(name), value.m.shape
        if isinstance(state, Scaled):
            shares = state.rough
            value = value.aligned(ports.row_axes(shape)) if shares else value
        else:
            shares = value.shares_exponents or self._is_sampled(name, value)
            value = value.normalised(ports.row_axes(shape)) if shares else value.normal
        m, e = value.stored(ports.exponent_shape(shape) if shares else shape)
        self.outputs |= {name: m, name + ports.EXPONENT: e}

    def _is_sampled(self, name: str, weights: Scaled) -> bool:
        """Whether an output holds a language model's weights, which the sampler sums as integers."""
        if len(self._given) != 1 or list(self._model.results) != [name]:
            return False
        (token,) = self._given
        return isinstance(token, Node) and ports.is_language(token, weights.m) and not weights.is_signed

    def add_counter(self, counts: Sequence[Node]) -> None:
        """Adds the state that sums each step's counts of clamped values, if anything can be clamped."""
        if counts:
            total = placeholder(ports.SATURATED, Type(I32, ()), (0, LIMIT), is_state=True)
            self.inputs.append(total)
            for count in counts:
                total = build.minimum(total + count, LIMIT)
            self.outputs[next_name(ports.SATURATED)] = total

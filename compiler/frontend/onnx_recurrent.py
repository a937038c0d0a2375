"""Converters for RNN, GRU and LSTM, as rolled loops whose gates and maps are judged like any others."""

from collections.abc import Callable
from functools import partial

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError, converts
from icosa.frontend.onnx_activations import activation_named
from icosa.frontend.onnx_contraction import matmul
from icosa.frontend.onnx_control import stacked
from icosa.ir import build, loop_building
from icosa.ir.graph import Node, constant, make

type _Function = Callable[[Node], Node]
_DEFAULTS = {"RNN": [b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"]}


def _split(x: Node, count: int, axis: int = -1) -> list[Node]:
    size = x.shape[axis] // count
    return [build.sliced(x, axis % len(x.shape), part * size, (part + 1) * size) for part in range(count)]


def _activations(call: Call, directions: int) -> list[list[_Function]]:
    """For each direction. The activations that take an alpha or a beta consume those lists in order."""
    count = len(_DEFAULTS[call.op])
    names = call.get("activations", _DEFAULTS[call.op] * directions)
    if len(names) < count * directions:
        raise ValueError(f"it needs {count * directions} activations, and has {len(names)}")
    remaining = {parameter: list(call.get(f"activation_{parameter}", [])) for parameter in ("alpha", "beta")}
    functions: list[_Function] = []
    for name in names[: count * directions]:
        activation = activation_named(name.decode())
        given = {key: remaining[key].pop(0) for key in activation.parameters if remaining.get(key)}
        functions.append(partial(activation.apply, call, given=given))
    return [functions[start : start + count] for start in range(0, len(functions), count)]


def _clipped(function: _Function, limit: float | None) -> _Function:
    return function if limit is None else lambda x: function(build.clamp(x, -limit, limit))


class _Cell:
    """One direction's weights. Its state is the hidden value, and for an LSTM the cell's too."""

    def __init__(self, call: Call, direction: int, activations: list[_Function]) -> None:
        self.call, self.direction = call, direction
        self.hidden = call[2].shape[-1]
        self.gates = call[2].shape[1] // self.hidden
        self.weights, self.recurrent = (build.transpose(self._operand(position), 1, 0) for position in (1, 2))
        self.bias, self.recurrent_bias = _split(self._operand(3, 2 * self.gates * self.hidden), 2)
        self.gate, *self.others = (_clipped(function, call.get("clip")) for function in activations)
        self.squash_cell = activations[-1]  # `clip` bounds what goes into the gates, and not an LSTM's cell state

    def _operand(self, position: int, *shape: int) -> Node:
        """This direction's part of an operand, or zeros of that shape if it is not given."""
        given = self.call.optional(position)
        axis = self.call.get("layout", 0) if position in (5, 6) else 0
        return build.take(given, np.array(self.direction), axis) if given else constant(np.zeros(shape))

    def initial(self, batch: int) -> list[Node]:
        return [
            self._operand(position, batch, self.hidden) for position in ((5, 6) if self.call.op == "LSTM" else (5,))
        ]

    def step(self, inputs: Node, state: list[Node]) -> list[Node]:
        """The next state. `inputs` have been through the input weights."""
        if self.call.op == "GRU":
            return [self._gru(_split(inputs, 3), *state)]
        sums = inputs + (matmul(state[0], self.recurrent) + self.recurrent_bias)
        return [self.gate(sums)] if self.call.op == "RNN" else self._lstm(_split(sums, 4), state[1])

    def _gru(self, inputs: list[Node], h: Node) -> Node:
        weights, biases = _split(self.recurrent, 3), _split(self.recurrent_bias, 3)
        keep, reset = (self.gate(inputs[i] + (matmul(h, weights[i]) + biases[i])) for i in (0, 1))
        if self.call.get("linear_before_reset"):
            memory = reset * (matmul(h, weights[2]) + biases[2])
        else:
            memory = matmul(reset * h, weights[2]) + biases[2]
        return (1 - keep) * self.others[0](inputs[2] + memory) + keep * h

    def _lstm(self, sums: list[Node], c: Node) -> list[Node]:
        peepholes = self.call.optional(7) and _split(self._operand(7), 3)

        def gate(number: int, c: Node) -> Node:
            return self.gate(sums[number] + peepholes[number] * c if peepholes else sums[number])

        admit = gate(0, c)
        retain = 1 - admit if self.call.get("input_forget") else gate(2, c)
        c = retain * c + admit * self.others[0](sums[3])
        return [gate(1, c) * self.squash_cell(c), c]


def _run(cell: _Cell, x: Node, lengths: Node | None, backwards: bool) -> list[Node]:
    """For `x [time, batch, features]`: the hidden value at each time, and the last state.

    A row's hidden values beyond its length are zero. Forwards, the loop takes only the longest row's turns.
    """
    (times, batch, _), zero = x.shape, constant(0.0)
    inputs, initial = matmul(x, cell.weights) + cell.bias, cell.initial(batch)
    if times == 1 and lengths is None:
        state = cell.step(build.reshape(inputs, batch, -1), initial)
        return [build.reshape(state[0], 1, batch, -1), *state]
    count = constant(times) if lengths is None or backwards else build.reshape(build.reduce_max(lengths, [0]))
    turn = make("loop", count)
    time = (times - 1) - turn if backwards else turn
    state = [loop_building.carry(part, turn) for part in initial]
    following = cell.step(build.take(inputs, time), state)
    shown = following[0]
    if lengths is not None:
        following = [build.select(time < lengths, new, old) for new, old in zip(following, state, strict=True)]
        shown = build.select(time < lengths, shown, zero)
    history, next_history = loop_building.collector(shown, turn, time, times)
    end = loop_building.end_loop(turn, {history: next_history, **dict(zip(state, following, strict=True))})
    last = [loop_building.after(part, end) for part in state]
    return [
        loop_building.after(history, end),
        *(x if lengths is None else build.select(lengths, x, zero) for x in last),
    ]


def _lengths(call: Call, times: int) -> Node | None:
    """`[batch, 1]`, unless every row has the full length."""
    given = call.optional(4)
    if given is None or (given.data is not None and (given.array == times).all()):
        return None
    if given.proven is None:
        raise UnsupportedError("lengths that are computed from floats")
    return build.clamp(build.reshape(given, -1, 1), 0, times)


@converts(*_DEFAULTS)
def _recurrent(call: Call) -> list[Node]:
    layout, mode, hidden = call.get("layout", 0), call.get("direction", "forward"), call[2].shape[-1]
    if (given := call.get("hidden_size", hidden)) != hidden:
        raise ValueError(f"its hidden_size is {given}, but its weights have {hidden}")
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[mode]
    x, activations = build.move_axis(call[0], layout, 0), _activations(call, len(directions))
    lengths = _lengths(call, x.shape[0])
    runs = [_run(_Cell(call, i, activations[i]), x, lengths, backwards) for i, backwards in enumerate(directions)]
    histories, *states = map(list, zip(*runs, strict=True))
    histories = [build.move_axis(history, 0, layout) for history in histories]
    return [stacked(histories, 1 + layout), *(stacked(parts, layout) for parts in states)]

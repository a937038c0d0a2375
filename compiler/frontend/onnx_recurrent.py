"""Converters for RNN, GRU and LSTM, which are unrolled so that their gates and maps are judged like any others."""

from collections.abc import Callable
from functools import partial

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError, converts
from icosa.frontend.onnx_activations import activation_named
from icosa.frontend.onnx_contraction import matmul
from icosa.frontend.onnx_control import MAX_TURNS, stacked
from icosa.ir import build
from icosa.ir.graph import Node, constant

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


def _direction(call: Call, rows: list[Node], direction: int, activations: list[_Function]) -> tuple[list[Node], Node]:
    """The hidden state after each row, and the last cell state."""
    hidden, gates = call[2].shape[-1], call[2].shape[1] // call[2].shape[-1]

    def operand(position: int, *shape: int) -> Node:
        given = call.optional(position)
        axis = call.get("layout", 0) if position in (5, 6) else 0
        return build.take(given, np.array(direction), axis) if given else constant(np.zeros(shape))

    weights, recurrent = build.transpose(operand(1), 1, 0), _split(build.transpose(operand(2), 1, 0), gates)
    bias, recurrent_bias = _split(operand(3, 2 * gates * hidden), 2)
    h, c = (operand(position, rows[0].shape[0], hidden) for position in (5, 6))
    biases, peepholes = _split(recurrent_bias, gates), _split(operand(7, 3 * hidden), 3)
    f, *others = (_clipped(function, call.get("clip")) for function in activations)
    squash_cell = activations[-1]  # `clip` bounds what goes into the gates, and not an LSTM's cell state
    states = []
    for row in rows:
        inputs = _split(matmul(row, weights) + bias, gates)
        memory = [matmul(h, matrix) + b for matrix, b in zip(recurrent, biases, strict=True)]
        sums = [x + m for x, m in zip(inputs, memory, strict=True)]
        if call.op == "RNN":
            h = f(sums[0])
        elif call.op == "GRU":
            z, r = f(sums[0]), f(sums[1])
            kept = r * memory[2] if call.get("linear_before_reset") else matmul(r * h, recurrent[2]) + biases[2]
            h = (1 - z) * others[0](inputs[2] + kept) + z * h
        else:
            admit = f(sums[0] + peepholes[0] * c)
            retain = 1 - admit if call.get("input_forget") else f(sums[2] + peepholes[2] * c)
            c = retain * c + admit * others[0](sums[3])
            h = f(sums[1] + peepholes[1] * c) * squash_cell(c)
        states.append(h)
    return states, c


@converts(*_DEFAULTS)
def _recurrent(call: Call) -> list[Node]:
    layout, mode = call.get("layout", 0), call.get("direction", "forward")
    length, hidden = call[0].shape[layout], call[2].shape[-1]
    if (given := call.get("hidden_size", hidden)) != hidden:
        raise ValueError(f"its hidden_size is {given}, but its weights have {hidden}")
    rows = [build.take(call[0], np.array(t), layout) for t in range(length if length <= MAX_TURNS else 2)]
    steps = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[mode]
    activations = _activations(call, len(steps))
    runs = [_direction(call, rows[::step], i, activations[i]) for i, step in enumerate(steps)]
    results = [
        stacked([stacked(states[::step], layout) for (states, _), step in zip(runs, steps, strict=True)], 1 + layout),
        stacked([states[-1] for states, _ in runs], layout),
        stacked([cell for _, cell in runs], layout),
    ]
    lengths = call.optional(4)
    ragged = lengths and (lengths.data is None or (lengths.array != length).any())
    if ragged or length > MAX_TURNS:
        raise UnsupportedError(f"ragged lengths, or over {MAX_TURNS} steps", reads=results)
    return results

"""The NumPy reference, which defines the bits that every other backend must give."""

from collections.abc import Callable
from functools import partial

import numpy as np

from icosa.backends.runtime.engine import INVALID, RANDOM, UNDECIDED, Engine, Mode, Workload
from icosa.backends.runtime.sampling import draw
from icosa.ir.graph import Program, evaluate
from icosa.ir.types import Array

_WORKING_SET = 1 << 24  # values held at once, over all streams


class Reference(Engine):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.program = program
        self._streams = max(1, _WORKING_SET // sum(node.size for node in program.nodes if node.data is None))

    def bind(self, call: Workload) -> Callable[[], None]:
        return partial(self._execute, call)

    def _execute(self, call: Workload) -> None:
        for start in range(0, len(call.states), self._streams):
            lengths = call.lengths[start : start + self._streams]
            for step in range(lengths.max()):
                part = start + np.flatnonzero(lengths > step)
                states, outputs = call.states[part], self.records.outputs.zeros(len(part))
                self._step(states, call.inputs[step, part], outputs, call.mode)
                call.states[part], call.outputs[min(step, len(call.outputs) - 1), part] = states, outputs
                if call.mode & Mode.SAMPLING:
                    waiting = call.inputs[step + 1, part, 0] == UNDECIDED
                    states = states[waiting]
                    call.inputs[step + 1, part[waiting], 0] = self._sample(states, outputs[waiting], call.mode)
                    call.states[part[waiting]] = states

    def _step(self, states: Array, inputs: Array, outputs: Array, mode: Mode) -> None:
        records, program = self.records, self.program
        given = records.inputs.unpack(inputs) | records.states.unpack(states)
        for name, port in records.interface.inputs.items():
            if port.is_float and mode & Mode.FLOAT_INPUTS:
                floats = given[name].view(np.float32)
                refused = port.refused(floats)
                given[INVALID] += refused.reshape(len(floats), -1).any(1)
                port.encode(np.where(refused, 0, floats), given)
        values = evaluate(program.nodes, {x: given[x.name].astype(np.int64) for x in program.inputs})
        records.outputs.pack(outputs, {name: values[x] for name, x in program.results.items()})
        records.states.pack(states, {x.name: values[following] for x, following in program.states.items()})
        results = records.outputs.unpack(outputs)
        for name, port in records.interface.outputs.items():
            if port.is_float and mode & Mode.FLOAT_OUTPUTS:
                results[name][...] = port.decode(results).view(np.int32)

    def _sample(self, states: Array, outputs: Array, mode: Mode) -> Array:
        records = self.records
        assert records.interface.language
        port = records.interface.language[1]
        weights = outputs[:, records.outputs.fields[port.name]]
        if mode & Mode.GREEDY:
            scores = weights if port.shares_exponents else port.decode(records.outputs.unpack(outputs))
            return np.asarray(scores.reshape(weights.shape).argmax(1))
        return draw(weights, states[:, records.states.fields[RANDOM]])

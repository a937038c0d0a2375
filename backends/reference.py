"""The NumPy reference, which defines the bits that every other backend must give."""

from collections.abc import Callable
from functools import partial

import numpy as np

from icosa.backends.engine import RANDOM, Engine, Sampling, next_random
from icosa.ir.graph import Program, evaluate
from icosa.ir.types import Array

_WORKING_SET = 1 << 24  # values held at once, over all streams


class Reference(Engine):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.program = program
        self._streams = max(1, _WORKING_SET // sum(node.size for node in program.nodes if node.data is None))

    def bind(self, states: Array, inputs: Array, outputs: Array, sampling: Sampling, forced: int) -> Callable[[], None]:
        return partial(self._execute, states, inputs, outputs, sampling, forced)

    def _execute(self, states: Array, inputs: Array, outputs: Array, sampling: Sampling, forced: int) -> None:
        for start in range(0, len(states), self._streams):
            part = slice(start, start + self._streams)
            for step in range(len(inputs) - bool(sampling)):
                output = outputs[min(step, len(outputs) - 1), part]
                self._step(states[part], inputs[step, part], output)
                if sampling and step + 1 >= forced:
                    self._sample(states[part], output, inputs[step + 1, part], sampling)

    def _step(self, states: Array, inputs: Array, outputs: Array) -> None:
        records, program = self.records, self.program
        given = records.inputs.unpack(inputs) | records.states.unpack(states)
        values = evaluate(program.nodes, {x: given[x.name].astype(np.int64) for x in program.inputs})
        records.outputs.pack(outputs, {name: values[x] for name, x in records.results.items()})
        records.states.pack(states, {x.name: values[following] for x, following in program.states.items()})

    def _sample(self, states: Array, outputs: Array, inputs: Array, sampling: Sampling) -> None:
        records = self.records
        assert records.language
        token, weights = records.language[0], outputs[:, records.outputs.fields[records.language[1]]]
        if sampling == Sampling.GREEDY:
            records.inputs.pack(inputs, {token: weights.argmax(1)})
            return
        words = states[:, records.states.fields[RANDOM]]
        draws, following = next_random(list(words.astype(np.uint32).T))
        words[:] = np.array(following).T.astype(np.int32)
        sums = weights.cumsum(1, dtype=np.int64)
        thresholds = np.array([int(total) * int(draw) >> 32 for total, draw in zip(sums[:, -1], draws, strict=True)])
        records.inputs.pack(inputs, {token: (sums[:, :-1] <= thresholds[:, None]).sum(1)})

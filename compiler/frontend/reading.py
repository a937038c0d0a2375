"""Imports an ONNX model at the sizes that the user and the data give, or at guessed ones, for any number of rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx

from icosa.frontend import batch_axis, stand_ins
from icosa.frontend.batch_axis import Batch
from icosa.frontend.input_axes import InputAxes
from icosa.frontend.onnx_graph import Imported, NodeError, import_model
from icosa.frontend.tensors import WeightStore
from icosa.ir.errors import IcosaError
from icosa.ir.graph import next_name

_ROWS = ""  # the key under which the size of the batch is guessed


@dataclass(frozen=True)
class Reading:
    """`name` is the model's, for messages. `declared` has the pairs from `--state`, and `states` all state inputs."""

    name: str
    model: onnx.ModelProto
    store: WeightStore
    inputs: InputAxes
    states: set[str]
    declared: Mapping[str, str]

    def imported(self, batch: Batch, rows: int) -> Imported:
        shapes = self.inputs.shapes(batch.axes, rows, batch.sizes)
        read = import_model(self.model, shapes, self.states, self.name, self.store)
        return replace(read, batch_axes=batch.axes)

    def check_states(self, read: Imported) -> None:
        for name, output in self.declared.items():
            state, following = read.names[name], read.program.outputs[next_name(name)]
            if state.type != following.type:
                raise IcosaError(f"--state feeds {name}, of {state.type}, from {output}, which is {following.type}")

    def with_known_sizes(self) -> Imported:
        batch = batch_axis.chosen(self.inputs, self.states, lambda batch, rows: self.imported(batch, rows).program)
        try:
            return self.imported(batch, 1)
        except NodeError as error:
            if not batch.axes or self.inputs.is_fixed(batch.axes):
                raise
            name, axis = next(iter(batch.axes.items()))
            advice = f"If axis {axis} of {name} is not a batch, give its size with {self.inputs.option(name)}"
            raise IcosaError(f"{error}. {advice}") from None

    def with_guessed_sizes(self) -> Imported:
        axes = batch_axis.presumed(self.inputs, self.states).axes
        open_axes = [x for x in self.inputs.dynamic if axes.get(x.input) != x.position and not self.inputs.size(x)]
        sizes = {axis.key: stand_ins.FIRST_SIZE for axis in open_axes}
        if axes and not self.inputs.is_fixed(axes):
            sizes[_ROWS] = 1  # it may be time, and need to be longer
        if not sizes:
            return self.imported(Batch(axes, {}), 1)
        name = open_axes[0].input if open_axes else next(iter(axes))
        advice = f"No guess at the dynamic axes helped: if they are the cause, give {self.inputs.option(name)}"

        def read(sizes: stand_ins.Sizes) -> Imported:
            return self.imported(Batch(axes, sizes), sizes.get(_ROWS, 1))

        return stand_ins.fitted(read, sizes, self.model.graph, advice)

"""The records of one call, bound to an engine. A later call of the same shape reuses them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from icosa.backends.runtime.engine import INVALID, Engine, Mode, Workload
from icosa.ir.errors import IcosaError
from icosa.ir.ports import EXPONENT, bad_value, not_finite
from icosa.ir.types import Array
from icosa.serving.arrays import merged

_KEPT_BYTES = 1 << 24
_FLOAT = np.dtype(np.float32)


class Frame:
    """Its arrays are `[steps, streams, *shape]`. With `raw`, results are the served integers and their exponents."""

    def __init__(self, engine: Engine, steps: int, streams: int, raw: bool, states: Array | None = None) -> None:
        self.engine, records = engine, engine.records
        self.key, self.interface, self.raw = (steps, streams, raw), records.interface, raw
        self.states = records.states.zeros(streams) if states is None else states
        inputs, outputs = records.inputs.zeros(steps, streams), records.outputs.zeros(steps, streams)
        mode = Mode.FLOAT_INPUTS if raw else Mode.FLOAT_INPUTS | Mode.FLOAT_OUTPUTS
        self.call = Workload(self.states, inputs, outputs, np.full(streams, steps, np.int32), mode)
        self.execute = engine.bind(self.call)
        self.integers = records.inputs.unpack(inputs) | records.states.unpack(self.states[None])
        self.invalid, self.ports = self.integers[INVALID][0].data, records.interface.outputs  # `any` reads it quickly
        self.results = {
            name: x.view(_FLOAT) if not raw and self.ports[name].is_float else x
            for name, x in records.outputs.unpack(outputs).items()
            if name in self.ports or (raw and name.removesuffix(EXPONENT) in self.ports)
        }
        self.small = inputs.nbytes + outputs.nbytes + self.states.nbytes <= _KEPT_BYTES
        self._floats = [name for name, port in self.interface.inputs.items() if port.is_float]
        is_batch = steps * streams > 1
        self._reorders_inputs = is_batch and any(port.batch_axis for port in self.interface.inputs.values())
        self._reorders_outputs = is_batch and any(port.batch_axis for port in self.ports.values())
        self._direct: list[tuple[str, Array]] | None = None
        self._laid_out: list[tuple[str, Array, bool]] = []  # each result, and whether the caller gets it as int64

    def fill(self, inputs: Mapping[str, Array]) -> None:
        for name, values in inputs.items():
            if name in self._floats:
                with np.errstate(over="ignore"):
                    self.integers[name].view(_FLOAT)[...] = values.reshape(self.integers[name].shape)
            else:
                (self.interface.inputs.get(name) or self.interface.states[name]).encode(values, self.integers)

    def _merged(self, name: str, result: Array, stacked: bool) -> Array:
        return merged(result, stacked, self.ports[name.removesuffix(EXPONENT)].batch_axis)

    def lay_out(self, inputs: Mapping[str, Array], stacked: bool) -> None:
        """Prepares views in the caller's own shapes, so that the next call like this one only copies."""
        results = {name: self._merged(name, x, stacked) for name, x in self.results.items()}
        self._laid_out = [(name, x, x.dtype != _FLOAT and not self.raw) for name, x in results.items()]
        self._direct = None
        if inputs.keys() == {*self._floats} == self.interface.inputs.keys() and not self._reorders_inputs:
            targets = [(name, self.integers[name].view(_FLOAT).reshape(x.shape)) for name, x in inputs.items()]
            in_place = all(np.may_share_memory(x, self.call.inputs) for _, x in targets)
            if in_place and all(np.may_share_memory(x, self.call.outputs) for x in results.values()):
                self._direct = targets

    def serve(self, inputs: Mapping[str, Any], stacked: bool) -> dict[str, Any]:
        """The results, laid out as the inputs were. If one of those is on the engine's device, they stay there."""
        self.fill({name: x for name, x in inputs.items() if isinstance(x, np.ndarray)})
        if resident := {name: x for name, x in inputs.items() if not isinstance(x, np.ndarray)}:
            if self._reorders_outputs and not stacked:
                raise IcosaError("an output has its batch on a later axis than the first: give the inputs on the host")
            shapes = {name: (x.dtype, self._merged(name, x, stacked).shape) for name, x in self.results.items()}
            return self.engine.run_resident(self.call, resident, shapes)
        self.execute()
        self.lay_out(inputs, stacked)
        return self.take()

    def refill(self, inputs: Any) -> bool:
        """Takes float32 arrays shaped like the last call's, if that is what they are."""
        if self._direct is None or type(inputs) is not dict or len(inputs) != len(self._direct):
            return False
        for name, target in self._direct:
            x = inputs.get(name)
            if type(x) is not np.ndarray or x.shape != target.shape or x.dtype is not _FLOAT:
                return False
            target[...] = x
        return True

    def take(self) -> dict[str, Array]:
        results = {}
        for name, x, widened in self._laid_out:
            results[name] = x.astype(np.int64) if widened else x.copy()
        return results

    def check_floats(self, inputs: Mapping[str, Any]) -> None:
        """Raises if a NumPy input holds a float that its port cannot take."""
        for name in (name for name in self._floats if isinstance(inputs[name], np.ndarray)):
            port = self.interface.inputs[name]
            with np.errstate(over="ignore"):
                values = inputs[name].astype(_FLOAT, copy=False)
            if port.refused(values).any():
                if port.batch_axis:  # the position is the one in the caller's array
                    values = merged(values.reshape(1, -1, *port.node.shape), False, port.batch_axis)
                raise bad_value(name, values, port.refused(values))

    def refuse_invalid(self, inputs: Mapping[str, Any]) -> None:
        self.integers[INVALID][...] = 0
        self.check_floats(inputs)
        raise not_finite(self._floats)

    def following_states(self, stacked: bool) -> dict[str, Array]:
        """Each state's next value, named and laid out as the source model gives it."""
        results: dict[str, Array] = {}
        for name, port in self.interface.states.items():
            values = {"": port.decode(self.integers)}
            if self.raw:
                values = {
                    end: self.integers[name + end].copy() for end in ("", EXPONENT) if name + end in self.integers
                }
            results |= {port.next_name + end: merged(x, stacked, port.batch_axis) for end, x in values.items()}
        return results

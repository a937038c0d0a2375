"""The dynamic axes of a model's inputs, and their sizes: from `--shape`, the data, or an axis of the same name."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import onnx

from icosa.frontend.tensors import declared_shape, graph_inputs
from icosa.ir.errors import IcosaError
from icosa.ir.types import Shape
from icosa.serving.arrays import Declared, shape_text

type BatchAxes = Mapping[str, int]  # the batch axis of each input that has one


class Axis(NamedTuple):
    """A dynamic axis."""

    input: str
    position: int
    symbol: str  # its name in the file, if it has one

    @property
    def is_named_batch(self) -> bool:
        return "batch" in self.symbol.lower()

    @property
    def key(self) -> str:
        """Is equal for the axes that must have one size."""
        return self.symbol or f"{self.input}[{self.position}]"


def _dynamic_axes(value: onnx.ValueInfoProto) -> Iterator[Axis]:
    for position, dim in enumerate(value.type.tensor_type.shape.dim):
        if dim.dim_value <= 0:
            yield Axis(value.name, position, "" if dim.dim_param in ("?", "None", "-1") else dim.dim_param)


def declared_shapes(graph: onnx.GraphProto) -> dict[str, Declared]:
    return {value.name: declared_shape(value) for value in graph_inputs(graph)}


def check_shapes(declared: Mapping[str, Declared], fixed: Mapping[str, Sequence[int]]) -> None:
    """Refuses a `--shape` that is no shape, or that contradicts the file."""
    for name, sizes in fixed.items():
        if name not in declared:
            raise IcosaError(f"--shape names {name}, which is no input: the model has {', '.join(declared)}")
        if not isinstance(sizes, Sequence) or not all(isinstance(n, Integral) and int(n) > 0 for n in sizes):
            raise IcosaError(f"--shape for {name} takes a list of sizes from 1 up, not {sizes!r}")
        own = declared[name]
        if len(sizes) != len(own) or any(n not in (None, size) for n, size in zip(own, sizes, strict=True)):
            raise IcosaError(f"--shape gives {name} as {shape_text(sizes)}, but the model declares {shape_text(own)}")


class InputAxes:
    """`fixed` has the shapes from `--shape`, and `known` those of the data."""

    def __init__(self, graph: onnx.GraphProto, fixed: Mapping[str, Sequence[int]], known: Mapping[str, Shape]) -> None:
        self.declared = declared_shapes(graph)
        self.dynamic = [axis for value in graph_inputs(graph) for axis in _dynamic_axes(value)]
        self._in_data = {x: known[x.input][x.position - self._rank(x)] for x in self.dynamic if self._is_in(known, x)}
        self._fixed: dict[str, int] = {}
        for axis in (axis for axis in self.dynamic if axis.input in fixed):
            self._fixed.setdefault(axis.key, int(fixed[axis.input][axis.position]))
        self._own = {x: int(fixed[x.input][x.position]) for x in self.dynamic if x.input in fixed}
        for axis, size in self._own.items():
            if axis.position and size != 1 and self._in_data.get(axis, size) != size:
                given, found = shape_text(fixed[axis.input]), shape_text(known[axis.input])
                raise IcosaError(f"--shape gives {axis.input} as {given}, but in the data it is {found}")

    def _rank(self, axis: Axis) -> int:
        return len(self.declared[axis.input])

    def _is_in(self, known: Mapping[str, Shape], axis: Axis) -> bool:
        """Whether the data shows the axis. Calls may be stacked on one more axis in front."""
        return len(known.get(axis.input, ())) - self._rank(axis) in (0, 1)

    def fixed_size(self, axis: Axis) -> int | None:
        """The size that `--shape` gives the axis, or one of the same name."""
        return self._own.get(axis) or self._fixed.get(axis.key)

    def is_fixed(self, batch: BatchAxes) -> bool:
        """Whether `--shape` gives the size of this batch."""
        return any(self.fixed_size(axis) for axis in self.dynamic if batch.get(axis.input) == axis.position)

    def size(self, axis: Axis) -> int | None:
        """The size of an axis that is not served as the batch, if anything gives it."""
        alike = (size for other, size in self._in_data.items() if other.key == axis.key)
        found = self.fixed_size(axis) or self._in_data.get(axis) or next(alike, None)
        return found or (1 if axis.is_named_batch else None)

    def shapes(self, batch: BatchAxes, rows: int, guesses: Mapping[str, int]) -> dict[str, Shape]:
        """Each input's shape for that many rows. `guesses` has sizes by key, for the axes that nothing else gives."""
        shapes = {name: [n or 0 for n in sizes] for name, sizes in self.declared.items()}
        for axis in self.dynamic:
            size = rows if batch.get(axis.input) == axis.position else self.size(axis) or guesses.get(axis.key)
            if size is None:
                raise IcosaError(
                    f"input {axis.input} has a dynamic axis besides the batch: give data that fixes its size, "
                    f"or {self.option(axis.input)}"
                )
            shapes[axis.input][axis.position] = size
        return {name: tuple(sizes) for name, sizes in shapes.items()}

    def option(self, name: str) -> str:
        """How to fix an input's shape, for a message."""
        sizes = ",".join(str(n or "SIZE") for n in self.declared[name])
        return f"--shape {name}={sizes}"

    def batch_with(self, first: Axis, states: Container[str]) -> tuple[dict[str, int], dict[str, int]]:
        """If that axis is the batch: the axes that then are too, and those that only may be."""
        taken = {axis.symbol for axis in self.dynamic if axis.input == first.input and axis != first} - {""}
        others = [x for x in self.dynamic if x.input != first.input and self.fixed_size(x) in (None, 1)]
        certain = {x.input: x.position for x in others if x.position == first.position == 0 and x.symbol not in taken}
        certain |= {x.input: x.position for x in reversed(others) if x.key == first.key}
        rows = self._in_data.get(first)
        counts = Counter(axis.input for axis in self.dynamic)
        possible: dict[str, int] = {}
        for axis in sorted(others, key=lambda x: x.position != first.position):
            if rows and axis in self._in_data and axis.input not in states:
                is_alike = self._in_data[axis] == rows
            else:
                is_alike = counts[axis.input] == 1 or axis.position == first.position
            if is_alike and axis.input not in certain and axis.symbol not in taken:
                possible.setdefault(axis.input, axis.position)
        return {first.input: first.position} | certain, possible

"""Positions in a flat tensor as an offset and a stride for each axis. They take no memory, whatever their number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from icosa.ir.types import Array, Shape


def _row_major(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Strided:
    """Element `[i, j, ...]` is at `offset + i * strides[0] + j * strides[1] + ...`. Strides have any sign."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def whole(shape: Sequence[int]) -> Strided:
        """Every element of a tensor, in order."""
        return Strided(tuple(shape), _row_major(tuple(shape)))

    @staticmethod
    def of_indices(index: Array) -> Strided | None:
        """The same positions in the same order, if they are strided. Its shape need not be that of `index`."""
        starts, axes = index.ravel(), []
        while len(starts) > 1:
            steps = np.diff(starts)
            breaks = np.flatnonzero(steps != steps[0]) + 1
            size = int(np.gcd.reduce(breaks, initial=len(starts)))
            if size == 1:
                return None
            axes.append((size, int(steps[0])))
            starts = starts[::size]
        return Strided._of_axes(axes[::-1], int(starts[0]))

    @staticmethod
    def _of_axes(axes: Sequence[tuple[int, int]], offset: int) -> Strided:
        return Strided(tuple(size for size, _ in axes), tuple(stride for _, stride in axes), offset)

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The size and stride of each."""
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest position and the highest."""
        spans = [(size - 1) * stride for size, stride in self.axes]
        return self.offset + sum(min(span, 0) for span in spans), self.offset + sum(max(span, 0) for span in spans)

    def indices(self) -> Array:
        index = np.array(self.offset, np.int64)
        for size, stride in self.axes:
            index = index[..., None] + stride * np.arange(size)
        return index

    def merged(self) -> Strided:
        """The same positions in the same order, with as few axes as can be."""
        axes: list[tuple[int, int]] = []
        for size, stride in self.axes:
            if axes and axes[-1][1] == size * stride:
                axes[-1] = axes[-1][0] * size, stride
            elif size > 1:
                axes.append((size, stride))
        return Strided._of_axes(axes, self.offset)

    def transposed(self, order: Sequence[int]) -> Strided:
        return Strided._of_axes([self.axes[axis] for axis in order], self.offset)

    def sliced(self, axis: int, start: int, stop: int) -> Strided:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return Strided(shape, self.strides, self.offset + start * self.strides[axis])

    def broadcast(self, shape: Sequence[int]) -> Strided:
        own = [stride if size > 1 else 0 for size, stride in self.axes]
        return Strided(tuple(shape), (*(0,) * (len(shape) - len(own)), *own), self.offset)

    def select(self, chosen: Strided) -> Strided | None:
        """The positions of those elements, counted in order, that `chosen` picks, if they are still strided.

        A count is a number with one digit for each axis here. Each axis of `chosen` must step digits with no carry.
        """
        own = self.merged()
        units = _row_major(own.shape)
        first = [chosen.offset // unit % size for unit, size in zip(units, own.shape, strict=True)]
        lowest, highest, axes = list(first), list(first), []
        pending = chosen.merged().axes
        while pending:
            size, stride = pending.pop()
            if stride == 0:
                axes.append((size, 0))
                continue
            digit = next(digit for digit, unit in enumerate(units) if unit <= abs(stride))
            step, remainder = divmod(stride, units[digit])
            within = min(size, -(-own.shape[digit] // abs(step)))  # steps before the digit is used up
            if remainder or size % within or (within == 1 < size):
                return None
            if within < size:
                pending.append((size // within, stride * within))
            (highest if step > 0 else lowest)[digit] += (within - 1) * step
            axes.append((within, step * own.strides[digit]))
        if min(lowest, default=0) < 0 or any(high >= size for high, size in zip(highest, own.shape, strict=True)):
            return None
        offset = own.offset + sum(digit * stride for digit, stride in zip(first, own.strides, strict=True))
        return Strided._of_axes(axes[::-1], offset).merged()

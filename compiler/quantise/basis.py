"""The change of basis that a map's input goes through before its weights are snapped.

Each channel is shifted by a power of two, and runs of adjacent blocks may then be mixed by a Hadamard transform. Both
need only shifts and adds at serving, and the weights take the inverse, so the float product is unchanged.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import hadamard

from icosa.ir.types import Array

UNREAD = -128  # the shift of a channel that has no weights, so that a huge value there costs the others nothing
SHARED_SPREAD = 10  # octaves that shifts may span under one exponent: 12 of a rough row's 22 bits are left
_WIDEST_SHIFT = 40
_LEAST_SPREAD = 1.5  # octaves: channels that are closer in size than this are left alone
_LONGEST_RUN = 64  # blocks
_LONGEST_TAIL = 1 / 16  # the share of a row that may be left unmixed, if one group reads all of it
MIXING_GAIN = 0.8  # a transform must cut the expected error energy to this share


@dataclass(frozen=True)
class Basis:
    shifts: Array | None = None  # [input blocks, 4]: each channel is multiplied by 2 to this power
    run: int = 1  # how many adjacent blocks a Hadamard transform mixes

    @property
    def spread(self) -> int:
        """The octaves from the least shift to the greatest, among the channels that are read."""
        return 0 if self.shifts is None else int(np.ptp(self.shifts[self.shifts != UNREAD]))

    def _scaled(self, blocks: Array, route: Array, sign: int) -> Array:
        """Multiplies `blocks [groups, rows, fan_in, 4]` by 2 to the power of `sign * shift`. Unread channels give 0."""
        if self.shifts is None:
            return blocks
        factors = np.where(self.shifts == UNREAD, 0, np.ldexp(1.0, sign * self.shifts.astype(np.int32)))
        return np.asarray(blocks * factors.astype(np.float32)[route][:, None])

    @property
    def tail_shift(self) -> int:
        """Blocks after the last whole run are not mixed. They are shifted up to about the size of those that are."""
        return self.run.bit_length() // 2

    def _mixed(self, blocks: Array, inverse: bool = False) -> Array:
        """Mixes `blocks [..., fan_in, 4]` as inputs are. The matrix is symmetric, so weights take its inverse."""
        if self.run == 1:
            return blocks
        matrix, tail_gain = np.kron(hadamard(self.run), np.eye(4)).astype(np.float32), 2.0**self.tail_shift
        if inverse:
            matrix, tail_gain = matrix / self.run, 1 / tail_gain
        runs, tail = np.split(blocks, [blocks.shape[-2] // self.run * self.run], -2)
        mixed = np.asarray(runs.reshape(-1, 4 * self.run) @ matrix).reshape(runs.shape)
        return np.concatenate([mixed, tail * tail_gain], -2) if tail.size else mixed

    def of_inputs(self, x: Array, route: Array) -> Array:
        """Changes each group's input rows, `[groups, rows, fan_in, 4]`, as the served program does."""
        return self._mixed(self._scaled(x, route, 1))

    def of_weights(self, weights: Array, route: Array) -> Array:
        """The weights `[outputs, fan_in, 4]` that give the same product on changed inputs."""
        grouped = weights.reshape(len(route), -1, *weights.shape[1:])
        return self._mixed(self._scaled(grouped, route, -1), inverse=True).reshape(weights.shape)

    def restored(self, weights: Array, route: Array) -> Array:
        """The inverse of `of_weights`."""
        grouped = weights.reshape(len(route), -1, *weights.shape[1:])
        return self._scaled(self._mixed(grouped), route, 1).reshape(weights.shape)


@dataclass(frozen=True)
class Channels:
    """The energy of each input channel of a static map, as `[input blocks, 4]`."""

    weights: Array  # its share of each output's weights, summed. An output has its own exponent, so all count alike
    inputs: Array | None  # its mean square, if there is data

    @staticmethod
    def of(weights: Array, route: Array, blocks: int, components: int, mean_squares: Array | None) -> Channels:
        """`mean_squares` is `[groups, fan_in, 4]`. A quaternion meets all of a block, so its channels count as one."""
        grouped = weights.reshape(len(route), -1, *weights.shape[1:])
        columns, inputs = np.zeros((blocks, 4)), np.zeros((blocks, 4))
        sizes = np.einsum("gofc,gofc->go", grouped, grouped, dtype=np.float64)
        shares = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)
        np.add.at(columns, route, np.einsum("gofc,gofc,go->gfc", grouped, grouped, shares, dtype=np.float64))
        if mean_squares is not None:
            np.maximum.at(inputs, route, mean_squares)
        if components == 4:
            columns, inputs = (x.mean(1, keepdims=True).repeat(4, 1) for x in (columns, inputs))
        return Channels(columns, inputs if inputs[columns > 0].any() else None)


def channel_shifts(channels: Channels) -> Array | None:
    """Shifts that share each channel's importance evenly between its weights and its input.

    With no data, all channels are taken to matter equally, so the weights are levelled. Both rounding errors then stay
    in proportion to what the channels add to the result, whatever their sizes are.
    """
    read = channels.weights > 0
    if not read.any():
        return None
    octaves = np.log2(channels.weights[read]) / 2
    if channels.inputs is not None:
        importance = (channels.weights * channels.inputs)[read]
        floor = np.median(importance[importance > 0]) / 16  # a channel that was quiet in the data may not stay so
        octaves -= np.log2(importance.clip(floor)) / 4
    if read.all() and np.ptp(octaves) < _LEAST_SPREAD:
        return None
    shifts = np.full(read.shape, UNREAD, np.int8)
    shifts[read] = np.rint(octaves - np.median(octaves)).clip(-_WIDEST_SHIFT, _WIDEST_SHIFT)
    return shifts


def _reads_runs(route: Array, run: int) -> bool:
    if route.shape[1] % run:
        return False
    runs = route.reshape(-1, run)
    return bool((runs == runs[:, :1] // run * run + np.arange(run)).all())


def longest_run(route: Array, blocks: int) -> int:
    """The longest runs that every group reads whole, so that mixing them makes no output read another input."""
    run, is_whole_row = _LONGEST_RUN, np.array_equal(route, np.arange(blocks)[None])
    while run > 1 and not (blocks % run <= blocks * _LONGEST_TAIL if is_whole_row else _reads_runs(route, run)):
        run //= 2
    return run


def mixing_helps_weights(channels: Channels, basis: Basis) -> bool:
    """A block's error is in proportion to its weights, and meets all of its inputs. A mixed run acts as one block."""
    if channels.inputs is None:
        return False
    squares = 1.0 if basis.shifts is None else np.ldexp(1.0, 2 * basis.shifts.astype(np.int32))
    weights, inputs = (channels.weights / squares).sum(1), (channels.inputs * squares).sum(1)
    starts = np.arange(0, len(weights), basis.run)
    mixed = np.add.reduceat(weights, starts) @ (np.add.reduceat(inputs, starts) / np.diff(starts, append=len(inputs)))
    return bool(mixed < MIXING_GAIN * (weights @ inputs))

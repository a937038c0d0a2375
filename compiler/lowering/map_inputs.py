"""Prepares a map's input as its `Reading` says: channel shifts, a Hadamard transform, groups apart, and two bands."""

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, constant
from icosa.ir.types import Array
from icosa.lowering.scaled import ROUGH_SLACK, Scaled, offset
from icosa.quantise.basis import SHARED_SPREAD, Basis

_BAND_OCTAVES = 4  # the upper band holds the values within this many octaves of a row's largest


def _shifted(x: Scaled, basis: Basis, name: str) -> Scaled:
    """Multiplies each channel by 2 to the power of its shift."""
    if basis.shifts is None:
        return x
    shifts = basis.shifts.ravel().astype(np.int64)
    top, spread = int(shifts.max()), basis.spread
    if x.rough and x.slack <= ROUGH_SLACK and spread <= SHARED_SPREAD and not x.varies_along([1]):
        down = constant((top - shifts).clip(0, 31), f"{name}.input_shift")
        return Scaled(x.m >> down, offset(x.e, top), min(x.slack + spread, ROUGH_SLACK), rough=True)
    return Scaled(x.normal.m, x.normal.e + constant(shifts, f"{name}.input_shift"), 0)


def _butterfly(m: Node, stages: int) -> Node:
    """The Hadamard transform of each run of 2^`stages` blocks in a row, as sums and differences."""
    shape, is_difference = m.shape, constant(np.array([[0], [1]]))
    for stage in range(stages):
        pairs = build.reshape(m, shape[0], -1, 2, 4 << stage)
        first, second = build.sliced(pairs, 2, 0, 1), build.sliced(pairs, 2, 1, 2)
        m = first + build.select(is_difference, -second, second)
    return build.reshape(m, *shape)


def _mixed(x: Scaled, basis: Basis) -> Scaled:
    if basis.run == 1:
        return x
    x, stages, width = x.aligned([1]), basis.run.bit_length() - 1, x.m.shape[1]
    m, in_runs = x.m >> (stages + 1), width - width % (4 * basis.run)
    mixed = _butterfly(build.sliced(m, 1, 0, in_runs), stages)
    if in_runs < width:
        mixed = build.concat([mixed, build.sliced(m, 1, in_runs, width) << basis.tail_shift], 1)
    return Scaled(mixed, offset(x.e, stages + 1), x.slack + stages, rough=True)


def in_basis(x: Scaled, basis: Basis, name: str) -> Scaled:
    """Changes rows `[rows, channels]` as `Basis.of_inputs` does."""
    return _mixed(_shifted(x, basis, name), basis)


def restored(weights: Scaled, basis: Basis, name: str) -> Scaled:
    """Changes rows of weights as `Basis.restored` does."""
    return _shifted(_mixed(weights, basis), basis, name)


def groups_apart(x: Scaled, route: Array, is_used: Array) -> tuple[Scaled, Array]:
    """Gives each group its own copy of its inputs, as `[rows, groups, channels]`, and the route that reads those.

    A slot that only pads a group copies one that it uses, so that no stranger sets the group's exponent.
    """
    stand_ins = np.take_along_axis(route, is_used.argmax(1, keepdims=True), 1)
    positions = 4 * np.where(is_used, route, stand_ins)[..., None] + np.arange(4)
    gathered = x.normal.moved(lambda part: build.take(part, positions.reshape(len(route), -1), 1))
    return gathered, np.arange(route.size).reshape(route.shape)


def bands(x: Scaled) -> tuple[Scaled, Scaled]:
    """Splits values that share an exponent along their last axis into the large ones and the rest.

    Splitting each value into high and low bits would gain nothing, since a table's entries are themselves rounded to
    the last bit of the input. Only a zero is read exactly.
    """
    size = abs(x.m)
    is_large: Node = size > (build.reduce_max(size, [len(x.m.shape) - 1]) >> _BAND_OCTAVES)
    large, small = build.select(is_large, x.m, 0), build.select(is_large, 0, x.m)
    return Scaled(large, x.e, x.slack, rough=True), Scaled(small, x.e, x.slack, rough=True)

"""A rolled loop, as four ops in an otherwise flat graph.

    %turn = loop %count                    counts from 0. The count may be known only at run time
    %h    = carry %initial, %turn          a value at the start of each turn
    %next = ...                            whatever reads %turn or %h is in the loop's body
    %end  = end_loop %turn, %h, %next      pairs each carry with its value for the next turn
    %last = after %h, %end                 the carry once the turns are over

The meanings here are those of the first turn. `ir/loops.py` takes the rest.
"""

from typing import Any

import numpy as np

from icosa.ir.ops.declaration import OTHER, Ranges, Types, align_rank, declare, hull, require
from icosa.ir.types import I32, Array, Attributes, Bounds, Type

_COUNT = Type(I32, ())


def _loop_type(types: Types, _: Attributes) -> Type:
    require(types[0] == _COUNT, "its count must be one integer")
    return _COUNT


def _loop_bounds(ranges: Ranges, *_: object) -> Bounds:
    ((fewest, most),) = ranges
    require(fewest >= 0, "its count may be negative")
    return 0, max(most - 1, 0)


def _carry_type(types: Types, a: Attributes) -> Type:
    initial = types[0]
    require(np.broadcast_shapes(initial.shape, a["shape"]) == a["shape"], f"{initial} is larger than its result")
    require(len(a["range"]) == (2 if initial.dtype == I32 else 0), "an integer needs a range, and a float has none")
    return Type(initial.dtype, a["shape"])


def _carry(initial: Array, _: Array, shape: tuple[int, ...], **__: Any) -> Array:
    return np.broadcast_to(align_rank(initial, len(shape)), (len(initial), *shape))


def _carry_bounds(ranges: Ranges, _: Types, a: Attributes) -> Bounds:
    declared: Bounds = a["range"]
    require(hull([ranges[0], declared]) == declared, "it may start outside its range")
    return declared


def _end_type(types: Types, _: Attributes) -> Type:
    require(len(types) > 1 and types[1::2] == types[2::2], "each carry needs a next value of its own type")
    return _COUNT


def _end_bounds(ranges: Ranges, *_: object) -> Bounds:
    for declared, following in zip(ranges[1::2], ranges[2::2], strict=True):
        require(hull([declared, following]) == declared, "a carry may leave its range")
    return 0, 0


declare("loop", 1, {}, OTHER, _loop_type, np.zeros_like, _loop_bounds)
declare("carry", 2, {"shape": tuple, "range": tuple}, OTHER, _carry_type, _carry, _carry_bounds)
declare("end_loop", None, {}, OTHER, _end_type, lambda turn, *_: np.zeros_like(turn), _end_bounds)
declare("after", 2, {}, OTHER, lambda types, _: types[0], lambda carry, _: carry, lambda ranges, *_: ranges[0])

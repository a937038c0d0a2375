"""What declaring an op takes, and the helpers that declarations share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from icosa.ir.errors import IRError
from icosa.ir.types import Array, Attributes, Bounds, Type

ELEMENTWISE, LAYOUT, OTHER = "elementwise", "layout", "other"
type Types = Sequence[Type]
type Ranges = Sequence[Bounds]


@dataclass(frozen=True)
class Op:
    """An op with a `bounds` rule is an integer primitive: it alone may appear in a served program."""

    name: str
    operands: int | None  # None: one or more
    attributes: dict[str, type]
    kind: str
    infer: Callable[[Types, Attributes], Type]
    meaning: Callable[..., Array]
    bounds: Callable[[Ranges, Types, Attributes], Bounds] | None = None


OPS: dict[str, Op] = {}


def declare(*fields: Any) -> None:
    OPS[fields[0]] = Op(*fields)


def require(condition: object, message: str) -> None:
    if not condition:
        raise IRError(message)


def common_dtype(types: Types) -> str:
    require(len({t.dtype for t in types}) == 1, "operands differ in type")
    return types[0].dtype


def hull(ranges: Ranges) -> Bounds:
    return min(r[0] for r in ranges), max(r[1] for r in ranges)


def magnitude(bounds: Bounds) -> int:
    return max(-bounds[0], bounds[1])


def checked_axis(t: Type, axis: int) -> int:
    require(0 <= axis < len(t.shape), f"{t} has no axis {axis}")
    return axis


def replaced(t: Type, axis: int, *sizes: int) -> Type:
    return Type(t.dtype, (*t.shape[: checked_axis(t, axis)], *sizes, *t.shape[axis + 1 :]))


def align_rank(x: Array, rank: int) -> Array:
    """`x` with unit axes inserted after the sample axis, so that it broadcasts against values of `rank` axes."""
    return x.reshape(len(x), *(1,) * (rank + 1 - x.ndim), *x.shape[1:])


def per_sample(arrays: Sequence[Array]) -> list[Array]:
    count = max(map(len, arrays))
    return [np.broadcast_to(x, (count, *x.shape[1:])) for x in arrays]

"""The op that stands for a source op with no form in the IR."""

from typing import Any

from icosa.ir.errors import IRError
from icosa.ir.ops.declaration import OTHER, declare
from icosa.ir.types import Array, Type


def _no_meaning(*_: Array, name: str, **__: Any) -> Array:
    raise IRError(f"{name} cannot be evaluated")


# A source op with no form here. `reason` is "unknown" (its inside cannot be seen), "unsupported", or "inherited"
# (it only stands for a value whose shape one of those left unknown).
declare(
    "opaque",
    None,
    {"name": str, "reason": str, "dtype": str, "shape": tuple},
    OTHER,
    lambda _, a: Type(a["dtype"], a["shape"]),
    _no_meaning,
)

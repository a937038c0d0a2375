"""Types, attributes and source locations."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from icosa.ir.encodings import ENCODINGS, PAIR
from icosa.ir.errors import IRError

F32, I32, ICOSIAN = "f32", "i32", PAIR.dtype  # every weight encoding is a type
MAX_ELEMENTS = 1 << 29
LIMIT = (1 << 30) - 1  # a value within this bound can be negated, and added to another, in 32 bits

type Array = NDArray[Any]
type Shape = tuple[int, ...]
type Attributes = Mapping[str, Any]
type Bounds = tuple[int, int]


class _TypeFields(NamedTuple):
    dtype: str
    shape: Shape
    size: int


class Type(_TypeFields):
    __slots__ = ()

    def __new__(cls, dtype: str, shape: Iterable[int]) -> Type:
        sizes = tuple(map(int, shape))
        self = super().__new__(cls, dtype, sizes, math.prod(sizes))
        if dtype not in (F32, I32, *ENCODINGS) or min(sizes, default=0) < 0:
            raise IRError(f"{self} is not a type")
        if self.size > MAX_ELEMENTS:
            raise IRError(f"a tensor of type {self} is over the limit of {MAX_ELEMENTS:,} elements")
        return self

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Share(NamedTuple):
    """`part` out of `whole`, unreduced."""

    part: int
    whole: int

    def __str__(self) -> str:
        return f"{self.part}/{self.whole}"


@dataclass(frozen=True)
class Location:
    """Where an op came from: a file's name and line, and a module path. No artifact holds the last two fields."""

    file: str = ""
    line: int = 0
    scope: str = ""
    code: str = field(default="", compare=False)
    path: str = field(default="", compare=False)

    def __str__(self) -> str:
        scope = f"layer {self.scope}" if self.scope and not self.scope.strip("0123456789.*") else self.scope
        return "  ".join(filter(None, (f"{self.file}:{self.line}" if self.line else self.file, scope)))

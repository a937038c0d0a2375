"""What a schedule is made of: flat vectors of 32-bit integers, with one class for each way of making one."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal

from icosa.backends.kernels.maps import MapKernel
from icosa.backends.schedule.views import View
from icosa.ir.graph import Node
from icosa.ir.types import Bounds

type RecordName = Literal["inputs", "outputs", "states"]


@dataclass(frozen=True)
class Live:
    """Only the first `count` elements of each row of `row_size` need be computed, or read by a reduction."""

    count: View
    row_size: int


@dataclass(eq=False)
class Vector:
    size: int
    operands: list[View] = field(default_factory=list)
    _: KW_ONLY
    in_memory: bool = False  # if not, it may stay in a register, or be fused into its reader's loop
    waits_for: list[Vector] = field(default_factory=list)  # which it must follow, though it does not read them
    live: Live | None = None
    is_pointwise: ClassVar[bool] = False  # whether each element is computed alone, in one loop over the positions

    @property
    def in_register(self) -> bool:
        return self.size == 1 and not self.in_memory

    @property
    def home(self) -> Vector:
        """The vector that owns the memory in which this one lies."""
        return self

    @property
    def views(self) -> list[View]:
        """All that it reads."""
        return [*self.operands, self.live.count] if self.live else self.operands

    @property
    def needs(self) -> list[Vector]:
        return [*(view.vector for view in self.views), *self.waits_for]


@dataclass(eq=False, kw_only=True)
class Constant(Vector):
    node: Node


@dataclass(eq=False, kw_only=True)
class Stored(Vector):
    """A vector that always lies in memory. As itself, it is a buffer that other steps fill."""

    in_memory: bool = True


@dataclass(eq=False, kw_only=True)
class Field(Stored):
    """A tensor in one of the caller's records."""

    record: RecordName
    name: str


@dataclass(eq=False, kw_only=True)
class Pointwise(Vector):
    """An elementwise primitive, or `copy`."""

    op: str
    attributes: dict[str, Any] = field(default_factory=dict)
    is_pointwise = True


@dataclass(eq=False, kw_only=True)
class TableRead(Vector):
    """With the operands `table` and `index`: element i lies `index[i] * stride` after the table's place i."""

    stride: int
    is_pointwise = True


@dataclass(eq=False, kw_only=True)
class Store(Stored):
    """Copies its operand into part of another vector. With no operand, it writes zeros."""

    target: Vector
    start: int = 0
    is_pointwise = True

    @property
    def home(self) -> Vector:
        return self.target.home


@dataclass(eq=False, kw_only=True)
class Joined(Stored):
    """Its operands, end to end."""


@dataclass(eq=False, kw_only=True)
class Reduction(Vector):
    """Each element combines one row of its operand."""

    op: Literal["add", "max"]


@dataclass(eq=False, kw_only=True)
class TopK(Stored):
    k: int
    bounds: Bounds  # of its operand
    ordered: bool  # if not, any order of the k will do


@dataclass(eq=False, kw_only=True)
class Map(Stored):
    kernel: MapKernel


@dataclass(eq=False, kw_only=True)
class Contraction(Stored):
    """The IR's `contract` or `contract_max`. Its operands are whole vectors."""

    node: Node


@dataclass(eq=False, kw_only=True)
class CacheProduct(Stored):
    """The IR's `key_scores` or `value_sum`. Its operands are whole vectors."""

    node: Node

    @property
    def heads(self) -> int:
        """Of all the groups."""
        return self.node.shape[0] * self.node.shape[1]

    @property
    def places(self) -> int:
        return (self.node if self.node.op == "key_scores" else self.node.inputs[0]).shape[2]


@dataclass(eq=False, kw_only=True)
class Updated(Stored):
    """With the operands `table`, `rows` and `start`: the table, written from `start * stride` on in each block."""

    blocks: int
    stride: int
    in_place: bool = False

    @property
    def home(self) -> Vector:
        return self.operands[0].vector.home if self.in_place else self


@dataclass(eq=False, kw_only=True)
class Turn(Vector):
    """Begins a loop, and counts its turns. Its operand is their number."""


@dataclass(eq=False, kw_only=True)
class Carry(Stored):
    """A loop's variable. It starts as its operand, or with none as whatever its memory holds."""


@dataclass(eq=False, kw_only=True)
class LoopEnd(Vector):
    """Gives each of the `carries` the operand in the same position, and ends the turn."""

    turn: Turn
    carries: list[Carry]


@dataclass(eq=False, kw_only=True)
class After(Stored):
    """Its operand, a carry, once that one's loop has ended."""

    @property
    def home(self) -> Vector:
        return self.operands[0].vector

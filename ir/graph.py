"""Nodes and programs. A node is an op and the one value that it gives; nodes are never changed once built."""

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from icosa.ir.errors import IRError
from icosa.ir.loops import Loop, find_loops
from icosa.ir.ops import ELEMENTWISE, LAYOUT, OPS, align_rank, require
from icosa.ir.strided import Strided
from icosa.ir.types import F32, I32, LIMIT, Array, Attributes, Bounds, Location, Shape, Type

CONST, INPUT, STATE = "const", "input", "state"
# Ops that a rule must see even when their operands are weights, as in softmax(parameter).
_JUDGED = frozenset({"exp", "sigmoid", "tanh", "softplus", "erf", "opaque"})
_NOWHERE = Location()
_REMADE_ELEMENTS = 1 << 16
_serials = itertools.count()
_location: ContextVar[Location | None] = ContextVar("location", default=None)


class at:
    """Nodes built inside come from `location`."""

    def __init__(self, location: Location | None) -> None:
        self._location = location

    def __enter__(self) -> None:
        self._token = _location.set(self._location)

    def __exit__(self, *_: object) -> None:
        _location.reset(self._token)


def current_location() -> Location:
    return _location.get() or _NOWHERE


class Remade:
    """A large constant's values, which are made again whenever they are read and nobody else holds them."""

    def __init__(self, make_values: Callable[[], Array]) -> None:
        self._make_values = make_values
        self._held: Callable[[], Array | None] = lambda: None

    def __call__(self) -> Array:
        values = self._held()
        if values is None:
            values = self._make_values()
            self._held = weakref.ref(values)
        return values


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """Operators build further nodes, so a lowering reads as the arithmetic that it stands for."""

    op: str
    inputs: tuple[Node, ...]
    attributes: Attributes
    type: Type
    name: str = ""
    data: Array | Callable[[], Array] | None = None  # of a constant, or what reads it, unless it is missing
    proven: Bounds | None = None  # the range of an integer, where that is known
    location: Location = field(default_factory=current_location)
    serial: int = field(default_factory=_serials.__next__)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def array(self) -> Array:
        if self.data is None:
            raise IRError(f"{self.name or self.op} is not a known constant")
        if isinstance(self.data, Remade):
            return self.data()
        if callable(self.data):
            self.data = self.data()
        return self.data

    @property
    def bounds(self) -> Bounds:
        if self.proven is None:
            raise IRError(f"the range of {self.name or self.op} is not proved")
        return self.proven

    @property
    def weights(self) -> Node:
        """A map's weights."""
        return self.inputs[1]

    @property
    def route(self) -> Node:
        """The input blocks that a map reads."""
        return self.inputs[2]

    @property
    def table(self) -> Node:
        """What a `take` or `take_along` reads from, or an `update` writes to."""
        return self.inputs[0]

    @property
    def index(self) -> Node:
        """Where in its table an op reads or writes."""
        return self.inputs[-1]

    @property
    def elementwise(self) -> bool:
        return self.op in OPS and OPS[self.op].kind == ELEMENTWISE

    @property
    def rearranges(self) -> bool:
        """Whether each element is a fixed element of the first operand."""
        if self.op in ("take", "take_along"):
            return self.inputs[1].data is not None
        return self.op in OPS and OPS[self.op].kind == LAYOUT and self.op != "concat"

    @property
    def strided(self) -> Strided | None:
        """Where each element lies in the first operand, if this node `rearranges` it by strides."""
        source, given = Strided.whole(self.inputs[0].shape), self.attributes
        match self.op:
            case "reshape":
                return Strided.whole(self.shape)
            case "transpose":
                return source.transposed(given["order"])
            case "broadcast":
                return source.broadcast(self.shape)
            case "slice":
                return source.sliced(**given)
            case "view":
                return Strided(**given)
        return None

    def rearrange(self, array: Array) -> Array:
        """What this node, which `rearranges`, makes of `array` as its first operand."""
        return np.asarray(self.evaluate([array[None], *(index.array[None] for index in self.inputs[1:])])[0])

    def evaluate(self, operands: Sequence[Array]) -> Array:
        """The op's meaning, on arrays with a leading axis of samples."""
        if self.elementwise:
            operands = [align_rank(x, len(self.shape)) for x in operands]
        return OPS[self.op].meaning(*operands, **self.attributes)

    def on(self, operands: Sequence[Node]) -> Node:
        """The same op on other operands."""
        return self if tuple(operands) == self.inputs else make(self.op, *operands, **self.attributes)

    def __repr__(self) -> str:
        return f"<{self.op} {self.name} {self.type}>"

    def __add__(self, other: Operand) -> Node:
        return make("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return make("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return make("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return make("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return make("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return make("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return make("div", other, self)

    def __neg__(self) -> Node:
        return make("neg", self)

    def __abs__(self) -> Node:
        return make("abs", self)

    def __and__(self, other: Operand) -> Node:
        return make("and", self, other)

    def __lshift__(self, other: Operand) -> Node:
        return make("shl", self, other)

    def __rshift__(self, other: Operand) -> Node:
        return make("shr", self, other)

    def __lt__(self, other: Operand) -> Node:
        return make("less", self, other)

    def __gt__(self, other: Operand) -> Node:
        return make("less", other, self)


type Operand = Node | int | float


def constant(value: Any, name: str = "", dtype: str | None = None) -> Node:
    """A constant. Floats are held as float32, and integers and booleans as int64."""
    array = np.asarray(value)
    dtype = dtype or (I32 if array.dtype.kind in "biu" else F32)
    with np.errstate(over="ignore"):
        array = array.astype({F32: np.float32, I32: np.int64}.get(dtype, np.uint32), copy=False)
    proven = (int(array.min()), int(array.max())) if dtype != F32 and array.size else None
    return Node(CONST, (), {}, Type(dtype, array.shape), name, array, proven)


def remade_constant(make_values: Callable[[], Array], type_: Type, name: str = "") -> Node:
    """A float constant that, if it is large, takes memory only while it is in use."""
    if type_.size < _REMADE_ELEMENTS:
        return constant(make_values(), name)
    return Node(CONST, (), {}, type_, name, Remade(make_values))


def placeholder(name: str, type_: Type, bounds: Bounds | None = None, is_state: bool = False) -> Node:
    """An input. The caller keeps an integer within `bounds`. State is fed by an output of the step before."""
    attributes: dict[str, Any] = {"range": bounds} if bounds else {}
    return Node(INPUT, (), attributes | ({STATE: True} if is_state else {}), type_, name, proven=bounds)


def next_name(state: str) -> str:
    """The name of the output that feeds a state."""
    return f"next_{state}"


@lru_cache(maxsize=1 << 12, typed=True)
def _infer(op: str, types: tuple[Type, ...], /, **attributes: Any) -> Type:
    require(op in OPS, f"there is no op {op!r}")
    declared = OPS[op]
    try:
        require(len(types) == declared.operands or declared.operands is None, f"it takes {declared.operands} operands")
        require(types or op == "opaque", "it needs an operand")
        given = {name: type(value) for name, value in attributes.items()}
        require(given == declared.attributes, f"its attributes are: {', '.join(declared.attributes) or 'none'}")
        return declared.infer(types, attributes)
    except (IRError, ValueError) as error:
        raise IRError(f"{op} of {', '.join(map(str, types))}: {error}") from None


def infer(op: str, inputs: Sequence[Node], attributes: Attributes) -> Type:
    return _infer(op, tuple([x.type for x in inputs]), **attributes)


def _fills_headroom(x: Node, shift: Node) -> bool:
    """Whether `shift` is the headroom of |x|, or of its largest value along some axes."""
    if shift.op != "headroom":
        return False
    size = shift.inputs[0]
    size = size.inputs[0] if size.op == "reduce_max" and size is not x else size
    return (size is x and x.bounds[0] >= 0) or (size.op == "abs" and size.inputs[0] is x)


def prove(op: str, inputs: Sequence[Node], attributes: Attributes) -> Bounds:
    """The range of a primitive's result. It raises unless the op is safe for every input in range."""
    rule = OPS[op].bounds
    if rule is None:
        raise IRError("it is not an integer primitive")
    low, high = rule([x.bounds for x in inputs], [x.type for x in inputs], attributes)
    if op == "shl" and _fills_headroom(*inputs):
        return max(low, -LIMIT), min(high, LIMIT)
    require(low >= -(1 << 31) + 1 and high < 1 << 31, "it may overflow 32 bits")
    return low, high


def build(op: str, inputs: Sequence[Node], attributes: Attributes, name: str = "") -> Node:
    """Exactly the node asked for, with its type and, if it can be proved, its range."""
    node = Node(op, tuple(inputs), attributes, infer(op, inputs, attributes), name)
    if op in ("take", "take_along") and inputs[1].data is not None and inputs[1].size:
        size, (low, high) = inputs[0].shape[attributes["axis"]], inputs[1].bounds
        require(-size <= low and high < size, f"{op} has an index outside an axis of size {size}")
    if node.dtype == I32:
        if op in ("less", "equal", "top_k"):  # these hold for float operands too
            node.proven = 0, inputs[0].shape[-1] - 1 if op == "top_k" else 1
        with suppress(IRError):
            node.proven = prove(op, inputs, attributes)
    return node


def fold(node: Node) -> Node:
    """The node's value, if all its operands are known constants. It keeps the name of the largest."""
    if (
        node.op in ("opaque", "loop")
        or not node.inputs
        or node.inputs[0].data is None
        or any(x.data is None for x in node.inputs)
    ):
        return node
    with np.errstate(all="ignore"):
        value = node.evaluate([x.array[None] for x in node.inputs])[0]
    return constant(value, max(node.inputs, key=lambda x: (x.dtype == node.dtype, bool(x.name), x.size)).name)


def _changes_nothing(node: Node) -> bool:
    first, last = node.inputs[0], node.inputs[-1]
    if node.type != first.type:
        return False
    if node.op in ("add", "sub", "shl", "shr"):
        return last.proven == (0, 0)
    if node.op in ("min", "max") and first.proven and last.proven:
        return first.bounds[1] <= last.bounds[0] if node.op == "min" else first.bounds[0] >= last.bounds[1]
    if node.op == "abs":
        return first.proven is not None and first.bounds[0] >= 0
    # A sum of one value stays until the rules have run, since they must see a softmax of one value.
    return node.op in ("reshape", "broadcast", "slice", "concat", "reduce_max")


def make(op: str, *operands: Operand, **attributes: Any) -> Node:
    """A node, folded or skipped where that changes nothing. A Python number takes the type of the last node."""
    inputs = [x for x in operands if isinstance(x, Node)]
    if len(inputs) < len(operands):
        dtype = next((x.dtype for x in reversed(operands[op == "select" :]) if isinstance(x, Node)), None)
        inputs = [x if isinstance(x, Node) else constant(x, dtype=dtype) for x in operands]
    if op == "reshape" and inputs[0].op == "reshape":
        inputs = list(inputs[0].inputs)
    node = build(op, inputs, attributes)
    if op in _JUDGED:
        return node
    return inputs[0] if _changes_nothing(node) else fold(node)


def ancestors(roots: Iterable[Node], stop: Container[Node] = (), limit: float = math.inf) -> list[Node]:
    """The roots and all that they read, operands first. It stops at `stop`, and at the `limit` nearest nodes."""
    seen: set[Node] = set()
    pending = list(roots)
    for node in pending:
        if node not in seen and len(seen) < limit:
            seen.add(node)
            pending.extend(() if node in stop else node.inputs)
    return sorted(seen, key=lambda node: node.serial)


def evaluate(nodes: Sequence[Node], given: Mapping[Node, Array]) -> dict[Node, Array]:
    """The values of `nodes`, which are in order. Every array has a leading axis of samples."""
    values = dict(given)
    loops = find_loops(nodes) if any(node.op == "end_loop" and node not in given for node in nodes) else {}
    with np.errstate(all="ignore"):
        for node in nodes:
            if node in loops:
                loops[node].finish(values, Node.evaluate)
            if node not in values:
                values[node] = node.evaluate([values[x] for x in node.inputs]) if node.inputs else node.array[None]
    return values


@dataclass(frozen=True, eq=False)
class Program:
    """One call of a model. If input `X` is declared as state, it receives output `next_X` on the following step."""

    stage: str
    inputs: tuple[Node, ...]
    outputs: Mapping[str, Node]
    successors: Mapping[Node, Node] = field(
        default_factory=dict
    )  # of the nodes of the program that it was rewritten from

    @cached_property
    def nodes(self) -> list[Node]:
        return [*self.inputs, *(node for node in ancestors(self.outputs.values()) if node.op != INPUT)]

    @cached_property
    def users(self) -> Mapping[Node, list[Node]]:
        users = defaultdict(list)
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    @cached_property
    def states(self) -> dict[Node, Node]:
        """Each state input, with the node that gives its next value."""
        return {x: self.outputs[next_name(x.name)] for x in self.inputs if STATE in x.attributes}

    @cached_property
    def loops(self) -> dict[Node, Loop]:
        """Each loop, under its `end_loop`."""
        return find_loops(self.nodes, self.outputs.values())

    @cached_property
    def results(self) -> dict[str, Node]:
        """The outputs that are not state."""
        following = {next_name(x.name) for x in self.states}
        return {name: x for name, x in self.outputs.items() if name not in following}

    def rewrite(self, stage: str, rule: Callable[[Node, list[Node], Mapping[Node, Node]], Node | None]) -> Program:
        """A program in which each node is `rule(node, new operands, all new nodes so far)`, or is kept on None."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            operands = [new[x] for x in node.inputs]
            with at(node.location):
                new[node] = rule(node, operands, new) or node.on(operands)
        return Program(stage, tuple(new[x] for x in self.inputs), {k: new[x] for k, x in self.outputs.items()}, new)


def with_states_by_name(program: Program) -> Program:
    """Declares as state each input `X` for which there is an output `next_X`."""

    def declared(node: Node, *_: object) -> Node | None:
        is_state = node.op == INPUT and next_name(node.name) in program.outputs
        return placeholder(node.name, node.type, node.proven, is_state) if is_state else None

    return program.rewrite(program.stage, declared)

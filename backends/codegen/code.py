"""A thin typed layer over llvmlite. It offers integers only, and no operator that multiplies or divides them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from icosa.ir.types import Array

ALIGNMENT = 64  # bytes in a cache line
LINE_WORDS = ALIGNMENT // 4


@dataclass(frozen=True)
class Isa:
    """What the emitter must know of an instruction set."""

    address_bits: int = 64
    index_bits: int = 64  # of a position within one tensor
    address_space: int = 0
    is_ptx: bool = False  # for which LLVM runs no loop passes, and ptxas optimises
    counts_zeros: bool = True  # without that instruction, LLVM would call a library or multiply
    multiplies: bool = False  # whether a product may use the hardware multiplier
    grows_stack: bool = False  # whether the stack's pages must first be touched in order, as on Windows


def integer_type(bits: int, lanes: int = 1) -> Any:
    return ir.IntType(bits) if lanes == 1 else ir.VectorType(ir.IntType(bits), lanes)


@dataclass(frozen=True, eq=False)
class Value:
    """A signed integer, or a vector of them. An operand with fewer lanes or bits is brought to the other's."""

    code: Code
    raw: Any

    @property
    def lanes(self) -> int:
        return int(getattr(self.raw.type, "count", 1))

    @property
    def bits(self) -> int:
        return int(getattr(self.raw.type, "element", self.raw.type).width)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.raw, ir.Constant)

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        return f"i{self.bits}" if self.lanes == 1 else f"v{self.lanes}i{self.bits}"

    def _new(self, instruction: str, *operands: Any) -> Value:
        return Value(self.code, getattr(self.code.builder, instruction)(*operands))

    def _matched(self, other: Operand) -> tuple[Value, Value]:
        if not isinstance(other, Value):
            return self, self.code.constant(other, self.bits, self.lanes)
        lanes, bits = max(self.lanes, other.lanes), max(self.bits, other.bits)
        return self.resized(bits).spread(lanes), other.resized(bits).spread(lanes)

    def _binary(self, instruction: str, other: Operand, *leading: str) -> Value:
        return self._new(instruction, *leading, *(x.raw for x in self._matched(other)))

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", other)

    def __neg__(self) -> Value:
        return self.code.constant(0, self.bits, self.lanes) - self

    def __and__(self, other: Operand) -> Value:
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary("ashr", other)

    def logical_shift(self, other: Operand) -> Value:
        return self._binary("lshr", other)

    def __lt__(self, other: Operand) -> Value:
        return self._binary("icmp_signed", other, "<")

    def __gt__(self, other: Operand) -> Value:
        return self._binary("icmp_signed", other, ">")

    def equals(self, other: Operand) -> Value:
        return self._binary("icmp_signed", other, "==")

    def nonzero(self) -> Value:
        return self._binary("icmp_signed", 0, "!=")

    def has_bit(self, bit: int) -> Value:
        masked = self & 1 << bit
        # LLVM would extract the bit, where ptxas tests a mask in one instruction.
        return (masked._through_asm() if self.code.isa.is_ptx and self.bits == 32 else masked).nonzero()

    def choose(self, if_set: Value, otherwise: Operand) -> Value:
        """Selects by this condition."""
        a, b = if_set.spread(max(self.lanes, if_set.lanes))._matched(otherwise)
        return self._new("select", self.raw, a.raw, b.raw)

    def _intrinsic(self, name: str, *rest: Value) -> Value:
        return self.code.call(f"llvm.{name}.{self.suffix}", self.raw.type, self, *rest)

    def minimum(self, other: Operand) -> Value:
        a, b = self._matched(other)
        return a._intrinsic("smin", b)

    def maximum(self, other: Operand) -> Value:
        a, b = self._matched(other)
        return a._intrinsic("smax", b)

    def __abs__(self) -> Value:
        return self._intrinsic("abs", self.code.constant(0, 1))

    def leading_zeros(self) -> Value:
        if self.code.isa.counts_zeros:
            return self._intrinsic("ctlz", self.code.constant(0, 1))
        x, count = self, self.equals(0).resized(self.bits)
        for level in reversed(range(self.bits.bit_length() - 1)):
            step = x.logical_shift(self.bits - (1 << level)).equals(0).resized(self.bits) << level
            x, count = x << step, count + step
        return count

    def ones(self) -> Value:
        return self._intrinsic("ctpop")

    def hardware_product(self, other: Value) -> Value:
        assert self.code.isa.multiplies
        return self._binary("mul", other)

    def times(self, factor: int) -> Value:
        """A product with a constant that is not negative, as shifts and adds."""
        if self.lanes == 1 and self.is_constant:
            return self.code.constant(self.raw.constant * factor, self.bits)
        terms = [self << bit if bit else self for bit in range(factor.bit_length()) if factor >> bit & 1]
        return sum((term.hidden() for term in terms[1:]), terms[0]) if terms else self & 0

    def hidden(self) -> Value:
        """The same value, hidden from loop passes, which find a product in shifts and strides, and multiply."""
        isa = self.code.isa
        return self if self.lanes > 1 or self.bits > isa.address_bits or isa.is_ptx else self._through_asm()

    def hidden_shift(self, count: Value) -> Value:
        """`self << count`. ptxas would merge a plain shift and the add of a constant into a multiply-add."""
        if not self.code.isa.is_ptx:
            return self << count
        return self._through_asm("shf.l.clamp.b32 $0, 0, $1, $2;", "=r,r,r", count)

    def _through_asm(self, text: str = "", constraints: str = "=r,0", *others: Value) -> Value:
        operands = [x.raw for x in (self, *others)]
        asm = ir.InlineAsm(ir.FunctionType(self.raw.type, [x.type for x in operands]), text, constraints)
        return Value(self.code, self.code.builder.call(asm, operands, attrs=("readnone", "nounwind")))

    def resized(self, bits: int, signed: bool = True) -> Value:
        if bits == self.bits:
            return self
        widen = "sext" if signed and self.bits > 1 else "zext"
        return self._new("trunc" if bits < self.bits else widen, self.raw, integer_type(bits, self.lanes))

    def viewed(self, bits: int) -> Value:
        """The same bits, as lanes of another size."""
        return self._new("bitcast", self.raw, integer_type(bits, self.bits * self.lanes // bits))

    def lane(self, index: int) -> Value:
        return self if self.lanes == 1 else self._new("extract_element", self.raw, self.code.constant(index).raw)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        empty = ir.Constant(integer_type(self.bits, lanes), ir.Undefined)
        return self._new("insert_element", empty, self.raw, self.code.constant(0).raw).shuffled([0] * lanes)

    def shuffled(self, order: Sequence[int] | Array, other: Value | None = None) -> Value:
        """Lanes of this vector, and past its last lane of `other`."""
        return self._new("shuffle_vector", self.raw, (other or self).raw, self.code.vector(order).raw)


type Operand = Value | int


def joined(parts: Sequence[Value]) -> Value:
    """Equal vectors, or scalars, end to end."""
    code, lanes = parts[0].code, sum(part.lanes for part in parts)
    if len(parts) > 1 and parts[0].lanes == 1:
        raw = ir.Constant(integer_type(parts[0].bits, lanes), ir.Undefined)
        for index, part in enumerate(parts):
            raw = code.builder.insert_element(raw, part.raw, code.constant(index).raw)
        return Value(code, raw)
    level = list(parts)
    while len(level) > 1:
        level += level[-1:] * (len(level) % 2)
        level = [a.shuffled(range(2 * a.lanes), b) for a, b in zip(level[::2], level[1::2], strict=True)]
    return level[0] if level[0].lanes == lanes else level[0].shuffled(range(lanes))


@dataclass(frozen=True, eq=False)
class Memory:
    """An address, of integers of `bits`. Indices count elements."""

    code: Code
    raw: Any
    bits: int = 32
    read_only: bool = False  # which lets ptxas move a load above stores and barriers

    @staticmethod
    def at(address: Value) -> Memory:
        return Memory(address.code, address.code.builder.inttoptr(address.raw, ir.PointerType()))

    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.raw, integer_type(64)))

    def of(self, bits: int) -> Memory:
        return replace(self, bits=bits)

    def __add__(self, index: Operand) -> Memory:
        if not isinstance(index, Value) and not index:
            return self
        bits = self.code.isa.address_bits
        offset = index.resized(bits) if isinstance(index, Value) else self.code.constant(index, bits)
        # Byte offsets, since a compiler may scale an index by multiplying.
        offset = offset << (self.bits // 8).bit_length() - 1
        return replace(self, raw=self.code.builder.gep(self.raw, [offset.raw], source_etype=ir.IntType(8)))

    def load(self, index: Operand = 0, lanes: int = 1, aligned: bool = False) -> Value:
        """If `aligned`, the address is a multiple of the whole vector's size."""
        address, type_ = (self + index).raw, integer_type(self.bits, lanes)
        load = self.code.builder.load(address, typ=type_, align=self.bits // 8 * lanes**aligned)
        if self.read_only and self.code.isa.is_ptx:
            load.set_metadata("invariant.load", self.code.module.add_metadata([]))
        return Value(self.code, load)

    def store(self, index: Operand, value: Value, aligned: bool = False) -> None:
        address, alignment = (self + index).raw, self.bits // 8 * value.lanes**aligned
        store = partial(self.code.builder.store, value.raw, address, align=alignment)
        store() if self.code.held_stores is None else self.code.held_stores.append(store)

    def prefetch(self, index: Operand) -> None:
        """A hint, which may point anywhere."""
        self.code.call("llvm.prefetch.p0", None, self + index, *map(self.code.constant, (0, 3, 1)))


class Variable:
    """A value that changes from one iteration of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        self.code, self.type = initial.code, initial.raw.type
        self.slot = self.code.entry.alloca(self.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.code, self.code.builder.load(self.slot, typ=self.type))

    @value.setter
    def value(self, value: Value) -> None:
        self.code.builder.store(value.raw, self.slot)

    def advance(self, step: Operand) -> Value:
        """Its value, before adding `step` to it."""
        before = self.value
        after = (before + step).resized(before.bits)
        amount = getattr(step.raw, "constant", None) if isinstance(step, Value) else step
        self.value = after if isinstance(amount, int) and amount.bit_count() == 1 else after.hidden()
        return before


class Code:
    """One function under construction. Its parameters are `pointers` addresses, then integers of that size."""

    def __init__(self, module: Any, isa: Isa, name: str, pointers: int, integers: int, returns: bool = False) -> None:
        parameters = [ir.PointerType(addrspace=isa.address_space)] * pointers
        parameters += [ir.IntType(isa.address_bits)] * integers
        signature = ir.FunctionType(ir.IntType(32) if returns else ir.VoidType(), parameters)
        self.module, self.isa, self.function = module, isa, ir.Function(module, signature, name)
        self.function.attributes.add("nounwind")
        self.entry, self.builder = (ir.IRBuilder(self.function.append_basic_block()) for _ in range(2))
        self.entry.position_before(self.entry.branch(self.builder.block))
        self.pointers = [Memory(self, argument) for argument in self.function.args[:pointers]]
        self.integers = [Value(self, argument) for argument in self.function.args[pointers:]]
        self.held_stores: list[Callable[[], None]] | None = None

    def finish(self, result: Value | None = None) -> None:
        self.builder.ret(result.raw) if result else self.builder.ret_void()

    def outlined(self, name: str, body: Callable[..., None], *operands: Memory | Value) -> None:
        """Calls `body(*operands)` as a function of its own, which is emitted only once under each name."""
        pointers = [x for x in operands if isinstance(x, Memory)]
        integers = [x.resized(self.isa.address_bits) for x in operands if isinstance(x, Value)]
        if name not in self.module.globals:
            code = Code(self.module, self.isa, name, len(pointers), len(integers))
            code.function.linkage = "internal"
            body(*(own.of(given.bits) for own, given in zip(code.pointers, pointers, strict=True)), *code.integers)
            code.finish()
        self.call(name, None, *pointers, *integers)

    def index(self, value: Operand) -> Value:
        bits = self.isa.index_bits
        return value.resized(bits) if isinstance(value, Value) else self.constant(value, bits)

    def constant(self, value: int, bits: int = 32, lanes: int = 1) -> Value:
        return Value(self, ir.Constant(integer_type(bits, lanes), int(value)))

    def vector(self, values: Sequence[int] | Array, bits: int = 32) -> Value:
        if len(values) == 1:
            return self.constant(values[0], bits)
        return Value(self, ir.Constant(integer_type(bits, len(values)), [int(value) for value in values]))

    def call(self, name: str, result: Any, *operands: Value | Memory) -> Value:
        raws = [operand.raw for operand in operands]
        signature = ir.FunctionType(result or ir.VoidType(), [raw.type for raw in raws])
        return Value(
            self, self.builder.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), raws)
        )

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def stores_last(self) -> Iterator[None]:
        """Puts the body's stores after all of its loads. It must not branch, nor read what it writes."""
        held = self.held_stores = []
        yield
        self.held_stores = None
        for store in held:
            store()

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Runs the body, and again for as long as it leaves its variable set."""
        again, body = Variable(self.constant(0, 1)), self.function.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield again
        after = self.function.append_basic_block()
        self.builder.cbranch(again.value.raw, body, after)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, stop: Operand, step: Operand = 1, start: Operand = 0) -> Iterator[Value]:
        first, stop, step = map(self.index, (start, stop, step))
        counter = Variable(first)
        with self.when(first < stop), self.repeat() as again:
            yield counter.value
            counter.advance(step)
            again.value = counter.value < stop


class Constants:
    """The one block of read-only data that the emitted code is given."""

    def __init__(self) -> None:
        self._block = bytearray()
        self._offsets: dict[int, int] = {}  # by the hash of the bytes that lie there

    def offset(self, array: Array) -> int:
        """Stores the array, unless it is there already, and gives its place in bytes."""
        content = np.ascontiguousarray(array).tobytes()
        content += bytes(-len(content) % ALIGNMENT)
        offset = self._offsets.setdefault(hash(content), len(self._block))
        if not self._block.startswith(content, offset):
            offset = len(self._block)
            self._block += content
        return offset

    def add(self, base: Memory, array: Array) -> Memory:
        return replace(base.of(8) + self.offset(array), bits=8 * array.itemsize, read_only=True)

    def content(self) -> memoryview:
        """The block itself, to which nothing can be added while this is held."""
        return memoryview(self._block or bytes(ALIGNMENT)).toreadonly()

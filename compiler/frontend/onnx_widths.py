"""Integer widths: wrap-around, and the unsigned reading of 64 bits.

An integer stands for its own value, but a uint64 for its two's complement. Below 32 bits, wrap-around is a mask. From
32 bits it is spelled out in shifts that vanish if ranges rule it out, and that otherwise cannot be lowered, so it is
never dropped in silence.
"""

from dataclasses import replace

from onnx import TensorProto

from icosa.frontend.converters import Call, UnsupportedError
from icosa.frontend.tensors import integer_range
from icosa.ir.graph import Node
from icosa.ir.types import F32, LIMIT

# The ops whose integer result can leave the range of its type.
_OVERFLOWING = frozenset(
    "Abs Add CumProd CumSum Einsum Gemm MatMul Mul Neg PRelu Pow ReduceL1 ReduceProd ReduceSum "  # noqa: SIM905
    "ReduceSumSquare Sub".split()
)
# The ops that give other bits for a uint64 than for the int64 with the same bits.
_SIGN_SENSITIVE = frozenset(
    "Abs ArgMax ArgMin Clip Div Greater GreaterOrEqual Less LessOrEqual Max Min Mod PRelu Pow ReduceL1 "  # noqa: SIM905
    "ReduceMax ReduceMin Sign TopK".split()
)


def within(x: Node, low: int, high: int) -> bool:
    """Whether the proved range of `x` lies from `low` to `high`."""
    return x.proven is not None and low <= x.bounds[0] and x.bounds[1] <= high


def wrapped(x: Node, kind: int) -> Node:
    """Truncates `x` to the integer type `kind`, keeping its low bits."""
    low, high = integer_range(kind)
    if high >> 32 or within(x, low, high):
        return x
    if high <= LIMIT:
        return ((x - low) & (high - low)) + low
    turns = ((x >> 31) + 1) >> 1 if low else x >> 16 >> 16
    return x - (turns << 16 << 16)


def wrapped_if_needed(x: Node, kind: int, may_be_negative: bool) -> Node:
    """Like `wrapped`, but skips wraps beyond 31 bits, since the lowering refuses values that large."""
    narrow = integer_range(kind)[1] <= LIMIT
    below_zero = may_be_negative and kind == TensorProto.UINT32
    return wrapped(x, kind) if narrow or below_zero or x.data is not None else x


def top_bit(x: Node) -> Node:
    """Bit 63 of `x`, in its place."""
    return x >> 21 >> 21 >> 21 << 21 << 21 << 21


def unsigned(x: Node) -> Node:
    """The value of a uint64: 2^64 more than its two's complement, if that is negative."""
    if x.data is None:
        return x - (top_bit(x) << 1)
    if (x.array < 0).any():
        raise UnsupportedError("a uint64 of over 63 bits")
    return x


def with_unsigned_operands(call: Call) -> Call:
    """Converts each uint64 operand to its unsigned value, if the op's result depends on that."""
    if call.op not in _SIGN_SENSITIVE:
        return call
    operands = [
        call.types.assign(unsigned(x), TensorProto.UINT64) if call.types.of(x) == TensorProto.UINT64 else x
        for x in call.operands
    ]
    return replace(call, operands=operands)


def with_wrapped_result(call: Call, result: Node) -> Node:
    """Wraps an op's exact result into the range of its integer type."""
    if call.op not in _OVERFLOWING or result.dtype == F32:
        return result
    kind = call.element_type(0)
    return wrapped_if_needed(result, kind, may_be_negative=call.op == "Sub") if kind else result

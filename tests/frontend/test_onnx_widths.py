"""Integer types in imported models: casts and wrap-around, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_text import TextModel

import icosa

NARROW = [np.int8, np.uint8, np.int16, np.uint16]


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([[limits.min, limits.min + 1, 0, 1], [77, limits.max // 2, limits.max - 1, limits.max]], dtype)


def assert_served_exactly(model):
    np.testing.assert_array_equal(model.served(), model.expected())


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
def test_narrow_arithmetic_wraps(tmp_path, op, dtype):
    body = f"a = {op}(x, c) y = Cast<to=6>(a)"
    assert_served_exactly(TextModel(tmp_path, body, {"x": extremes(dtype)}, c=dtype(101)))


@pytest.mark.parametrize("op", ["Abs", "Neg"])
def test_the_lowest_int8_is_its_own_negative(tmp_path, op):
    assert_served_exactly(TextModel(tmp_path, f"y = {op}(x)", {"x": extremes(np.int8)}))


# Each makes `a`, which must still be known as a uint8.
PRODUCERS = {
    "second result": "b, a = Split<axis=1, num_outputs=2>(x)",
    "sequence": "s = SplitToSequence(x) a = SequenceAt(s, zero)",
    "joined sequence": "s = SequenceConstruct(x, x) a = ConcatFromSequence<axis=1>(s)",
    "filled": "s = Shape(x) a = ConstantOfShape<value=uint8[1]{250}>(s)",
    "quantised": "f = Cast<to=1>(x) a = QuantizeLinear(f, one)",
    "cast like": "w = Cast<to=6>(x) a = CastLike(w, c)",
    "branch": """m = ReduceMax<keepdims=0>(x) p = Cast<to=9>(m)
        a = If(p) <then_branch = t () => (u) {u = Identity(x)}, else_branch = e () => (v) {v = Add(x, c)}>""",
    "loop": """a = Loop(two, yes) <body = b (int64 i, bool p) => (bool q, uint8[2,4] u)
        {q = Identity(p) u = Identity(x)}>""",
    "scan": "a = Scan(x) <num_scan_inputs=1, body = b (uint8[4] r) => (uint8[4] u) {u = Add(r, c)}>",
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_width_is_kept_through(tmp_path, producer):
    weights = {"c": np.uint8(9), "zero": np.int64(0), "two": np.int64(2), "one": np.float32(1), "yes": np.True_}
    feeds = {"x": np.uint8([[200, 3, 255, 128], [250, 0, 130, 7]])}
    single = TextModel(tmp_path, f"{PRODUCERS[producer]} y = Identity(a)", feeds, **weights).imported()
    doubled = TextModel(tmp_path, f"{PRODUCERS[producer]} y = Add(a, a)", feeds, **weights).imported()
    assert single.max() >= 128
    np.testing.assert_array_equal(doubled, 2 * single % 256)


def test_a_widened_value_and_its_source_keep_their_own_widths(tmp_path):
    body = """wide = Cast<to=6>(x) flat = Reshape(wide, row) back = Reshape(flat, grid) exact = Add(back, back)
        wraps = Add(x, x) both = Cast<to=6>(wraps) y = Concat<axis=1>(exact, both)"""
    weights = {"row": np.int64([8]), "grid": np.int64([2, 4])}
    assert_served_exactly(TextModel(tmp_path, body, {"x": extremes(np.uint8)}, **weights))


@pytest.mark.parametrize("like", [np.True_, np.int8(0), np.uint8(0), np.uint16(0), np.float32(0)])
def test_cast_like_is_cast(tmp_path, like):
    body = "a = CastLike(x, like) y = Cast<to=6>(a)"
    assert_served_exactly(TextModel(tmp_path, body, {"x": np.int16([[300, -200, 0], [1, -1, 128]])}, like=like))


FOLDED = {
    "int32 sum": ("a = Add(c, c)", np.int32([2**31 - 1, 5])),
    "uint32 product": ("a = Mul(c, c)", np.uint32([2**16 + 1, 5])),
    "int64 to int32": ("a = Cast<to=6>(c)", np.int64([2**63 - 1, 2**32 + 5])),
    "uint64 to float": ("a = Cast<to=1>(c)", np.uint64([2**63, 5])),
    "uint64 order": ("a = Greater(c, three)", np.uint64([2**63, 2])),
    "uint64 quotient": ("a = Div(c, three)", np.uint64([2**63 + 1, 9])),
}


@pytest.mark.parametrize("case", FOLDED)
def test_constants_fold_in_their_own_type(tmp_path, case):
    body, c = FOLDED[case]
    model = TextModel(tmp_path, f"{body} y = Cast<to=1>(a)", {}, c=c, three=np.uint64(3))
    np.testing.assert_array_equal(model.imported(), model.expected())


@pytest.mark.parametrize(
    ("to", "rest"),
    [
        (12, "y = Sub(u, v)"),
        (13, "y = Sub(u, v)"),
        (13, "d = Sub(u, v) y = Less(d, v)"),
        (13, "d = Sub(u, v) y = Cast<to=1>(d)"),
    ],
)
def test_an_unsigned_difference_compiles_only_if_it_cannot_be_negative(tmp_path, to, rest):
    body = f"v = Cast<to={to}>(x) u = Cast<to={to}>(c) {rest}"
    feeds = {"x": extremes(np.uint8)}
    assert_served_exactly(TextModel(tmp_path, body, feeds, c=np.int64(255)))
    with pytest.raises(icosa.IcosaError, match="32 bits"):
        TextModel(tmp_path, body, feeds, c=np.int64(254)).compile()


@pytest.mark.parametrize("divisor", [1, 7, 8])
@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod=1>"])
def test_integer_division_has_the_right_signs(tmp_path, op, divisor):
    assert_served_exactly(TextModel(tmp_path, f"y = {op}(x, c)", {"x": extremes(np.int8)}, c=np.int8(divisor)))

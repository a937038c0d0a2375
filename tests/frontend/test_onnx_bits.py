"""Bitwise ops, shifts and wrap-around in imported models, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto
from support import Graph, broken_rules, run_onnx

import icosa
from icosa.frontend.source import open_source
from icosa.ir.graph import evaluate


def cast(g, x, kind):
    return g.Cast(x, to=getattr(TensorProto, kind))


def shifted(g, a, b, kind, direction):
    amount = cast(g, g.BitwiseAnd(b, np.int16(7)), kind)
    return cast(g, g.BitShift(g.Identity(cast(g, a, kind)), amount, direction=direction), "INT32")


COMPILED = {
    "and": lambda g, a, b: g.BitwiseAnd(a, b),
    "and with constants": lambda g, a, b: g.BitwiseAnd(g.BitwiseAnd(np.int16(-20), a), np.int16([5, -5, 0, 999])),
    "a wide mask": lambda g, a, b: g.BitwiseAnd(cast(g, g.Abs(cast(g, a, "INT32")), "UINT32"), np.uint32(0xFFFFFFF0)),
    "or": lambda g, a, b: g.BitwiseOr(a, b),
    "xor": lambda g, a, b: g.BitwiseXor(a, b),
    "an index": lambda g, a, b: g.Gather(
        np.arange(256) * 3, cast(g, g.BitwiseXor(cast(g, a, "UINT8"), cast(g, b, "UINT8")), "INT64")
    ),
    "not": lambda g, a, b: g.BitwiseNot(a),
    "unsigned not": lambda g, a, b: g.BitwiseNot(cast(g, a, "UINT8")),
    "left, losing bits": lambda g, a, b: shifted(g, a, b, "UINT8", "LEFT"),
    "left": lambda g, a, b: shifted(g, cast(g, a, "UINT16"), b, "UINT32", "LEFT"),
    "right": lambda g, a, b: shifted(g, cast(g, a, "UINT16"), b, "UINT64", "RIGHT"),
}
# These pass 31 bits on the way.
REFUSED = {
    "right of a wrapped value": lambda g, a, b: shifted(g, a, b, "UINT32", "RIGHT"),
    "left into the sign": lambda g, a, b: cast(
        g, g.BitShift(cast(g, a, "UINT32"), np.uint32(20), direction="LEFT"), "INT32"
    ),
    "right of 64 bits": lambda g, a, b: g.BitShift(cast(g, a, "UINT64"), np.uint64(40), direction="RIGHT"),
    "not of 32 bits": lambda g, a, b: g.BitwiseNot(cast(g, cast(g, a, "UINT8"), "UINT32")),
    "a wide constant": lambda g, a, b: g.BitwiseXor(cast(g, a, "INT64"), 0x9E3779B9),
}


def build(tmp_path, rng, write):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", write(g, *(g.input(name, 4, dtype=np.int16) for name in "ab")))
    feeds = {name: rng.integers(-(1 << 15), 1 << 15, (50, 4), np.int16) for name in "ab"}
    return model, feeds, run_onnx(model, feeds)["y"]


@pytest.mark.parametrize("case", COMPILED)
def test_bit_ops_compile_exactly(tmp_path, rng, case):
    model, feeds, expected = build(tmp_path, rng, COMPILED[case])
    icosa.compile(model, tmp_path / "m.icosa", policy="integer")
    session = icosa.load(tmp_path / "m.icosa", "reference")
    np.testing.assert_array_equal(session.run(feeds)["y"], expected)


@pytest.mark.parametrize("case", REFUSED)
def test_wide_values_are_read_exactly_and_never_compiled(tmp_path, rng, case):
    model, feeds, expected = build(tmp_path, rng, REFUSED[case])
    program = open_source(model).read().program
    values = evaluate(program.nodes, {x: feeds[x.name].astype(np.int64)[:, None] for x in program.inputs})
    np.testing.assert_array_equal(values[program.outputs["y"]][:, 0], expected)
    assert broken_rules(icosa.lint(model)) == []  # it is in integer form as it stands
    with pytest.raises(icosa.IcosaError, match=r"at m\.onnx .* cannot be served"):
        icosa.compile(model, tmp_path / "m.icosa", policy="integer")


def test_wide_values_in_a_float_model_have_no_integer_form(tmp_path):
    g = Graph()
    y = cast(g, g.Add(g.input("a", 4, dtype=np.int64), 1 << 40), "FLOAT")
    assert broken_rules(icosa.lint(g.save(tmp_path / "m.onnx", y))) == ["no-integer-form"]

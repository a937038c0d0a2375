"""Views, writes, contractions and loops in the ONNX export, and the forms of the float ops."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_exports import NEITHER_OR_ALL, assert_exact, checked, integers, served, start
from support import served as compiled
from test_loops import COUNTING, recurrent

from icosa.backends.exporters import onnx_loops, onnx_products
from icosa.backends.exporters.onnx_builder import FLOAT, OPSET, Builder, Value
from icosa.backends.exporters.onnx_forms import FORMS
from icosa.backends.exporters.onnx_writer import Writer
from icosa.frontend.onnx_control import MAX_TURNS
from icosa.ir import build
from icosa.ir.artifact.container import Artifact
from icosa.ir.graph import Program, constant, evaluate, make, placeholder
from icosa.ir.loop_building import after, carry, end_loop
from icosa.ir.ops import ELEMENTWISE, OPS
from icosa.ir.text import parse_program
from icosa.ir.types import F32, LIMIT, Type


def test_every_op_with_a_meaning_has_a_form():
    assert FORMS.keys() == OPS.keys() - {"opaque"}


@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [
        ((4, 6), (1, 4), 0),  # a transpose
        ((5, 3, 2), (4, 1, 2), 1),  # windows that overlap
        ((3, 4), (-8, -2), 23),
        ((2, 3, 2), (0, 5, 0), 2),
        ((1, 1), (7, 7), 9),
        ((), (), 23),
    ],
)
def test_a_view_is_exact(rng, shape, strides, offset):
    x = integers("x", (2, 12), -LIMIT, LIMIT)
    y = make("view", x, shape=shape, strides=strides, offset=offset)
    assert_exact(served([x], {"y": y}), rng, by_specification=True)


def test_a_long_view_needs_no_table():
    x = integers("x", (200_000,), 0, 9)
    assert len(checked(served([x], {"y": make("view", x, shape=(99_000, 9), strides=(2, 3), offset=5)}))) < 2000


@pytest.mark.parametrize("fixed", ["", "table", "rows", "start", "table rows"])
@pytest.mark.parametrize(("axis", "count"), [(0, 1), (1, 3), (2, 2), (2, 5)])
def test_an_update_is_exact(rng, axis, count, fixed):
    shape = (3, 6, 5)
    rows_shape, last = (*shape[:axis], count, *shape[axis + 1 :]), shape[axis] - count
    inputs = integers("table", shape, -99, 99), integers("rows", rows_shape, 0, LIMIT), integers("start", (), 0, last)
    operands = [constant(rng.integers(*x.bounds, x.shape, endpoint=True)) if x.name in fixed else x for x in inputs]
    assert_exact(served(inputs, {"y": make("update", *operands, axis=axis)}), rng, NEITHER_OR_ALL, True)


def contraction(rng, sizes, shift, low=-1, fixed=""):
    """With the widest operands that it takes. The one that is named by `fixed` is a constant."""
    groups, rows, terms, columns = sizes
    left, right = (groups, rows, terms), (groups, terms, columns)
    inputs = [
        integers("a", left, low << shift, (1 << shift) - 1),
        integers("b", right, low * LIMIT, LIMIT),
        integers("ea", left, -20, 20),
        integers("eb", right, -20, 20),
        integers("offset", (groups, rows, columns), -3, 3),  # so that shifts are cut at both ends
    ]
    *operands, offset = (constant(rng.integers(*x.bounds, x.shape)) if x.name == fixed else x for x in inputs)
    top = make("contract_max", *operands[2:])
    y = make("contract", *operands, top + offset, shift=shift, drop=max(1, (terms - 1).bit_length()))
    return served(inputs, {"top": top, "y": y})


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize(
    ("sizes", "shift", "low", "fixed"),
    [
        ((2, 3, 9, 4), 30, -1, ""),
        ((1, 2, 4096, 1), 12, 0, ""),
        ((3, 2, 1, 5), 1, -1, "a"),
        ((1, 4, 8, 2), 23, -1, "b"),
    ],
)
def test_a_contraction_is_exact(rng, monkeypatch, sizes, shift, low, fixed, by_rows):
    monkeypatch.setattr(onnx_products, "_TERMS_AT_ONCE", 0 if by_rows else LIMIT)
    assert_exact(contraction(rng, sizes, shift, low, fixed), rng, NEITHER_OR_ALL, by_specification=True)


def loops(content):
    """The body of each Loop in the main graph."""
    return [node.attribute[0].g for node in onnx.load_from_string(content).graph.node if node.op_type == "Loop"]


def test_only_a_large_contraction_goes_by_rows(rng):
    small, large = (checked(contraction(rng, (4, tokens, 16, tokens), 12)) for tokens in (8, 256))
    assert (len(loops(small)), len(loops(large))) == (0, 2)


@pytest.mark.parametrize("counts", ["[0,9]", "[0,0]", "[4,4]", "[0,1100]"])
def test_each_stream_takes_its_own_turns_with_carries_that_swap(rng, counts):
    program = parse_program(COUNTING.replace("[0,9]", counts).replace("min %sum, 1000", "and %sum, 511"))
    assert_exact(Artifact(program, {}), rng, NEITHER_OR_ALL, by_specification=True)


def test_a_count_with_no_small_limit_takes_only_the_turns_that_are_needed():
    session = start(checked(Artifact(parse_program(COUNTING.replace("[0,9]", f"[0,{LIMIT}]")), {})))
    assert session.run(None, {"count": np.int32([7, 0, 3]), "x": np.int32([1, 1, 1])})[0].tolist() == [13, 0, 2]


def test_a_loop_of_fixed_turns_is_one_that_the_lint_follows():
    assert onnx_loops.MOST_FIXED_TURNS == MAX_TURNS


@pytest.mark.parametrize("turns", [0, 1, 3])
def test_two_loops_with_carries_of_every_origin(rng, monkeypatch, turns):
    """They share a node, and the second holds a contraction that is a Loop of its own."""
    monkeypatch.setattr(onnx_products, "_TERMS_AT_ONCE", 0)
    x, wide = integers("x", (1, 2, 2), -99, 99), (-999, 999)
    outside, first = abs(x), make("loop", constant(turns))
    carries = [carry(initial, first, x.shape, wide) for initial in (x, x, constant(5), constant([1, 2]))]
    following = [carries[0], outside, constant(np.full(x.shape, 7)), build.clamp(carries[3] + first, *wide)]
    end = end_loop(first, dict(zip(carries, following, strict=True)))
    outputs = {f"y{i}": after(value, end) for i, value in enumerate(carries)}
    second = make("loop", constant(turns))
    h = carry(outputs["y3"], second, bounds=wide)
    end = end_loop(second, {h: build.clamp(make("contract_max", h, outside + second), *wide)})
    assert_exact(served([x], outputs | {"h": after(h, end)}), rng, by_specification=True)


@pytest.mark.parametrize(("op", "direction"), [("GRU", "forward"), ("LSTM", "reverse")])
def test_a_recurrent_layer_with_lengths_is_exact(tmp_path, rng, op, direction):
    model = recurrent(tmp_path / "m.onnx", op, 4, ragged=True, direction=direction, batch=1)
    assert_exact(Artifact.load(compiled(tmp_path / "m.icosa", model)), rng, NEITHER_OR_ALL)


def test_a_loop_does_not_grow_with_its_turns_and_unpacks_its_weights_outside(tmp_path):
    models = (recurrent(tmp_path / "m.onnx", "RNN", steps) for steps in (8, 4096))
    short, long = (checked(Artifact.load(compiled(tmp_path / "m.icosa", model))) for model in models)
    assert len(long) < 1.05 * len(short)
    (body,) = loops(long)
    stored = {tensor.name for tensor in onnx.load_from_string(long).graph.initializer}
    assert not any(stored.issuperset(node.input) for node in body.node)


FLOAT_OPS = [op for op in OPS.values() if op.kind == ELEMENTWISE and not op.bounds and op.name != "to_float"]


def test_each_float_op_has_its_meaning(rng):
    x = placeholder("x", Type(F32, (2, 3, 3)))
    outputs = {op.name: make(op.name, *[x, x + 1][: op.operands]) for op in FLOAT_OPS}
    outputs |= {"to_float": make("to_float", outputs["to_int"]), "matmul": make("matmul", x, x + 1)}
    program, builder = Program("import", (x,), outputs), Builder("_")
    writer = Writer(program, FORMS, builder.literal([4]))
    writer.bind(x, Value(builder, "x", FLOAT))
    for name, node in outputs.items():
        builder.emit_named(name, "Identity", writer.value(node))
    declared = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = builder.graph([helper.make_tensor_value_info("x", FLOAT, None)], declared)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    given = rng.uniform(0.1, 3, (4, *x.shape)).astype(np.float32)
    expected, found = evaluate(program.nodes, {x: given}), start(model.SerializeToString()).run(None, {"x": given})
    for (name, node), values in zip(outputs.items(), found, strict=True):
        np.testing.assert_allclose(values, expected[node], 1e-5, 1e-6, err_msg=name)

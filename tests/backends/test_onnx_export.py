"""The ONNX export against the reference, its audit, and what the lint makes of it."""

import contextlib
import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_exports import LEVELS, NEITHER_OR_ALL, assert_exact, checked, draw, integers, run, served, start
from support import Graph, broken_rules, expanded
from test_maps import ONNX_MAPS

import icosa
from icosa.backends.audit.opcodes import FLOAT, MULTIPLIER, UNKNOWN
from icosa.backends.exporters import onnx_builder
from icosa.backends.exporters.onnx_audit import audit_onnx
from icosa.backends.exporters.onnx_model import to_onnx
from icosa.frontend.source import Source
from icosa.geometry.icosian.alphabet import ZERO, Blocks
from icosa.ir import build, graph, loop_building
from icosa.ir.artifact.container import Artifact
from icosa.ir.encodings import kernel
from icosa.ir.errors import IRError
from icosa.ir.graph import constant, evaluate, make
from icosa.ir.ops import OPS
from icosa.ir.types import ICOSIAN, LIMIT, Share

WIDEST = (1 << 31) - 1
FITTED = {"view", "update", "contract", "contract_max", "loop", "carry", "end_loop", "after"}


def fitted_ops(rng, x, small):
    """The ops whose operands must fit each other too closely to be drawn at random. `small` is from 0 to 2."""
    mixed = build.reshape(x, -1, 1) + constant(rng.integers(-99, 99, 12))
    a = make("view", mixed, shape=(2, 3, 4), strides=tuple(rng.integers(-1, 2, 3).tolist()), offset=6)
    b, count = build.transpose(a, 0, 2, 1), build.take(build.reshape(small, -1), np.array(0))
    top = make("contract_max", a >> 9, b >> 10)
    contracted = make("contract", a, b, a >> 9, b >> 10, top, shift=13, drop=int(rng.integers(2, 5)))
    turn = make("loop", count)
    rows = loop_building.carry(a, turn, bounds=(-9999, 9999))
    end = loop_building.end_loop(turn, {rows: make("update", rows, -build.sliced(rows, 2, 2, 4), turn, axis=2)})
    return [a, top, contracted, loop_building.after(rows, end)]


def random_program(seed):
    """Tries each primitive on random operands, and keeps it where the verifier would."""
    rng = np.random.default_rng(seed)
    ranges = [(-WIDEST, WIDEST), (0, WIDEST), (-LIMIT, LIMIT), (0, LIMIT), (-4096, 4095), (0, 31), (0, 2), (0, 0)]
    shapes = [(3, 4), (3, 4), (1, 4), (3, 1), (4,), (), (2, 3, 4)]
    inputs = [integers(f"x{i}", shapes[rng.integers(7)], *bounds) for i, bounds in enumerate(2 * ranges)]
    values = [*inputs, inputs[6] + 3, *(constant(draw(rng, bounds, shapes[rng.integers(7)])) for bounds in ranges)]
    attributes = {
        "shift": lambda x: int(rng.choice([1, 2, 12, 13, 23, 30])),
        "axis": lambda x: int(rng.integers(3)),
        "axes": lambda x: tuple(np.flatnonzero(rng.random(len(x.shape)) < 0.6).tolist()),
        "order": lambda x: tuple(rng.permutation(len(x.shape)).tolist()),
        "shape": lambda x: [(x.size,), (1, x.size), (2, 3, 4), (3, 4)][rng.integers(4)],
        "start": lambda x: int(rng.integers(2)),
        "stop": lambda x: int(rng.integers(2, 4)),
        "k": lambda x: int(rng.integers(1, 5)),
    }
    fitted = fitted_ops(rng, inputs[4], inputs[6])
    outputs = {f"fitted{i}": node for i, node in enumerate(fitted)}
    values += fitted
    primitives = [op for op in OPS.values() if op.bounds and not op.name.endswith("_map")]
    primitives = [op for op in primitives if op.name not in ("key_scores", "value_sum")]  # tests/transformers has those
    for op in 4 * [op for op in primitives if op.name not in FITTED]:
        for _ in range(3000):
            operands = [values[i] for i in rng.integers(len(values), size=op.operands or 2)]
            with contextlib.suppress(IRError):
                node = graph.build(op.name, operands, {key: attributes[key](operands[0]) for key in op.attributes})
                if node.proven and node.size < 100:
                    values.append(outputs.setdefault(f"y{len(outputs)}", node))
                    break
        assert values[-1].op == op.name
    artifact = served(inputs, outputs)
    assert {op.name for op in primitives} <= {node.op for node in artifact.program.nodes}
    return artifact


@pytest.mark.parametrize("seed", range(12))
def test_every_primitive_is_exact(rng, seed):
    assert_exact(random_program(seed), rng, by_specification=True)


@pytest.mark.parametrize("bits", [1, 12, 22, 23, 30])
def test_the_widest_products_are_exact(rng, bits):
    a, b = integers("a", (200,), -LIMIT, LIMIT), integers("b", (200,), -(1 << bits), (1 << bits) - 1)
    assert_exact(served([a, b], {"y": make("product", a, b, shift=bits)}), rng)


def random_map(rng, op, route, components, rows, outputs=6, fan_in=5, blocks=11):
    dynamic = route == "dynamic"
    shape = (outputs, blocks if dynamic else fan_in)
    codes = Blocks(*(rng.integers(0, top + 1, shape) for top in (ZERO, ZERO, 3, 7))).codes()
    x = integers("x", (rows, 4 * (fan_in if dynamic else blocks)), -kernel.INPUT_LIMIT, kernel.INPUT_LIMIT)
    chosen = integers("r", (rows, fan_in), 0, blocks - 1) if dynamic else constant(rng.integers(0, blocks, (2, fan_in)))
    density = {"fan_in": Share(fan_in, blocks), "terms": 4 * fan_in, "masked": 0}
    y = make(op, x, constant(codes, "w", ICOSIAN), chosen, route=route, components=components, **density)
    return served([x, chosen][: 1 + dynamic], {"y": y})


@pytest.mark.parametrize("op", ["icosian_map", "cayley_map"])
@pytest.mark.parametrize("route", ["static", "dynamic"])
@pytest.mark.parametrize(("components", "rows"), [(1, 1), (1, 3), (4, 1), (4, 3)])
def test_maps_are_exact(rng, op, route, components, rows):
    assert_exact(random_map(rng, op, route, components, rows, outputs=60), rng, by_specification=True)


def test_weights_stay_packed(rng):
    small, large = (len(to_onnx(random_map(rng, "icosian_map", "static", 4, 1, n, 50, 100))) for n in (20, 2020))
    assert 19 < 8 * (large - small) / (2000 * 50) < 19.5


def test_a_language_model_carries_its_state_and_manifest(small_lm, tmp_path):
    artifact = Artifact.load(small_lm / "model.icosa")
    content, tokens = checked(artifact), np.frombuffer(b"def f(x):", np.uint8).astype(np.int32)
    assert content == to_onnx(Artifact.load(small_lm / "model.icosa"))
    reference = icosa.load(small_lm / "model.icosa", "reference")
    streams = np.stack([tokens, tokens[::-1]], 1)
    expected = [reference.run({"token": stream}, raw=True) for stream in streams.T]
    for level in LEVELS:
        session = start(content, level)
        notes = session.get_modelmeta().custom_metadata_map
        feeds = {x.name: np.zeros((2, *x.shape[1:]), np.int32) for x in session.get_inputs()}
        for step, pair in enumerate(streams):
            found = run(session, feeds | {"token": pair})
            feeds = {name: found[following] for name, following in json.loads(notes["icosa.states"]).items()}
            for name in ("output", "output.exponent"):
                np.testing.assert_array_equal(found[name], [stream[name][step] for stream in expected])
    assert json.loads(notes["icosa.manifest"]) == artifact.manifest
    assert notes["icosa.program_sha256"] == artifact.program_hash
    assert json.loads(notes["icosa.inputs"])["token"] == {"range": [0, 255], "exponent": None}
    assert json.loads(notes["icosa.outputs"])["output"]["exponent"] == "output.exponent"
    assert lint(tmp_path, content) == []


def test_any_names_stay_as_they_are(rng):
    names = ["_0", "_1", "__2", "___3.values", "batch", 'a "b"\né']
    inputs = [integers(name, (2,), -9, 9) for name in names]
    assert_exact(served(inputs, {"_4": build.concat(inputs, 0) >> 1, "same": inputs[0], "one": constant([1])}), rng)


def test_an_output_named_like_an_input_gains_a_suffix():
    x = integers("x", (1,), -9, 9)
    found = run(start(checked(served([x], {"x": -x, "x.out": x + 1}))), {"x": np.array([5], np.int32)})
    assert {name: y.item() for name, y in found.items()} == {"x.out.out": -5, "x.out": 6}


@pytest.mark.parametrize("spare", [1, 10_000])
def test_a_file_that_protobuf_cannot_hold_is_refused(rng, monkeypatch, spare):
    artifact = random_map(rng, "icosian_map", "static", 4, 1, 200)
    monkeypatch.setattr(onnx_builder, "FILE_LIMIT", len(to_onnx(artifact)) - spare)
    with pytest.raises(icosa.IcosaError, match="2 GB"):
        to_onnx(artifact)


def lint(tmp_path, content):
    (tmp_path / "exported.onnx").write_bytes(content)
    return broken_rules(icosa.lint(tmp_path / "exported.onnx"))


def compiled(tmp_path, write, **options):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", write(g, g.input("x", 64)))
    icosa.compile(model, tmp_path / "m.icosa", policy="integer", **options)
    return model, Artifact.load(tmp_path / "m.icosa")


R = np.random.default_rng(7)
MODELS = {name: case[0] for name, case in ONNX_MAPS.items()} | {
    "dense and real": lambda g, x: g.MatMul(x, R.normal(size=(64, 10))),
    "interleaved halves": lambda g, x: g.Einsum(
        g.Gather(x, np.arange(64).reshape(-1, 2).T, axis=1),
        R.normal(size=(2, 32, 8)),
        equation="ngi,gio->ngo",
    ),
    "pruned to half": lambda g, x: g.MatMul(x, R.normal(size=(64, 16)) * (R.random((64, 16)).argsort(0) < 32)),
    "dense after a gain": lambda g, x: g.MatMul(
        g.Relu(g.Mul(x, R.normal(size=64))), expanded(R.normal(size=(1, 16, 4)))
    ),
    "five blocks of eight": lambda g, x: g.MatMul(
        g.Reshape(x, [0, 2, 32]), expanded(R.normal(size=(3, 8, 4)) * (np.arange(8) < 5)[:, None])
    ),
    "an expert on the whole input": lambda g, x: g.MatMul(
        g.Unsqueeze(x, [1]),
        g.Gather(R.normal(size=(4, 64, 8)), g.ArgMax(g.Slice(x, [0], [4], [1]), axis=1, keepdims=0)),
    ),
    "dense on rows": lambda g, x: g.MatMul(g.Reshape(x, [0, 2, 32]), expanded(R.normal(size=(3, 8, 4)))),
    "halves that split a block": lambda g, x: g.Einsum(
        g.Reshape(g.Relu(g.Slice(x, [0], [60], [1])), [0, 2, 30]), R.normal(size=(2, 30, 5)), equation="ngi,gio->ngo"
    ),
    "a long filter on one channel": lambda g, x: g.Conv(
        g.Relu(g.Add(g.input("signal", 1, 192), g.Unsqueeze(g.ReduceMax(x, [1]), [1]))),
        R.normal(size=(3, 1, 160)),
        strides=[8],
    ),
    "depthwise": lambda g, x: g.Conv(g.Reshape(x, [0, 4, 4, 4]), R.normal(size=(4, 1, 3, 3)), group=4, pads=[1] * 4),
    "nearest neighbours": lambda g, x: g.ReduceL1(g.Sub(g.Unsqueeze(x, [1]), R.normal(size=(9, 64))), [2]),
}


@pytest.mark.parametrize("case", MODELS)
def test_an_export_is_dense_where_its_model_is(tmp_path, rng, case):
    model, artifact = compiled(tmp_path, MODELS[case], precision="full")
    assert_exact(artifact, rng, NEITHER_OR_ALL)
    expected = [rule for rule in broken_rules(icosa.lint(model)) if rule != "dense-kernel"]
    assert lint(tmp_path, to_onnx(artifact)) == expected


@pytest.mark.parametrize("case", ["chunks after a gain", "experts"])
def test_snapped_activations_are_exact_and_lawful(tmp_path, rng, case):
    artifact = compiled(tmp_path, MODELS[case], activations="icosian")[1]
    assert_exact(artifact, rng)
    assert lint(tmp_path, to_onnx(artifact)) == []


def test_the_lint_reads_the_mathematics_of_an_export(rng):
    """With inputs within the range that the importer takes integers to have."""
    artifact = random_map(rng, "icosian_map", "static", 4, 1)
    imported = Source("m.onnx", onnx.load_from_string(to_onnx(artifact))).read().program
    x = draw(rng, artifact.program.inputs[0].bounds, (9, 1, 44))
    found, expected = (evaluate(p.nodes, {p.inputs[0]: x})[p.outputs["y"]] for p in (imported, artifact.program))
    np.testing.assert_array_equal(found, expected)


def in_subgraph(g, x, write, place):
    nodes, g.nodes = g.nodes, []
    y = write(g, x)
    branch, g.nodes = helper.make_graph(g.nodes, "b", [], [onnx.ValueInfoProto(name=y)]), nodes
    return g.If(True, then_branch=branch, else_branch=branch) if place == "branch" else g.Loop(3, True, body=branch)


UNFIT = [
    (lambda g, x: g.Mul(x, x), (MULTIPLIER, "Mul")),
    (lambda g, x: g.ScatterElements(x, x, x, reduction="mul"), (MULTIPLIER, "ScatterElements")),
    (lambda g, x: g.Mod(x, x), (MULTIPLIER, "Mod")),
    (lambda g, x: g.Cast(g.Cast(x, to=TensorProto.FLOAT16), to=7), (FLOAT, "float16 tensor")),
    (lambda g, x: g.CastLike(g.Constant(value_floats=[1.0]), x), (FLOAT, "float tensor")),
    (lambda g, x: g.CastLike(np.ones(2), x), (FLOAT, "float tensor")),
    (lambda g, x: g.CastLike(g.ConstantOfShape([2]), x), (UNKNOWN, "ConstantOfShape")),
    (lambda g, x: g.Add(x, x, domain="custom"), (UNKNOWN, "custom::Add")),
]


@pytest.mark.parametrize("place", ["graph", "branch", "loop", "function"])
@pytest.mark.parametrize(("write", "violation"), UNFIT)
def test_the_audit_finds_what_is_not_allowed(write, violation, place):
    g = Graph()
    x = g.input("x", 2, dtype=np.int64)
    y, functions = in_subgraph(g, x, write, place) if place in ("branch", "loop") else write(g, x), []
    if place == "function":
        constants = [helper.make_node("Constant", [], [w.name], value=w) for w in g.weights]
        functions = [helper.make_function("local", "F", [x], [y], constants + g.nodes, [])]
        g.nodes, g.weights = [helper.make_node("F", [x], [y], domain="local")], []
    body = helper.make_graph(g.nodes, "g", g.inputs, [onnx.ValueInfoProto(name=y)], g.weights)
    assert list(audit_onnx(helper.make_model(body, functions=functions).SerializeToString()).violations) == [violation]


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_the_audit_refuses_what_is_no_model(content):
    with pytest.raises(icosa.IcosaError, match="not a whole ONNX model"):
        audit_onnx(content)

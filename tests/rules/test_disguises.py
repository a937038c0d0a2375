"""Banned work behind control flow, functions, quantisation, tables and other spellings."""

import re

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from onnxruntime.quantization import QuantFormat, quantize_dynamic, quantize_static
from onnxruntime.quantization.calibrate import CalibrationDataReader
from support import Graph, broken_rules, relative_error, run_onnx

import icosa
from icosa.frontend import tensors

R = np.random.default_rng(6)
CONTRIB = {"domain": "com.microsoft"}


def dense(inputs=32, outputs=32):
    return R.normal(size=(inputs, outputs))


def body(g, write, inputs=(), kinds=()):
    """A subgraph, built with `g`'s weights and outer values in scope."""
    start = len(g.nodes)
    results = [g.Identity(result) for result in write(*inputs)]
    nodes, g.nodes[start:] = g.nodes[start:], []
    g.count += len(nodes)
    declared = [
        helper.make_tensor_value_info(name, kind, None if kind == 1 else [])
        for name, kind in zip(inputs, kinds, strict=True)
    ]
    return helper.make_graph(nodes, "body", declared, [onnx.ValueInfoProto(name=name) for name in results])


def in_if(g, x, write):
    condition = g.Greater(g.ReduceMax(x, keepdims=0), 0.0)
    return g.If(condition, then_branch=body(g, lambda: [x]), else_branch=body(g, lambda: [write(g, x)]))


def in_loop(g, x, write, count=3):
    turn = body(g, lambda i, going, h: [going, write(g, h)], ["i", "going", "h"], [7, 9, 1])
    return g.Loop(np.array(count) if isinstance(count, int) else count, np.array(True), x, body=turn)


def in_scan(g, x, write):
    turn = body(g, lambda h, row: [g.Add(write(g, h), row)], ["h", "row"], [1, 1])
    return g.Scan(x, R.normal(size=(3, 32)), body=turn, num_scan_inputs=1)


def in_open_loop(g, x, write):
    return in_loop(g, x, write, g.ArgMax(g.Reshape(x, [-1]), keepdims=0))


def after_unknown_shape(g, x, write):
    return write(g, g.Compress(x, g.Greater(g.Reshape(x, [-1]), 0.0)))


PLAIN = {
    "softmax": lambda g, x: g.Softmax(x),
    "banned-activation": lambda g, x: g.Reciprocal(g.Add(g.Exp(x), 1.0)),
    "dense-contraction": lambda g, x: g.MatMul(x, dense()),
}


def save(tmp_path, write, opset=20):
    g = Graph(opset)
    return g.save(tmp_path / "m.onnx", write(g, g.input("x", 32)))


@pytest.mark.parametrize("rule", PLAIN)
@pytest.mark.parametrize("wrap", [in_if, in_loop, in_scan, in_open_loop, after_unknown_shape])
def test_rules_see_into_control_flow(tmp_path, wrap, rule):
    expected = {rule} | ({"no-integer-form"} if wrap in (in_open_loop, after_unknown_shape) else set())
    assert set(broken_rules(icosa.lint(save(tmp_path, lambda g, x: wrap(g, x, PLAIN[rule]))))) == expected


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 21, onnx.defs.onnx_opset_version()])
def test_rules_see_into_local_functions_in_any_opset(tmp_path, opset):
    path = save(tmp_path, lambda g, x: g.Mul(g.Inner(g.MatMul(x, dense()), domain="custom"), x), opset)
    model, nodes = onnx.load(path), [helper.make_node("Tanh", ["a"], ["b"]), helper.make_node("Softmax", ["b"], ["c"])]
    model.functions.append(helper.make_function("custom", "Inner", ["a"], ["c"], nodes, model.opset_import))
    onnx.save(model, path)
    assert broken_rules(icosa.lint(path)) == sorted(PLAIN)


def looked_up(g, x, function, dtype=np.float32, scale=1.0):
    table = (scale * function(np.linspace(-8, 8, 256))).round(0 if dtype != np.float32 else 9).astype(dtype)
    return g.Cast(g.Gather(table, g.Cast(g.Clip(g.Add(g.Mul(x, 16.0), 128.0), 0.0, 255.0), to=7)), to=1)


def normalised(g, weights):
    return g.Div(weights, g.ReduceSum(weights, [-1]))


def rational_tanh(g, x):
    x = g.Clip(x, -3.6, 3.6)
    square = g.Mul(x, x)
    above = g.Mul(x, g.Add(g.Mul(g.Add(square, 105.0), square), 945.0))
    return g.Div(above, g.Add(g.Mul(g.Add(g.Mul(square, 15.0), 420.0), square), 945.0))


def straight_pieces(g, x):
    knots = np.linspace(-6, 6, 17)
    slopes = np.diff(np.diff(np.logaddexp(0, knots)) / np.diff(knots), prepend=0)
    return g.Sum(*(g.Mul(g.Relu(g.Sub(x, knot)), slope) for knot, slope in zip(knots, slopes, strict=False)))


def quarters(g, x):
    return g.Split(x, axis=1, num_outputs=4, results=4)


def signed_terms(g, x):
    total, *terms = (g.Gather(x, np.array([i]), axis=1) for i in range(20))
    for number, term in enumerate(terms):
        total = (g.Sub if number % 3 else g.Add)(total, term)
    return total


def table_for_each_input(g, x):
    level = g.Cast(g.Clip(g.Mul(x, 4.0), 0.0, 7.0), to=7)
    return g.ReduceSum(g.Gather(dense(256, 5), g.Add(level, 8 * np.arange(32))), [1])


def whole_input_expert(g, x):
    return g.MatMul(
        g.Unsqueeze(x, [1]), g.Gather(R.normal(size=(4, 32, 8)), g.ArgMax(quarters(g, x)[0], axis=1, keepdims=0))
    )


def four_bit(g, x):
    packed = R.integers(0, 256, (8, 2, 8), np.uint8)
    return g.MatMulNBits(x, packed, R.uniform(1, 2, 16), K=32, N=8, bits=4, block_size=16, **CONTRIB)


BROKEN = {
    "softmax": [
        lambda g, x: normalised(g, looked_up(g, x, np.exp)),
        lambda g, x: g.Exp(
            g.Sub(x, g.Log(g.ReduceSum(g.Cast(g.Reshape(g.Exp(x), [0, 4, 8]), to=10), [1, 2], keepdims=0)))
        ),
        lambda g, x: g.Div(e := g.Exp(x), g.MatMul(e, np.ones((32, 1)))),
        lambda g, x: g.Div(e := g.Exp(x), g.CumSum(e, np.array(1))),
        lambda g, x: g.Div(a := g.Exp(quarters(g, x)[0]), g.Add(a, g.Exp(quarters(g, x)[1]))),
        lambda g, x: g.Mul(e := g.Exp(x), g.Pow(g.ReduceMean(e, [1]), -1.0)),
        lambda g, x: normalised(g, g.DequantizeLinear(g.QuantizeLinear(g.Exp(x), 0.1, z := np.uint8(3)), 0.1, z)),
    ],
    "banned-activation": [
        lambda g, x: looked_up(g, x, np.tanh),
        lambda g, x: looked_up(g, x, lambda t: t / (1 + np.exp(-t)), np.int8, 15),
        rational_tanh,
        straight_pieces,
        lambda g, x: g.Reciprocal(g.Add(g.Transpose(g.Exp(g.Relu(x))), 1.0)),
        lambda g, x: g.Div(1.0, g.Add(g.Pow(2.0, g.Mul(x, R.normal(size=32))), R.uniform(1, 2, 32))),
        lambda g, x: g.Div(g.Sinh(x), g.Cosh(x)),
        lambda g, x: g.Add(g.Relu(x), g.Log(g.Add(g.Exp(g.Neg(g.Abs(x))), 1.0))),
        lambda g, x: g.FastGelu(x, **CONTRIB),
        lambda g, x: g.QuickGelu(x, **CONTRIB),
    ],
    "dense-contraction": [
        lambda g, x: g.Sum(*(g.Gemm(part, dense(8), R.normal(size=32)) for part in quarters(g, x))),
        lambda g, x: g.MatMul(g.Pad(x, [0, 0, 0, 96]), dense(128) * (np.arange(128) < 40)[:, None]),
        lambda g, x: g.MatMul(g.Relu(g.Tile(x, [1, 4])), dense(128) * (np.arange(128) < 32)[:, None]),
        lambda g, x: g.MatMul(g.Reshape(x, [0, 2, 16]), dense(16)),
        lambda g, x: g.Sub(
            *(g.ReduceSum(g.Gather(x, half, axis=1), [2]) for half in np.split(R.random((9, 32)).argsort(), 2, 1))
        ),
        lambda g, x: g.ReduceSum(g.Where(dense() > 0, u := g.Unsqueeze(x, [1]), g.Neg(u)), [2]),
        signed_terms,
        table_for_each_input,
        whole_input_expert,
        lambda g, x: g.ReduceMean(g.Mul(g.Mul(x, g.Relu(g.Gather(x, np.arange(32)[::-1], axis=1))), 0.125), [1]),
        lambda g, x: g.ConvTranspose(g.Reshape(x, [0, 16, 2]), R.normal(size=(16, 3, 2)), strides=[2]),
        lambda g, x: g.RNN(g.Unsqueeze(x, [0]), dense(4)[None], dense(4, 4)[None], hidden_size=4, activations=["Relu"]),
        lambda g, x: g.FusedMatMul(x, dense(), transB=1, **CONTRIB),
        four_bit,
        lambda g, x: g.ReduceSum(
            g.Einsum(g.Reshape(g.Tile(x, [1, 2]), [0, 8, 8]), R.normal(size=(8, 8, 5)), equation="ngi,gio->ngo"), [1]
        ),
        lambda g, x: g.Conv(g.Pad(g.Reshape(x, [0, 4, 8]), [0, 0, 1] * 2, mode="wrap"), R.normal(size=(2, 4, 3))),
    ],
    "unverified": [
        lambda g, x: g.MurmurHash3(x, **CONTRIB),
        lambda g, x: in_if(g, x, lambda g, x: g.Mystery(x, domain="custom")),
    ],
}
LAWFUL = [
    lambda g, x: looked_up(g, x, np.exp),
    lambda g, x: looked_up(g, x, lambda t: t.clip(0), np.int8, 2),
    lambda g, x: looked_up(g, x, lambda t: t / (1 + abs(t)), np.int8, 127),
    lambda g, x: looked_up(g, x, lambda t: R.normal(size=t.shape)),
    lambda g, x: g.Div(x, g.Sqrt(g.Add(g.Mul(x, x), 1.0))),
    lambda g, x: g.Pow(g.Add(x, g.Sqrt(g.Add(g.Mul(x, x), 16.0))), 4.0),
    lambda g, x: g.Sum(g.HardSwish(x), g.Selu(x), g.Celu(x), g.Sin(x)),
    lambda g, x: g.ReduceMean(g.Gather(dense(50), g.Cast(g.Clip(x, 0.0, 49.0), to=7)), [1]),
    lambda g, x: g.AveragePool(g.Reshape(x, [0, 1, 32]), kernel_shape=[20]),
    lambda g, x: g.InstanceNormalization(g.Reshape(g.Exp(x), [0, 2, 16]), [1.0, 2.0], [0.0, 1.0]),
    lambda g, x: g.SkipLayerNormalization(g.Unsqueeze(x, [1]), g.Unsqueeze(x, [1]), *dense(2), **CONTRIB),
    lambda g, x: g.Add(
        x, g.Concat(*(g.MatMul(half, dense(16, 16)) for half in g.Split(x, axis=1, num_outputs=2, results=2)), axis=1)
    ),
    lambda g, x: g.CumSum(x, np.array(1)),
]


@pytest.mark.parametrize(("rule", "write"), [(rule, write) for rule, writes in BROKEN.items() for write in writes])
def test_each_disguise_breaks_its_rule_and_no_other(tmp_path, rule, write):
    assert broken_rules(icosa.lint(save(tmp_path, write))) == [rule]


@pytest.mark.parametrize("write", LAWFUL)
def test_lookalikes_raise_no_alarm(tmp_path, write):
    assert icosa.lint(save(tmp_path, write)).findings == []


class Rows(CalibrationDataReader):
    def __init__(self):
        self.rows = iter([{"x": dense(8).astype(np.float32)}])

    def get_next(self):
        return next(self.rows, None)


@pytest.mark.parametrize("form", [None, QuantFormat.QDQ, QuantFormat.QOperator])
def test_onnx_runtimes_quantised_forms(tmp_path, form):
    model, quantised = save(tmp_path, lambda g, x: g.Softmax(g.Sigmoid(g.MatMul(x, dense())))), tmp_path / "q.onnx"
    quantize_dynamic(model, quantised) if form is None else quantize_static(model, quantised, Rows(), form)
    assert broken_rules(icosa.lint(quantised)) == sorted(PLAIN)


def test_fused_attention(tmp_path):
    def attention(g, x):
        return g.Attention(g.Unsqueeze(x, [1]), dense(32, 96), R.normal(size=96), num_heads=2, **CONTRIB)

    assert broken_rules(icosa.lint(save(tmp_path, attention), select="D23,D25,D30")) == ["dense-contraction", "softmax"]


@pytest.mark.parametrize("wrap", [in_if, in_loop, in_scan])
def test_control_flow_of_known_length_compiles(tmp_path, wrap):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", wrap(g, g.input("x", 32, batch=1), lambda g, x: g.Mul(g.Softsign(x), 3.0)))
    icosa.compile(model, tmp_path / "m.icosa", policy="integer")
    for x in (dense(1), -abs(dense(1))):
        feeds = {"x": x.astype(np.float32)}
        assert relative_error(icosa.load(tmp_path / "m.icosa").run(feeds)["y"], run_onnx(model, feeds)["y"]) < 2e-3


def test_only_the_weights_that_are_needed_are_read(tmp_path, monkeypatch):
    g, read, read_array = Graph(), [], tensors.read_array
    path = g.save(tmp_path / "m.onnx", g.MatMul(g.Gather(dense(500, 80), g.input("x", dtype=np.int64)), dense(80, 80)))
    onnx.save(onnx.load(path), path, save_as_external_data=True, all_tensors_to_one_file=False)
    monkeypatch.setattr(
        tensors, "read_array", lambda tensor, folder: read.append(tensor.name) or read_array(tensor, folder)
    )
    assert broken_rules(icosa.lint(path)) == ["dense-contraction"]
    assert read == ["w1"]
    report = icosa.compile(path, tmp_path / "m.icosa", policy="integer", data={"x": np.arange(9)})
    assert report.manifest["export_gap"]["comparator"] == "ONNX Runtime"
    (tmp_path / "w1").unlink()
    assert broken_rules(icosa.lint(path)) == ["unverified"]
    with pytest.raises(icosa.IcosaError, match="w1 are missing"):
        icosa.compile(path, tmp_path / "m.icosa", policy="integer")


def test_a_hugging_face_folder_lints_at_its_source_lines(tmp_path):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(tmp_path)
    report = icosa.lint(tmp_path)
    assert broken_rules(report) == sorted(PLAIN)
    assert all(re.search(r"llama|attention|activations", finding.places[0].file) for finding in report.findings)
    assert len(report.maps) == 2 * 7 + 1

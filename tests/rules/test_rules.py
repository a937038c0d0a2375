import numpy as np
import pytest
import torch
from support import Graph, Module, broken_rules, expanded

import icosa
from icosa import nn

R = np.random.default_rng(4)


def dense(inputs=32, outputs=32):
    return R.normal(size=(inputs, outputs))


def sigmoid(g, x):
    return g.Reciprocal(g.Add(g.Exp(g.Neg(x)), 1.0))


def normalised(g, weights):
    return g.Div(weights, g.ReduceSum(weights, [-1]))


def butterfly(g, x):
    for _ in range(3):
        x = g.Reshape(g.Einsum(g.Reshape(x, [0, 2, 16]), R.normal(size=(2, 16, 16)), equation="ngi,gio->nog"), [0, 32])
    return x


BROKEN = {
    "softmax": [
        lambda g, x: g.Softmax(x),
        lambda g, x: g.LogSoftmax(x),
        lambda g, x: g.ReduceLogSumExp(x, [1]),
        lambda g, x: normalised(g, g.Exp(x)),
        lambda g, x: normalised(g, g.Pow(2.0, g.Sub(x, g.ReduceMax(x, [1])))),
        lambda g, x: g.Mul(e := g.Exp(x), g.Reciprocal(g.Add(g.ReduceSum(e, [1]), 1e-9))),
        lambda g, x: g.Mul(x, g.Softmax(R.normal(size=32))),
    ],
    "banned-activation": [
        lambda g, x: g.Sigmoid(x),
        lambda g, x: g.Tanh(x),
        lambda g, x: g.Gelu(x),
        lambda g, x: g.Gelu(x, approximate="tanh"),
        lambda g, x: g.Mish(x),
        sigmoid,
        lambda g, x: g.Div(x, g.Add(g.Exp(g.Mul(x, -1.702)), 1.0)),
        lambda g, x: g.Log(g.Add(g.Exp(g.Mul(x, 40.0)), 1.0)),
        lambda g, x: g.Div(g.Sub(p := g.Exp(x), n := g.Exp(g.Neg(x))), g.Add(p, n)),
        lambda g, x: g.Mul(x, g.Sigmoid(R.normal(size=32))),
    ],
    "dense-contraction": [
        lambda g, x: g.MatMul(x, dense()),
        lambda g, x: g.MatMul(x, dense(32, 1)),
        lambda g, x: g.MatMul(x, expanded(R.normal(size=(4, 8, 4)))),
        lambda g, x: g.MatMul(x, dense() * (np.arange(32) < 17)[:, None]),
        lambda g, x: g.Transpose(g.MatMul(dense(), g.Transpose(x))),
        lambda g, x: g.ReduceSum(g.Mul(g.Unsqueeze(x, [1]), dense()), [2]),
        lambda g, x: g.ReduceSum(g.Mul(g.Unsqueeze(x, [1]), np.sign(dense())), [2]),
        lambda g, x: g.Sum(*(g.MatMul(part, dense(8)) for part in g.Split(x, axis=1, num_outputs=4, results=4))),
        lambda g, x: g.Conv(g.Reshape(x, [0, 4, 8]), R.normal(size=(4, 4, 3)), strides=[2]),
        lambda g, x: g.ReduceSum(g.Mul(x, g.Gather(x, np.arange(32)[::-1], axis=1)), [1]),
        lambda g, x: g.MatMul(a := g.Reshape(x, [0, 2, 16]), g.Transpose(a, perm=[0, 2, 1])),
    ],
    "unverified": [lambda g, x: g.Mystery(x, domain="custom")],
    "no-integer-form": [
        lambda g, x: g.Det(g.Reshape(x, [0, 2, 4, 4])),
        lambda g, x: g.NonZero(x),
        lambda g, x: g.Mul(n := g.Cast(x, to=7), n),
    ],
}

LAWFUL = [
    lambda g, x: g.Exp(x),
    lambda g, x: g.Elu(x),
    lambda g, x: g.Pow(g.Relu(x), 2.0),
    lambda g, x: g.HardSigmoid(g.Softsign(x)),
    lambda g, x: normalised(g, g.Add(g.Mul(x, x), 1.0)),
    lambda g, x: normalised(g, g.Exp(g.Mul(g.Log(g.Abs(x)), 4.0))),
    lambda g, x: g.LayerNormalization(g.Exp(x), R.normal(size=32)),
    lambda g, x: g.LayerNormalization(g.Mul(x, R.normal(size=32)), R.normal(size=32)),
    lambda g, x: g.ReduceMean(butterfly(g, x), [1]),
    lambda g, x: g.Conv(g.Reshape(x, [0, 2, 16]), R.normal(size=(2, 1, 11)), group=2),
    lambda g, x: g.Conv(g.Reshape(x, [0, 8, 4]), R.normal(size=(4, 4, 3)), group=2),
    lambda g, x: g.MatMul(g.Slice(x, [0], [16], [1]), dense(16)),
    lambda g, x: g.MatMul(x, np.full((32, 1), 0.25)),
    lambda g, x: g.MatMul(g.Reshape(x, [0, 4, 8]), dense(8)),
    lambda g, x: g.ReduceSum(g.Mul(x, g.ReduceMax(x, [1])), [1]),
    lambda g, x: g.ArgMin(g.ReduceL1(g.Sub(g.Unsqueeze(x, [1]), dense()), [2], keepdims=0), axis=1),
]


def save(tmp_path, write):
    g = Graph()
    return g.save(tmp_path / "m.onnx", write(g, g.input("x", 32)))


@pytest.mark.parametrize(("rule", "write"), [(rule, write) for rule, writes in BROKEN.items() for write in writes])
def test_each_spelling_breaks_its_rule_and_no_other(tmp_path, rule, write):
    report = icosa.lint(save(tmp_path, write))
    assert [finding.rule for finding in report.findings] == [rule]
    assert not report.ok


@pytest.mark.parametrize("write", LAWFUL)
def test_lawful_models_raise_no_alarm(tmp_path, write):
    assert icosa.lint(save(tmp_path, write)).findings == []


class Broken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = torch.tanh(x)
        return x.softmax(-1)


def test_every_finding_is_reported_once_at_the_users_line():
    module = Broken()
    report = icosa.lint(module, torch.zeros(1, 16))
    first = Broken.forward.__code__.co_firstlineno
    found = {x["rule"]: (x["decision"], x["file"], x["line"] - first) for x in report.to_json()["findings"]}
    assert found == {
        "dense-contraction": ("D25", "test_rules.py", 2),
        "banned-activation": ("D25", "test_rules.py", 3),
        "softmax": ("D23", "test_rules.py", 4),
    }
    assert "layers.*  (3 places)\n   |  x = layer(x)" in str(report)
    assert module.training


def test_findings_after_an_op_that_cannot_be_seen_are_still_reported(tmp_path):
    model = save(tmp_path, lambda g, x: g.Softmax(g.MatMul(g.Mystery(x, domain="custom"), dense())))
    assert broken_rules(icosa.lint(model)) == ["dense-contraction", "softmax", "unverified"]


def test_the_gates_of_a_gru_are_banned(tmp_path):
    weights = R.normal(size=(1, 48, 32)), R.normal(size=(1, 48, 16))
    model = save(tmp_path, lambda g, x: g.GRU(g.Unsqueeze(x, [0]), *weights, hidden_size=16))
    assert {"banned-activation", "dense-contraction"} <= set(broken_rules(icosa.lint(model)))


def test_policies_selection_and_strictness(tmp_path):
    masked = dense() * (np.arange(32) % 2)[:, None]
    model = save(tmp_path, lambda g, x: g.Softmax(g.MatMul(x, masked)))
    assert broken_rules(icosa.lint(model)) == ["dense-kernel", "softmax"]
    assert icosa.lint(model, policy="integer").findings == []
    assert icosa.lint(model, select="d25").ok
    assert not icosa.lint(model, select="D25,D30", strict=True).ok
    with pytest.raises(icosa.IcosaError, match="no rule 'D99'"):
        icosa.lint(model, select="D99")


def test_weights_read_are_counted():
    module = Module(lambda m, token: m.map(m.rows(token)), rows=nn.Embedding(10, 64), map=nn.TopKLinear(64, 32))
    weights = icosa.lint(module, torch.tensor([1, 2])).weights
    assert (weights["read"], weights["stored"]) == (64 + 8 * 4 * 4, 640 + 8 * 16 * 4)


def test_a_served_program_with_a_float_or_a_multiply_is_refused(tmp_path):
    path = tmp_path / "p.ir"
    path.write_text("""program served {
      %x = input {range = [0,9]} : i32[4]
      %y = mul %x, %x : i32[4]
      %z = to_float %y : f32[4]
      output z = %z
    }""")
    assert broken_rules(icosa.lint(path)) == ["float-at-serving", "multiplier-at-serving"]
    assert broken_rules(icosa.lint(path, policy="lawful-multiply")) == ["float-at-serving"]


def test_ir_text_is_judged_by_its_maps_and_never_passed_unseen(tmp_path):
    model = save(tmp_path, lambda g, x: g.MatMul(x, dense()))
    for stage, rule in (("import", "unverified"), ("recognise", "dense-contraction"), ("lower", "dense-contraction")):
        (tmp_path / "m.ir").write_text(icosa.show_ir(model, after=stage))
        assert broken_rules(icosa.lint(tmp_path / "m.ir")) == [rule]

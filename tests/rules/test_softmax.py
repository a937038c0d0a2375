"""Softmax is found by what it computes, in a graph and in training."""

import math

import pytest
import torch
from support import Graph, Module, broken_rules
from torch.nn import functional

import icosa
from icosa import nn


def total(x):
    return x.sum(-1, keepdim=True)


def normalised(weights):
    return weights / total(weights)


def after_max(x):
    return x - x.amax(-1, keepdim=True)


def by_squaring(x):
    y = 1 + x / 1024
    for _ in range(10):
        y = y * y
    return y


def series(x):
    y = 1 + x / 14
    for n in range(13, 0, -1):
        y = 1 + y * x / n
    return y


def by_newton(x):
    y = 1e-3 * (2 - 1e-3 * x)
    for _ in range(12):
        y = y * (2 - x * y)
    return y


def halves(x):
    a, b = x.exp().chunk(2, -1)
    return a / (a + b)


def signed_map(x):
    return x[:, :8] @ torch.tensor([[math.sin(3 * i + j) for j in range(4)] for i in range(8)])


def root_gate(x):
    return x * (1 + x * x).rsqrt()


SOFTMAX = {
    "an L1 norm": lambda x: functional.normalize(x.exp(), p=1),
    "a squared L2 norm": lambda x: functional.normalize((x / 2).exp()) ** 2,
    "an epsilon on each term": lambda x: normalised(x.exp() + 1e-9),
    "clamped terms": lambda x: normalised(x.exp().clamp(1e-6, 1e4)),
    "a clamped sum": lambda x: x.exp() / total(x.exp()).clamp(min=1e-3),
    "a sink": lambda x: x.exp() / (1 + total(x.exp())),
    "a mask": lambda x: normalised(torch.where(x > -1, x.exp(), 0)),
    "a ratio to one term": lambda x: normalised((e := x.exp()) / e[:, :1]),
    "expm1": lambda x: normalised(x.expm1() + 1),
    "sinh and cosh": lambda x: normalised(x.sinh() + x.cosh()),
    "a reciprocal": lambda x: normalised(1 / (-x).exp()),
    "a root": lambda x: normalised((2 * x).exp().sqrt()),
    "a cube": lambda x: normalised(x.exp() ** 3),
    "exp of log of exp": lambda x: normalised(x.exp().log().exp()),
    "repeated squaring": lambda x: normalised(by_squaring(x)),
    "a high power": lambda x: normalised((1 + x / 4096) ** 4096),
    "a series": lambda x: normalised(series(x)),
    "the odds of a sigmoid": lambda x: normalised((s := x.sigmoid()) / (1 - s)),
    "a ratio of tanh": lambda x: normalised((1 + (t := (x / 2).tanh())) / (1 - t)),
    "an ELU after the max step": lambda x: normalised(functional.elu(after_max(x)) + 1),
    "two inverse roots": lambda x: x.exp() * (r := total(x.exp()).rsqrt()) * r,
    "the log of a root": lambda x: total(x.exp()).sqrt().log10(),
    "a product with ones": lambda x: (e := x[:, :8].exp()) / (e @ torch.ones(8, 1)),
    "two halves": halves,
    "a run-time epsilon": lambda x: normalised(x.exp() + 1e-6 * x.flip(-1).abs()),
    "a negated term": lambda x: (a := x[:, :16].exp()) / (a - (-x[:, 16:].exp())),
    "its square": lambda x: (2 * x).exp() / total(x.exp()) ** 2,
    "a logarithm far out": lambda x: normalised(torch.where(x > 99, x.abs().log(), x).exp()),
    "a wide asinh": lambda x: normalised((256 * (x / 256).asinh()).exp()),
    "two L2 norms": lambda x: functional.normalize(x.exp()) * functional.normalize(x.exp()),
    "a run-time base": lambda x: normalised((2 + x.abs().amax(-1, keepdim=True)) ** x),
    "a logarithm in the exponent": lambda x: normalised((x + x.abs().log()).exp()),
    "a pool": lambda x: (e := x[:, None].exp()) / functional.avg_pool1d(e, 32),
    "a convolution": lambda x: (e := x[:, None].exp()) / functional.conv1d(e, torch.ones(1, 1, 5), padding=2),
    "Newton's reciprocal": lambda x: x.exp() * by_newton(total(x.exp())),
}
LAWFUL = {
    "the head": lambda x: normalised(nn.Head()(x)),
    "the head by exp and asinh": lambda x: normalised((4 * (x / 4).asinh()).exp()),
    "the head's log score": lambda x: normalised(nn.Head()(x)).log(),
    "a power": lambda x: normalised(x.relu() ** 16 + 1e-6),
    "an ELU": lambda x: normalised(functional.elu(x) + 1),
    "a squared norm of an ELU": lambda x: functional.rms_norm(functional.elu(x), (32,)).relu() ** 2,
    "an L2 norm": lambda x: functional.normalize(x.exp()),
    "a squared layer norm": lambda x: functional.layer_norm(x.exp(), (32,)) ** 2,
    "a ratio to the maximum": lambda x: (e := x.exp()) / e.amax(-1, keepdim=True),
    "a cancelled exponential": lambda x: normalised((x * x).exp().log()),
    "a gated sum": lambda x: nn.gate(total(x.exp())),
    "a root gate on a sum": lambda x: root_gate(total(x.exp())),
    "an L1 norm of a residual": lambda x: functional.normalize(x.flip(-1) + x.exp(), p=1),
    "a short series": lambda x: normalised(1 + x + x * x / 2),
    "a gated map": lambda x: root_gate(signed_map(x.exp())),
}


def linted(function):
    return icosa.lint(Module(lambda _, x: function(x)), torch.ones(2, 32))


def audited(function):
    x = torch.randn(6, 32, requires_grad=True)
    with icosa.TrainingAudit() as audit:
        y = function(x)
        y.backward(torch.ones_like(y))
    return audit.report


@pytest.mark.parametrize("judge", [linted, audited])
@pytest.mark.parametrize("case", SOFTMAX)
def test_every_spelling_is_found(judge, case):
    assert "softmax" in broken_rules(judge(SOFTMAX[case]))


@pytest.mark.parametrize("judge", [linted, audited])
@pytest.mark.parametrize("case", LAWFUL)
def test_lookalikes_raise_no_alarm(judge, case):
    assert judge(LAWFUL[case]).findings == []


def test_a_running_total_in_a_state_is_a_sum(tmp_path):
    g = Graph()
    weights = g.Exp(g.input("x", 4))
    running = g.Add(g.Mul(g.input("total", 4), 0.9), weights)
    model = g.save(tmp_path / "m.onnx", g.Div(weights, running), next_total=running)
    assert broken_rules(icosa.lint(model)) == ["softmax"]


def test_a_power_of_two_by_a_shift_is_an_exponential(tmp_path):
    g = Graph()
    level = g.Cast(g.Clip(g.input("x", 32), 0.0, 15.0), to=12)
    weights = g.Cast(g.BitShift(g.Cast(1, to=12), level, direction="LEFT"), to=1)
    model = g.save(tmp_path / "m.onnx", g.Div(weights, g.ReduceSum(weights, [1])))
    assert "softmax" in broken_rules(icosa.lint(model))


def test_a_learned_temperature_is_no_softmax():
    model = Module(lambda m, x: normalised(nn.Head()(x * m.t.exp())), t=torch.zeros(()))
    assert icosa.lint(model, torch.ones(2, 32)).findings == []
    assert audited(model).findings == []

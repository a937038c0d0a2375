import inspect

import model as example
import pytest
import torch
from support import Module, broken_rules
from torch.nn import functional

import icosa
from icosa import nn


def audited(function, **options):
    x, w = torch.randn(6, 32, requires_grad=True) * 1, torch.nn.Parameter(torch.randn(32, 32))
    with icosa.TrainingAudit(**options) as audit:
        function(x, w).sum().backward()
    return audit


@torch.library.custom_op("tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


class Surrogate(torch.autograd.Function):
    """A step whose gradient is a sigmoid's."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sigmoid()


class DenseGradient(torch.autograd.Function):
    """A routed map with a straight-through gradient to every input."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x[:, :8] @ w[:8]

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w.T, x.T @ gradient


def blocks(x):
    return x.unflatten(-1, (8, 4))


BROKEN = {
    "softmax": [
        lambda x, w: x.softmax(-1),
        lambda x, w: functional.cross_entropy(x, torch.zeros(6, dtype=torch.long)),
        lambda x, w: (e := (x - x.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True),
        lambda x, w: (2**x).sum(-1).log(),
    ],
    "banned-activation": [
        lambda x, w: functional.gelu(x),
        lambda x, w: functional.silu(x.clone(), inplace=True),
        lambda x, w: functional.glu(x),
        lambda x, w: functional.mish(x),
        lambda x, w: 1 / (1 + torch.exp(-x).view(-1)),
        lambda x, w: functional.binary_cross_entropy_with_logits(x, torch.ones(6, 32)),
        lambda x, w: Surrogate.apply(x),
    ],
    "dense-contraction": [
        lambda x, w: x @ w,
        lambda x, w: w @ x.T,
        lambda x, w: x @ x.T,
        lambda x, w: sum(x[:, i : i + 8] @ w[i : i + 8] for i in range(0, 32, 8)),
        lambda x, w: (x[:, None] * w).sum(-1),
        lambda x, w: (x * x.flip(1)).sum(-1),
        lambda x, w: nn.hamilton(blocks(w), blocks(x)[:, None]).sum(2),
        lambda x, w: functional.conv1d(x.view(6, 4, 8), w.view(-1, 4, 4)),
        lambda x, w: DenseGradient.apply(x, w),
    ],
    "dense-kernel": [lambda x, w: x @ (w * (torch.arange(32) % 2).expand(32, 32).T)],
    "unverified": [lambda x, w: x + mystery(x.detach())],
}
LAWFUL = [
    lambda x, w: nn.gate(x) * x.exp() + functional.elu(x) + functional.hardswish(x),
    lambda x, w: functional.layer_norm(x * w[0], (32,)) + functional.normalize(x),
    lambda x, w: torch.cat([x[:, :16] @ w[:16], x[:, 16:] @ w[16:]], 1),
    lambda x, w: torch.einsum("ngi,gio->ngo", x.view(6, 2, 16), w.view(2, 16, 32)),
    lambda x, w: nn.hamilton(blocks(w)[:, :3], blocks(x)[:, None, :3]).sum(2),
    lambda x, w: functional.conv1d(x.view(6, 2, 16), w[:2, None, :11], groups=2),
    lambda x, w: nn.TopKLinear(32, 8, 0.5)(functional.dropout(x)),
]


@pytest.mark.parametrize(("rule", "function"), [(rule, f) for rule, functions in BROKEN.items() for f in functions])
def test_banned_work_is_found_in_this_file(rule, function):
    report = audited(function).report
    assert broken_rules(report) == [rule]
    assert {place.file for finding in report.findings for place in finding.places} == {"test_training_audit.py"}


@pytest.mark.parametrize("function", LAWFUL)
def test_lawful_work_raises_no_alarm(function):
    assert audited(function).report.findings == []


def test_a_backward_pass_has_its_own_line():
    (finding,) = audited(lambda x, w: Surrogate.apply(x)).report.findings
    assert finding.places[0].line == inspect.getsourcelines(Surrogate.backward)[1] + 2


def test_fused_attention_and_recurrences_are_not_passed():
    attention = audited(lambda x, w: functional.scaled_dot_product_attention(*[x[None, None]] * 3)).report
    assert {"softmax", "dense-contraction"} <= set(broken_rules(attention))
    assert not audited(lambda x, w: torch.nn.LSTM(32, 4)(x)[0]).report.ok


def train_example(model):
    import train

    with icosa.TrainingAudit() as audit:
        train.train(model, bytes(range(256)), steps=5, seed=0, bfloat16=True)
    return audit


def test_the_examples_training_passes_and_its_control_fails():
    train_example(example.lawful(width=32, depth=1)).check()
    control = train_example(example.control(width=16, depth=1))
    assert broken_rules(control.report) == ["banned-activation", "dense-contraction", "softmax"]
    with pytest.raises(AssertionError, match=r"model\.py"):
        control.check()


def test_the_audit_changes_no_result():
    def gradient():
        torch.manual_seed(0)
        x = torch.randn(4, 8, requires_grad=True)
        functional.mish(functional.dropout(x)).sum().backward()
        return x.grad

    with icosa.TrainingAudit():
        inside = gradient()
    assert torch.equal(inside, gradient())


def test_the_result_enters_the_sheet_and_binds(tmp_path):
    module, x, sheet = Module(lambda m, x: x.relu()), torch.ones(2, 4), tmp_path / "sheet.toml"
    icosa.draft_sheet(module, sheet, x)
    audited(LAWFUL[0]).enter_in_sheet(sheet)
    assert 'scan = "passed: no findings under policy lawful' in sheet.read_text()
    assert icosa.lint(module, x, sheet=sheet).ok
    audited(BROKEN["softmax"][0]).enter_in_sheet(sheet)
    assert "softmax" in broken_rules(icosa.lint(module, x, sheet=sheet))

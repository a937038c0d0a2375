"""The way in, and ordinary models under the integer policy."""

import digits
import pytest
import torch
from support import Module, broken_rules, expanded

import icosa
from icosa import nn


def test_a_dense_layer_that_is_already_routed_keeps_its_function():
    source, dense, x = nn.RoutedLinear(32, 16), torch.nn.Linear(32, 16), torch.randn(5, 32)
    dense.weight.data = torch.from_numpy(expanded(source.quaternion.detach().numpy()).T.copy())
    routed = nn.route(dense, keep=0.25)
    assert isinstance(routed, nn.RoutedLinear)
    torch.testing.assert_close(routed(x), dense(x))


def test_odd_widths_shared_layers_and_activations():
    shared = torch.nn.Linear(30, 30)
    model = torch.nn.Sequential(
        shared, torch.nn.Tanh(), shared, torch.nn.SiLU(), torch.nn.Linear(30, 3), torch.nn.Softmax(-1)
    )
    routed, x = nn.route(model, swap_activations=True), torch.randn(2, 30)
    assert (routed[0] is routed[2], model[0] is shared, routed(x).shape) == (True, True, (2, 3))
    assert icosa.lint(routed, x).findings == []
    assert isinstance(nn.route(model)[1], torch.nn.Tanh)


def test_the_dense_hamilton_model_is_refused_until_it_is_routed():
    model = nn.Sequential(nn.RoutedLinear(64, 64, keep=1))
    (finding,) = icosa.lint(model).findings
    assert (finding.rule, "only lacks a route" in finding.note) == ("dense-contraction", True)
    assert broken_rules(icosa.lint(nn.route(model, keep=0.5))) == []


def test_digits_stay_within_a_point_of_the_dense_model(capsys):
    dense, served = digits.main()
    assert served >= dense - 0.01 > 0.95
    assert "error[D25 dense-contraction]" in capsys.readouterr().out


def cnn():
    layers = [torch.nn.Conv2d(1, 8, 3, padding=1), torch.nn.ReLU(), torch.nn.MaxPool2d(2), torch.nn.Conv2d(8, 16, 3)]
    return torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(16, 10))


ORDINARY = {
    "mlp": (lambda: torch.nn.Sequential(torch.nn.Linear(21, 50), torch.nn.GELU(), torch.nn.Linear(50, 7)), (21,)),
    "cnn": (cnn, (1, 10, 10)),
    "gru": (lambda: Module(lambda m, x: m.cell(x)[0][:, -1], cell=torch.nn.GRU(10, 16, batch_first=True)), (3, 10)),
    "cdist": (lambda: Module(lambda m, x: torch.cdist(x, m.c, p=1), c=torch.randn(9, 12)), (12,)),
    "nearest": (
        lambda: Module(lambda m, x: ((x[:, None] - m.c).abs().sum(-1).argmin(-1), x.amax(1)), c=torch.randn(9, 12)),
        (12,),
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_models_compile_under_the_integer_policy(tmp_path, name):
    make, shape = ORDINARY[name]
    module, x = make(), torch.randn(200, *shape)
    data = {"x" if isinstance(module, Module) else "input": x}
    gap = icosa.compile(module, tmp_path / "m.icosa", x, data=data, policy="integer").manifest["export_gap"]
    assert (gap["comparator"], gap["relative_rms"] < 0.1) == ("ONNX Runtime", True)

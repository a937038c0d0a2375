import numpy as np
import pytest
import torch
from support import expanded
from torch.utils.flop_counter import FlopCounterMode

from icosa import nn


def dense(layer):
    return torch.from_numpy(expanded(layer.quaternion.detach().numpy()))


def test_hamilton_convention():
    assert nn.hamilton(torch.tensor([1, 2, 3, 4]), torch.tensor([5, 6, 7, 8])).tolist() == [-60, 12, 30, 24]


def test_static_route_equals_the_dense_product_of_its_parameter():
    layer, x = nn.RoutedLinear(64, 32), torch.randn(3, 5, 64)
    assert layer.quaternion.shape == (8, 16, 4)
    assert layer.quaternion.any(-1).sum(1).tolist() == [4] * 8
    torch.testing.assert_close(layer(x), x @ dense(layer))


def test_top_k_keeps_the_largest_blocks_with_ties_to_the_lowest_index():
    layer, x = nn.TopKLinear(16, 8, keep=0.5), torch.tensor([[1.0, 2, -3, 2], [1, 1, 1, 1]]).repeat_interleave(4, 1)
    mask = torch.tensor([[0, 1, 1, 0], [1, 1, 0, 0]]).repeat_interleave(4, 1)
    assert layer.quaternion.shape == (2, 4, 4)
    torch.testing.assert_close(layer(x), (x * mask) @ dense(layer))


@pytest.mark.parametrize(
    "make", [lambda: nn.RoutedLinear(24, 8, 0.5), lambda: nn.TopKLinear(24, 8), lambda: nn.Recurrence(8)]
)
def test_gradients(make):
    layer, x = make().double(), torch.randn(2, 4, 24, dtype=torch.float64, requires_grad=True)
    weights = dict(layer.named_parameters())

    def function(x, *values):
        return torch.func.functional_call(layer, dict(zip(weights, values, strict=True)), (x,))

    assert torch.autograd.gradcheck(function, (x, *weights.values()))


@pytest.mark.parametrize(("kind", "share"), [(nn.RoutedLinear, 0.25), (nn.TopKLinear, 0)])
def test_no_pass_runs_an_all_input_product(kind, share):
    layer, x = kind(128, 64), torch.randn(10, 128, requires_grad=True)
    full = 2 * 10 * 128 * 64
    with FlopCounterMode(display=False) as forward:
        y = layer(x)
    with FlopCounterMode(display=False) as backward:
        y.sum().backward()
    assert (forward.get_total_flops(), backward.get_total_flops()) == (share * full, 2 * share * full)


def test_steps_equal_the_whole_sequence(small_lm):
    model, tokens = nn.load(small_lm / "checkpoint"), torch.randint(256, (2, 9))
    step = nn.Step(model)
    states, outputs = step.zero_states(2), []
    for token in tokens.T:
        output, *states = step(token, *states)
        outputs.append(output)
    torch.testing.assert_close(torch.stack(outputs, 1), model(tokens), rtol=1e-4, atol=1e-5)


def test_the_head_is_the_algebraic_one_and_its_score_is_the_log_score():
    z = torch.linspace(-30, 30, 12, dtype=torch.float64).view(3, 4)
    weights, targets = nn.Head()(z), torch.tensor([0, 3, 1])
    np.testing.assert_allclose(weights, np.exp(4 * np.arcsinh(z.numpy() / 4)))
    torch.testing.assert_close(
        nn.log_score(weights, targets), torch.nn.functional.cross_entropy(weights.log(), targets)
    )


def test_a_checkpoint_round_trips_and_refuses_foreign_layers(tmp_path):
    model, x = nn.Sequential(nn.RoutedLinear(16, 16, bias=True), nn.Residual(nn.Gate())), torch.randn(2, 16)
    nn.save(model, tmp_path)
    assert torch.equal(nn.load(tmp_path)(x), model(x))
    with pytest.raises(ValueError, match="Linear is not an icosa"):
        nn.save(nn.Sequential(torch.nn.Linear(2, 2)), tmp_path)
    assert torch.equal(nn.load(tmp_path)(x), model(x))

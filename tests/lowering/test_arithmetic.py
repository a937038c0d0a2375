"""Float ops outside the maps, element by element, against NumPy in float64 or float32."""

import math

import fuzzing
import numpy as np
import pytest
from support import Graph, assert_backends_agree, expanded

import icosa
from icosa.geometry.icosian.snap import snap_map
from icosa.lowering import functions

f32, LOWEST = np.float32, np.finfo(np.float32).min


@pytest.fixture
def serve(tmp_path):
    """`serve(lambda g, x: g.Exp(x), x=array)`. The function may give a dict of outputs, and `state` names states."""

    def run(body, state=(), **feeds):
        g, feeds = Graph(), {name: np.asarray(x, f32) for name, x in feeds.items()}
        shapes = {name: x.shape[1:] for name, x in feeds.items()}
        shapes |= dict.fromkeys(state, next(iter(shapes.values())))
        y = body(g, *(g.input(name, *shape, batch=1 if state else "n") for name, shape in shapes.items()))
        model = g.save(tmp_path / "m.onnx", **(y if isinstance(y, dict) else {"y": y}))
        icosa.compile(model, tmp_path / "m.icosa", policy="integer")
        return icosa.load(tmp_path / "m.icosa").run(feeds)["y"]

    return run


def softmax(x):
    weights = np.exp(x.astype(float) - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("seed", [*range(30), 1074, 1213, 1650])
def test_hostile_inputs_to_random_graphs(tmp_path, seed):
    faults, _ = fuzzing.trial(seed, tmp_path)
    assert not faults


def test_the_fuzzer_sees_a_product_that_is_too_short(tmp_path, monkeypatch):
    monkeypatch.setattr("icosa.lowering.arithmetic._leading_bits", lambda x, bits: (x >> 22) << (bits - 8))
    assert any(fuzzing.trial(seed, tmp_path)[0] for seed in range(20))


@pytest.mark.parametrize(
    ("op", "exact", "low", "high"),
    [
        ("Exp", np.exp, -6, 0.5),
        ("Log", np.log, -37, 38),
        ("Sqrt", np.sqrt, -37, 38),
        ("Reciprocal", np.reciprocal, -37, 37),
        ("Atan", np.arctan, -30, 30),
        ("Erf", np.vectorize(math.erf), -30, 1),
        ("Sin", np.sin, -30, 0.3),
    ],
)
def test_functions_are_as_fine_as_the_artifact_says(serve, rng, op, exact, low, high):
    x = f32(10 ** rng.uniform(low, high, (4096, 32)))
    x *= f32(1 if op in ("Log", "Sqrt") else rng.choice([-1, 1], x.shape))
    np.testing.assert_allclose(serve(lambda g, x: getattr(g, op)(x), x=x), exact(x.astype(float)), functions.ERROR)


@pytest.mark.parametrize("low", [LOWEST, -1e9, -np.inf])
def test_a_mask_leaves_the_other_values_alone(serve, rng, low):
    x, z = f32(rng.normal(size=(2, 64, 8)))
    found = serve(lambda g, x, z: g.Where(g.Greater(z, 0.0), x, f32(low)), x=x, z=z)
    np.testing.assert_array_equal(found, np.where(z > 0, x, f32(low)))
    mask = np.where(np.arange(8) < 5, 0, f32(low)) + np.zeros_like(x)
    np.testing.assert_allclose(serve(lambda g, x, z: g.Softmax(g.Add(x, z)), x=x, z=mask), softmax(x + mask), 1e-5)


def test_a_mask_after_a_map(serve, rng):
    weights, x = expanded(snap_map(rng.normal(size=(4, 4, 4))).values()) / 4, f32(rng.normal(size=(64, 16)))
    mask = np.where(np.arange(16) < 9, 0, LOWEST)
    found = serve(lambda g, x: g.Softmax(g.Add(g.MatMul(x, weights), f32(mask))), x=x)
    np.testing.assert_allclose(found, softmax(x @ weights + mask), 0.02)


@pytest.mark.parametrize("shape", [(), (16,)])
@pytest.mark.parametrize("then_a_map", [False, True])
def test_an_epsilon_after_a_map_is_not_lost(serve, rng, shape, then_a_map):
    weights, x = expanded(snap_map(rng.normal(size=(4, 4, 4))).values()), f32(rng.normal(size=(64, 16)))
    epsilon = f32(1e-12 * rng.uniform(1, 2, shape))

    def logarithm(g, x):
        y = g.Log(g.Add(g.Relu(g.MatMul(x, weights)), epsilon))
        return g.MatMul(y, weights) if then_a_map else y

    expected = np.log(np.maximum(x @ weights, 0) + epsilon) @ (weights if then_a_map else np.eye(16))
    assert np.median(abs(serve(logarithm, x=x) - expected).max(1)) < 0.005 * abs(expected).max()


def test_a_table_after_a_map_follows_its_function_down_to_zero(serve):
    x = f32(np.linspace(-1, -120, 4096).reshape(-1, 1) * np.eye(16)[0])
    weights = expanded(snap_map(np.ones((4, 4, 1)) * [1, 0, 0, 0]).values())
    found = serve(lambda g, x: g.Exp(g.MatMul(x, weights)), x=x)[:, 0]
    normal = x[:, 0] > -80
    np.testing.assert_allclose(np.log(found[normal]), x[normal, 0], atol=0.2)
    assert not found[x[:, 0] < -110].any()


def test_the_reciprocal_of_infinity_is_zero(serve):
    assert serve(lambda g, x: g.Sign(g.Reciprocal(x)), x=[[np.inf, -np.inf, 3e38]]).tolist() == [[0, 0, 1]]


def test_an_infinity_that_a_map_would_read_is_refused(serve, rng):
    x = np.where(np.arange(16) == 3, -np.inf, rng.normal(size=(2, 16)))
    with pytest.raises(icosa.IcosaError, match=r"an infinity at .*, which a map would read"):
        serve(lambda g, x: g.MatMul(x, np.sign(rng.normal(size=(16, 16)))), x=x)  # plain pairs


def test_every_float_passes_through_unchanged_on_every_backend(serve, tmp_path, rng, gpu):
    x = rng.integers(0, 2**32, (64, 40), np.uint32).view(f32)
    x[np.isnan(x)], x[0, :4] = 0, [np.inf, -np.inf, LOWEST, 1e-45]
    np.testing.assert_array_equal(serve(lambda g, x: g.Neg(x), x=x), -x)
    assert_backends_agree(tmp_path / "m.icosa", {"x": x[:2]})


def test_a_result_beyond_float32_is_infinite(serve):
    x = [[np.inf, 1, -3, 2], [3e38, 3e38, 0, 0], [-np.inf, -1, 5, 0]]
    np.testing.assert_array_equal(serve(lambda g, x: g.ReduceSum(x, [1]), x=x), [[np.inf], [np.inf], [-np.inf]])


def test_norms_of_rows_far_from_zero(serve, rng):
    x = f32(1013 + 5 * rng.normal(size=(32, 96)))
    x[0] = 100
    centred = x - x.mean(1, float, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(serve(lambda g, x: g.LayerNormalization(x, np.ones(96)), x=x), expected, 1e-4, 1e-5)


def test_a_variance_from_two_means_survives(serve, rng):
    def variance(g, x):
        mean = g.ReduceMean(x, [1])
        return g.Sub(g.ReduceMean(g.Mul(x, x), [1]), g.Mul(mean, mean))

    x = f32(100 + rng.normal(size=(32, 96)))
    np.testing.assert_allclose(serve(variance, x=x), x.var(1, float, keepdims=True), 1e-3)


def test_a_long_sum_keeps_its_small_terms(serve, rng):
    x = f32(rng.normal(size=(2, 128_000)))
    x[:, 0] = 12
    np.testing.assert_allclose(serve(lambda g, x: g.Softmax(x), x=x), softmax(x), 1e-4)
    x = f32(-rng.random((2, 100_003, 2)))  # a prime, so that the last piece is short
    x[:, 0] = 2e9
    np.testing.assert_allclose(serve(lambda g, x: g.ReduceSum(x, [1]), x=x), x.sum(1, float, keepdims=True), 3e-6)


def test_exact_quotients_are_whole(serve):
    divisors, quotients = np.meshgrid(np.r_[1:300, 3600, 4093], np.arange(-200, 201))
    x = f32(divisors * quotients)
    np.testing.assert_array_equal(serve(lambda g, x: g.Floor(g.Div(x, f32(divisors[0]))), x=x), quotients)
    np.testing.assert_array_equal(serve(lambda g, x, z: g.Ceil(g.Div(x, z)), x=x, z=divisors), quotients)
    np.testing.assert_array_equal(serve(lambda g, x: g.Floor(g.Sqrt(x)), x=quotients**2), abs(quotients))


def test_argmax_after_a_saturating_function(serve, rng):
    x = f32(2 * rng.normal(size=(256, 100)) + 3)
    expected = f32(1 / (1 + np.exp(-x.astype(float)))).argmax(1)
    assert (serve(lambda g, x: g.ArgMax(g.Sigmoid(x), axis=1, keepdims=0), x=x) == expected).mean() > 0.995


def test_a_small_input_survives_a_cancelling_function_inside_a_chain(serve, rng):
    x = f32(10 ** rng.uniform(-20, 1, (64, 16)))
    np.testing.assert_allclose(serve(lambda g, x: g.Sqrt(g.Sinh(x)), x=x), np.sqrt(np.sinh(x.astype(float))), 1e-3)
    found = serve(lambda g, x: g.Reciprocal(g.Elu(g.Neg(x))), x=x)
    np.testing.assert_allclose(found, 1 / np.expm1(-x.astype(float)), 1e-3)


@pytest.mark.parametrize("decay", [1, 0.9999, 0.9, -0.999])
def test_state_keeps_every_column_over_100_000_steps(serve, rng, decay):
    def step(g, x, h):
        return dict.fromkeys(["y", "next_h"], g.Add(g.Mul(h, f32(decay)), x))

    sizes = np.logspace(-6, 9, 16)
    x = f32((rng.normal(size=(100_000, 16)) + np.resize([1, -1, 0, 0.01], 16)) * sizes)
    weights = float(f32(decay)) ** np.arange(len(x))[::-1]
    error = abs(serve(step, state="h", x=x)[-1] - weights @ x)
    assert (error < 1e-4 * np.maximum(abs(weights @ x), np.linalg.norm(weights) * sizes)).all()


def test_rounding_has_no_bias(serve, rng):
    """What a long product of factors near 1 drifts by is the sum of its rounding errors."""
    x = f32(np.exp(rng.normal(size=(100_000, 8)) / 1000))

    def step(g, x, h):
        product = g.Mul(g.Add(h, 1.0), x)
        return {"y": product, "next_h": g.Sub(product, 1.0)}

    np.testing.assert_allclose(serve(step, state="h", x=x)[-1], x.prod(0, float), 2e-5)

"""Each ONNX op, served on every backend, against ONNX Runtime."""

import numpy as np
import pytest
from support import Graph, assert_backends_agree, relative_error, run_onnx

import icosa

R = np.random.default_rng(5)
WIDTH = 70  # fills no vector


def rms_norm(g, x):
    return g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [-1]), 1e-6)))


def grid(g, x):
    return g.Reshape(x, [0, 2, 5, 7])


CASES = {
    "arithmetic": lambda g, x, z: g.Sub(
        g.Mul(g.Add(x, R.normal(size=WIDTH)), z), g.Mul(g.Neg(z), R.normal(size=WIDTH))
    ),
    "quotient": lambda g, x, z: g.Div(x, g.Add(g.Abs(z), 0.1)),
    "by a constant": lambda g, x, z: g.Div(x, R.uniform(0.5, 9, WIDTH)),
    "clamps": lambda g, x, z: g.Add(g.Clip(x, -0.5, 3e38), g.Max(g.Min(x, z), g.Relu(z), g.LeakyRelu(x))),
    "hard gates": lambda g, x, z: g.Add(g.HardSwish(x), g.HardSigmoid(z)),
    "softsign": lambda g, x, z: g.Softsign(x),
    "transcendental": lambda g, x, z: g.Sum(g.Tanh(x), g.Sigmoid(z), g.Gelu(x), g.Softplus(z), g.Elu(x), g.Sin(z)),
    "logarithm": lambda g, x, z: g.Log(g.Add(g.Mul(x, x), g.Exp(z))),
    "powers": lambda g, x, z: g.Add(g.Pow(x, 3.0), g.Pow(g.Abs(z), 0.3)),
    "far from zero": lambda g, x, z: g.Sigmoid(g.Div(g.Sub(g.Add(g.Mul(x, 20.0), g.Add(z, 900.0)), 900.0), 10.0)),
    "rms norm": lambda g, x, z: rms_norm(g, x),
    "layer norm": lambda g, x, z: g.LayerNormalization(grid(g, x), R.normal(size=7), R.normal(size=7)),
    "batch norm": lambda g, x, z: g.BatchNormalization(grid(g, x), *R.uniform(0.5, 2, (4, 2))),
    "softmax": lambda g, x, z: g.Add(g.Softmax(x), g.LogSoftmax(z)),
    "selected mask": lambda g, x, z: g.ReduceMax(g.Where(g.Greater(z, 0.0), x, -np.inf), [1]),
    "added mask": lambda g, x, z: g.Softmax(g.Add(x, g.Mul(g.Cast(g.Less(z, 0.0), to=1), -1e9))),
    "logic": lambda g, x, z: g.Cast(g.Xor(g.And(g.Less(x, z), g.Not(g.LessOrEqual(x, 0.1))), g.Greater(z, 1.0)), to=1),
    "rounding": lambda g, x, z: g.Sum(g.Floor(x), g.Round(z), g.Cast(g.Cast(g.Mul(x, 64.0), to=7), to=1)),
    "gru": lambda g, x, z: g.Transpose(
        g.GRU(
            g.Transpose(g.Reshape(x, [0, 2, 35]), perm=[1, 0, 2]),
            R.normal(size=(1, 15, 35)) * (np.arange(35) < 7),
            R.normal(size=(1, 15, 5)) / 4,
            hidden_size=5,
            results=2,
        )[1],
        perm=[1, 0, 2],
    ),
    "sign": lambda g, x, z: g.Mul(g.Sign(x), z),
    "sums": lambda g, x, z: g.Add(g.ReduceSum(grid(g, x), [2]), g.ReduceL2(grid(g, z), [1, 2])),
    "extremes": lambda g, x, z: g.Sub(g.ReduceMax(grid(g, x), [3]), g.ReduceMin(grid(g, z), [2, 3])),
    "top-k": lambda g, x, z: g.GatherElements(z, g.TopK(x, [9], results=2)[1], axis=1),
    "top-k in rows": lambda g, x, z: g.TopK(grid(g, x), [2], axis=2, largest=0, results=2)[0],
    "argmax": lambda g, x, z: g.Gather(R.normal(size=(WIDTH, 5)), g.ArgMax(x, axis=1, keepdims=0)),
    "scatter": lambda g, x, z: g.ScatterElements(z, *g.TopK(x, [5], results=2)[::-1], axis=1),
    "one-hot": lambda g, x, z: g.OneHot(g.ArgMin(x, axis=1), np.array(WIDTH), [0.5, 2.0]),
    "layout": lambda g, x, z: g.Flatten(g.Transpose(g.Tile(grid(g, x), [1, 2, 1, 1]), perm=[0, 3, 1, 2])),
    "slices": lambda g, x, z: g.Concat(
        g.Slice(x, [-2], [3], [1], [-3]), *g.Split(z, [20, 50], axis=1, results=2)[::-1], axis=1
    ),
    "padding": lambda g, x, z: g.Pad(
        g.Pad(grid(g, x), [0, 0, 1, -1, 0, 0, 2, 0], 0.5), [0, 0, 0, 2] * 2, mode="reflect"
    ),
    "pools": lambda g, x, z: g.Add(
        g.MaxPool(grid(g, x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        g.AveragePool(grid(g, z), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    ),
    "depthwise": lambda g, x, z: g.Conv(
        grid(g, x), R.normal(size=(2, 1, 3, 5)), [0.1, 2.0], group=2, auto_pad="SAME_UPPER"
    ),
    "two activations": lambda g, x, z: g.MatMul(grid(g, x), g.Transpose(grid(g, z), perm=[0, 1, 3, 2])),
    "einsum": lambda g, x, z: g.Einsum(grid(g, x), R.normal(size=(2, 7, 3)), equation="...abc,acd->...dba"),
    "gemm": lambda g, x, z: g.Gemm(
        g.Slice(x, [0], [6], [1]), R.normal(size=(3, 6)), R.normal(size=3), transB=1, alpha=0.3
    ),
}


def build(tmp_path, case):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", CASES[case](g, g.input("x", WIDTH), g.input("z", WIDTH)))
    icosa.compile(model, tmp_path / "m.icosa", policy="integer")
    return model, tmp_path / "m.icosa"


@pytest.mark.parametrize("case", CASES)
def test_op_matches_onnx_runtime_on_every_backend(tmp_path, rng, gpu, case):
    model, artifact = build(tmp_path, case)
    feeds = {name: rng.normal(size=(40, WIDTH)).astype(np.float32) * 2 for name in "xz"}
    assert relative_error(icosa.load(artifact).run(feeds)["y"], run_onnx(model, feeds)["y"]) < 2e-3
    assert_backends_agree(artifact, {name: x[:2] for name, x in feeds.items()})


@pytest.mark.parametrize("case", ["arithmetic", "quotient", "rms norm", "softsign", "sums", "powers"])
def test_no_input_scale_saturates_or_vanishes(tmp_path, rng, case):
    model, artifact = build(tmp_path, case)
    session = icosa.load(artifact)
    for scale in (1e-9, 1e-4, 1e3, 1e9):
        feeds = {name: rng.normal(size=(8, WIDTH)).astype(np.float32) * scale for name in "xz"}
        assert relative_error(session.run(feeds)["y"], run_onnx(model, feeds)["y"]) < 3e-3, scale
    assert session.saturated == 0


def test_zero_input_gives_zero(tmp_path):
    feeds = {name: np.zeros((1, WIDTH), np.float32) for name in "xz"}
    assert not icosa.load(build(tmp_path, "rms norm")[1]).run(feeds)["y"].any()


def test_an_input_beyond_a_table_is_counted(tmp_path):
    g = Graph()
    icosa.compile(g.save(tmp_path / "m.onnx", g.Sin(g.input("x", 4))), tmp_path / "m.icosa", policy="integer")
    session = icosa.load(tmp_path / "m.icosa")
    with pytest.warns(UserWarning, match="2 values were clamped"):
        session.run({"x": [[1.0, 1e6, -1e7, 30.0]]})
    assert session.saturated == 2


def test_integer_arithmetic_is_exact(tmp_path, rng, gpu):
    g = Graph()
    a, b = (g.Cast(g.input(name, 5, dtype=np.int8), to=7) for name in "ab")
    model = g.save(tmp_path / "m.onnx", g.Sub(g.Mod(g.Mul(a, b), 101), g.Div(g.Mul(g.Abs(b), g.Sub(a, 37)), 7)))
    icosa.compile(model, tmp_path / "m.icosa", policy="integer")
    feeds = {name: rng.integers(-128, 128, (50, 5), np.int8) for name in "ab"}
    np.testing.assert_array_equal(icosa.load(tmp_path / "m.icosa").run(feeds)["y"], run_onnx(model, feeds)["y"])
    assert_backends_agree(tmp_path / "m.icosa", {name: x[:3] for name, x in feeds.items()})


def test_a_slow_recurrence_keeps_its_time_constant(tmp_path, rng):
    g, decay = Graph(), 1 - 10.0 ** rng.uniform(-3, -1, 16)
    h = g.Add(g.Mul(g.input("h", 16), decay), g.input("x", 16))
    icosa.compile(g.save(tmp_path / "m.onnx", h, next_h=h), tmp_path / "m.icosa", policy="integer")
    found = icosa.load(tmp_path / "m.icosa").run({"x": np.ones((3000, 16))})["y"][-1]
    np.testing.assert_allclose(found, (1 - decay**3000) / (1 - decay), rtol=3e-3)


def test_states_that_swap_are_read_before_they_are_written(tmp_path, gpu):
    g = Graph()
    x, a, b = (g.input(name, 3) for name in "xab")
    icosa.compile(g.save(tmp_path / "m.onnx", b, next_a=x, next_b=a), tmp_path / "m.icosa", policy="integer")
    rows = np.arange(1.0, 16).reshape(5, 3)
    np.testing.assert_array_equal(
        icosa.load(tmp_path / "m.icosa").run({"x": rows})["y"], [[0] * 3] * 2 + rows[:3].tolist()
    )
    assert_backends_agree(tmp_path / "m.icosa", {"x": rows})


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(tmp_path, gpu, seed):
    rng, g = np.random.default_rng(seed), Graph()
    rows, width = int(rng.choice([1, 3, 12])), int(rng.choice([1, 2, 17, 64, 130]))
    values = [g.input(name, rows, width) for name in "xz"]
    steps = [
        lambda a, b: g.Add(a, b),
        lambda a, b: g.Mul(a, g.Softsign(b)),
        lambda a, b: g.Max(a, g.Neg(b)),
        lambda a, b: g.Mul(a, rng.normal(size=(rows, 1))),
        lambda a, b: g.Sub(a, g.ReduceMean(b, [int(rng.integers(1, 3))])),
        lambda a, b: g.Gather(a, rng.permutation(width), axis=2),
        lambda a, b: g.Slice(g.Concat(a, b, axis=2), [width // 2], [width // 2 + width], [2]),
        lambda a, b: g.Add(a, g.ReduceMax(b, [2])),
        lambda a, b: g.Div(a, g.Sqrt(g.Add(g.ReduceSumSquare(b, [2]), 1.0))),
    ]
    for _ in range(10):
        values.append(steps[rng.integers(len(steps))](values[-1], values[rng.integers(len(values) - 1)]))
    model = g.save(tmp_path / "m.onnx", g.Add(values[-1], values[0]))
    icosa.compile(model, tmp_path / "m.icosa", policy="integer")
    feeds = {name: rng.normal(size=(9, rows, width)).astype(np.float32) for name in "xz"}
    assert relative_error(icosa.load(tmp_path / "m.icosa").run(feeds)["y"], run_onnx(model, feeds)["y"]) < 3e-3
    assert_backends_agree(tmp_path / "m.icosa", {name: x[:2] for name, x in feeds.items()})

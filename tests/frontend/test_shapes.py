"""Dynamic axes, `--shape` and `--state`. ONNX Runtime on the whole array is the oracle."""

import numpy as np
import onnx
import onnx.parser
import pytest
from support import relative_error, run_onnx

import icosa

RNG = np.random.default_rng(0)
DETECTOR = """(float[?,?] x, float[2,?,3] h, int64 rate) => (float[?,1] y, float[2,?,3] hN) {
    m = ReduceMean(x, one) f = Cast<to=1>(rate) s = Mul(m, f) d = Mul(h, half) hN = Add(d, s)
    first = Gather(hN, zero) y = ReduceSum(first, one)}"""
RECURRENT = """(float[{}] x, float[{}] h) => (float[?,1,?,2] y, float[1,?,2] hN) {{
    y, hN = RNN<hidden_size=2>(x, w, r, "", "", h)}}"""


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


CONSTANTS = {"zero": np.int64(0), "one": np.int64([1]), "half": np.float32(0.5)}
CONSTANTS |= {"w": normal(1, 2, 3), "r": normal(1, 2, 2)}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in (CONSTANTS | weights).items())
    onnx.save(model, "m.onnx")
    return model


def compiled(**options):
    icosa.compile("m.onnx", "m.icosa", policy="integer", **options)
    return icosa.load("m.icosa")


def assert_matches(served, feeds):
    for name, expected in run_onnx("m.onnx", feeds).items():
        assert served[name].shape == expected.shape
        assert relative_error(served[name], expected) < 0.01


def test_a_batch_may_lie_on_any_axis_beside_a_scalar():
    save(DETECTOR)
    data = {"x": normal(20, 6), "h": normal(2, 20, 3), "rate": np.array(3)}
    session = compiled(data=data)
    assert session.manifest["export_gap"]["rows"] == 20
    for rows in (5, 5, 2, 1):
        feeds = {"x": normal(rows, 6), "h": normal(2, rows, 3), "rate": np.array(2)}
        assert_matches(session.run(feeds), feeds)
    with pytest.raises(icosa.IcosaError, match=r"x is \[4, 6\], which makes 4, and h is \[2, 20, 3\], which makes 20"):
        session.run(data | {"x": normal(4, 6)})
    data["h"][1, 7, 2] = np.nan
    for use in (session.run, lambda data: compiled(data=data)):
        with pytest.raises(icosa.IcosaError, match=r"h has a NaN at \[1, 7, 2\]"):
            use(data)


def test_declared_state_streams_and_parity_remembers_it():
    save(DETECTOR)
    session, chunks = compiled(shape={"x": (1, 6)}, state={"h": "hN"}), normal(20, 6)
    h, rate = np.zeros((2, 1, 3), np.float32), np.array(2)
    for chunk in chunks[:, None]:
        y, h = run_onnx("m.onnx", {"x": chunk, "h": h, "rate": rate}).values()
        np.testing.assert_allclose(session.step({"x": chunk, "rate": rate})["y"], y, atol=1e-3)
    feeds = {"x": normal(3, 6), "h": normal(2, 3, 3), "rate": rate}
    assert_matches(session.run(feeds), feeds)
    assert icosa.parity("m.icosa", "m.onnx", data={"x": chunks, "rate": rate}).ok
    with pytest.raises(icosa.IcosaError, match="not compiled with --state h=y"):
        icosa.parity("m.icosa", "m.onnx", data={"x": chunks, "rate": rate}, state={"h": "y"})


@pytest.mark.parametrize("axes", [("t,b,3", "1,b,2"), ("?,?,3", "1,?,2")])
def test_time_before_the_batch_is_served_as_time(axes):
    save(RECURRENT.format(*axes))
    session = compiled(data={"x": normal(6, 1, 3), "h": normal(1, 1, 2)})
    feeds = {"x": normal(6, 4, 3), "h": normal(1, 4, 2)}
    assert_matches(session.run(feeds), feeds)


def test_time_with_declared_state_takes_any_length():
    save(RECURRENT.format("t,1,3", "1,1,2"))
    feeds = {"x": normal(9, 1, 3), "h": np.zeros((1, 1, 2), np.float32)}
    served = compiled(state={"h": "hN"}).run({"x": feeds["x"]})["y"]
    assert relative_error(served, run_onnx("m.onnx", feeds)["y"]) < 0.01


def test_time_is_refused_until_its_length_is_given():
    save("(float[t,3] x) => (float[t,3] y) {a = Abs(x) sums = CumSum(a, zero) y = Neg(sums)}")
    with pytest.raises(icosa.IcosaError, match=r"from CumSum node sums on.* --shape x=SIZE,3"):
        compiled()
    feeds = {"x": normal(7, 3)}
    assert_matches(compiled(shape={"x": (7, 3)}).run(feeds), feeds)


def test_the_recurrent_op_that_mixes_rows_is_named():
    save(RECURRENT.format("t,1,3", "1,1,2"))
    with pytest.raises(icosa.IcosaError, match="from RNN node y on"):
        compiled()


def test_time_that_the_state_does_not_carry_is_refused():
    save("(float[t,3] x, float[1,3] h) => (y, next_h) {s = CumSum(x, zero) y = Add(s, h) next_h = Neg(h)}")
    with pytest.raises(icosa.IcosaError, match="earlier rows affect output y other than through the state"):
        compiled()


def test_dynamic_quantisation_is_served_a_row_at_a_time():
    save("(float[n,3] x) => (float[n,3] y) {q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)}")
    x = normal(20, 3) * np.float32([[1], [1000]] * 10)
    served = compiled(data={"x": x}).run({"x": x})["y"]
    assert relative_error(served[0], run_onnx("m.onnx", {"x": x[:1]})["y"][0]) < 0.01


def test_an_output_that_only_predicts_the_next_input_is_no_state():
    save("(float[n,3] obs, float[n,3] act) => (float[n,3] next_obs) {next_obs = Add(obs, act)}")
    feeds = {"obs": normal(20, 3), "act": normal(20, 3)}
    assert_matches(compiled(data=feeds).run(feeds), feeds)
    with pytest.raises(icosa.IcosaError, match="add obs to the data"):
        compiled(data={"act": feeds["act"]})


def test_a_declared_state_that_is_the_only_output_is_also_given():
    save("(float[n,3] x, float[n,3] h) => (float[n,3] total) {total = Add(x, h)}")
    x = normal(5, 3)
    np.testing.assert_allclose(compiled(state={"h": "total"}).run({"x": x})["total"], x.cumsum(0), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": {"z": (1, 6)}}, "names z, which is no input: the model has x, h, rate"),
        ({"shape": {"x": (6,)}}, r"gives x as \[6\], but the model declares \[\?, \?\]"),
        ({"shape": {"h": (3, 1, 3)}}, r"declares \[2, \?, 3\]"),
        ({"shape": {"x": (1, 0)}}, "sizes from 1 up"),
        ({"shape": (1, 6)}, "a dict by input name"),
        ({"shape": {"x": (1, 6)}, "data": {"x": normal(4, 5)}}, r"in the data it is \[4, 5\]"),
        ({}, "--shape x=SIZE,SIZE"),
        ({"state": {"z": "hN"}}, "names z, which is no input"),
        ({"state": {"h": "z"}}, "names z, which is no output: the model has y, hN"),
        ({"state": {"h": "hN", "x": "hN"}}, "to two inputs"),
        ({"state": {"h": "y"}, "shape": {"x": (1, 6)}}, r"feeds h, of f32\[2,1,3\], from y, which is f32\[1,1\]"),
    ],
)
def test_hints_that_do_not_fit_are_refused(options, message):
    save(DETECTOR)
    with pytest.raises(icosa.IcosaError, match=message):
        compiled(**options)


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("(float[n,1,t] x) => (y) {y = Conv<strides=[128]>(x, k)}", {"k": (4, 1, 300)}),
        ("(float[n,d] x, float[n,e] z) => (y) {a = MatMul(x, k) y = Gemm(z, j, a)}", {"k": (77, 4), "j": (21, 4)}),
        (
            "(float[n,1,h,v] x) => (y) {c = Conv(x, k) f = Flatten(c) y = MatMul(f, j)}",
            {"k": (2, 1, 3, 3), "j": (2 * 11 * 11, 4)},
        ),
        ("(float[t,1] x) => (y) {a = Transpose(x) b = Unsqueeze(a, one) y = Conv(b, k)}", {"k": (2, 1, 20)}),
    ],
)
def test_lint_finds_sizes_that_fit(text, weights):
    save(text, **{name: normal(*shape) for name, shape in weights.items()})
    assert icosa.lint("m.onnx", policy="integer").ok


def test_lint_asks_for_a_shape_if_no_size_fits():
    save("(float[n,t,3] x) => (y) {y = MatMul(x, k)}", k=normal(5, 4))
    with pytest.raises(icosa.IcosaError, match=r"MatMul node y: .* --shape x=SIZE,SIZE,3"):
        icosa.lint("m.onnx")


def test_nodes_are_sorted_and_a_cycle_is_named():
    model = save("""(float[1,3] x, bool c) => (float[1,3] y) {a = Abs(x) y = If(c) <
        then_branch = t () => (float[1,3] p) {q = Neg(a) p = Add(q, x)},
        else_branch = e () => (float[1,3] o) {o = Neg(x)}>}""")
    x = normal(1, 3)
    model.graph.node[1].attribute[0].g.node.reverse()
    model.graph.node.reverse()
    onnx.save(model, "m.onnx")
    np.testing.assert_allclose(compiled().run({"x": x, "c": np.array(True)})["y"], x - abs(x), atol=1e-6)
    save("(float[1,3] x) => (y) {y = Add(x, a) a = Neg(y)}")
    with pytest.raises(icosa.IcosaError, match="depends on its own result"):
        icosa.lint("m.onnx")


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("m.tflite", b"", "tf2onnx.convert --tflite"),
        ("renamed.onnx", b"\x1c\0\0\0TFL3" + bytes(9), "tf2onnx.convert --tflite"),
        ("m.keras", b"PK", "format='onnx'"),
        ("saved_model.pb", b"", "--saved-model"),
        ("m.pt", b"PK", "--factory"),
    ],
)
def test_other_formats_get_the_next_step(tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(icosa.IcosaError, match=advice):
        icosa.lint(name)

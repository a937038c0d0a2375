"""Ops with many attributes, on random choices of them, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest
from onnx_text import TextModel
from own_op_cases import own_cases, text_case

import icosa

TRIALS = 40
MAPPINGS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def integers(rng, low, high, count=2):
    return rng.integers(low, high + 1, count).tolist()


def resize(rng):
    mode, mapping = rng.choice(["nearest", "linear", "cubic"]), rng.choice([*MAPPINGS, "tf_crop_and_resize"])
    attributes = {"mode": mode, "coordinate_transformation_mode": mapping, "extrapolation_value": 7.0}
    if mode == "nearest":
        attributes["nearest_mode"] = rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    elif mode == "cubic":
        attributes |= {"exclude_outside": int(rng.integers(2)), "cubic_coeff_a": -0.5}
    values = {
        "roi": np.float32([0, 0, 0.1, -0.2, 1, 1, 0.8, 1.1]),
        "sizes": [2, 2, *rng.choice([1, 3, 4, 12, 14, 20], 2)],
    }
    values["scales"] = np.float32([1, 1, *rng.choice([0.4, 0.5, 1.5, 2, 2.3, 3], 2)])
    return rng.choice(["y = Resize(x, roi, scales)", 'y = Resize(x, roi, "", sizes)']), values, attributes


def window(rng):
    """The attributes of a window, which always has a tap inside the input."""
    attributes = {"kernel_shape": integers(rng, 2, 3), "strides": integers(rng, 1, 2)}
    if rng.integers(3):
        return attributes | {"pads": integers(rng, 0, 1, 4), "dilations": integers(rng, 1, 2)}
    return attributes | {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}


def pool(rng):
    text, attributes = [
        ("y = AveragePool(x)", {"count_include_pad": int(rng.integers(2))}),
        ("y = LpPool(x)", {"p": int(rng.integers(1, 4))}),
        ("y, places = MaxPool(x)", {"storage_order": int(rng.integers(2))}),
    ][rng.integers(3)]
    attributes |= window(rng)
    return text, {}, attributes | {"ceil_mode": int("pads" in attributes and rng.integers(2))}


def transposed_convolution(rng):
    attributes = window(rng)
    weights = rng.standard_normal((2, 3, *attributes["kernel_shape"]), np.float32)
    if "auto_pad" in attributes and rng.integers(2):
        attributes["output_shape"] = (np.array(attributes["strides"]) * [7, 9] - rng.integers(0, 2, 2)).tolist()
    return "y = ConvTranspose(x, w)", {"w": weights}, attributes


def padding(rng):
    mode = rng.choice(["constant", "edge", "reflect", "wrap"])
    return "y = Pad(x, pads)", {"pads": [0, 0, *integers(rng, -2, 2), 0, 0, *integers(rng, -2, 2)]}, {"mode": mode}


def grid_sample(rng):
    attributes = {"mode": rng.choice(["nearest", "linear", "cubic"]), "align_corners": int(rng.integers(2))}
    attributes["padding_mode"] = rng.choice(["zeros", "border", "reflection"])
    return "y = GridSample(x, xgrid)", {"xgrid": rng.standard_normal((2, 3, 4, 2), np.float32)}, attributes


def fourier(rng):
    values = {"xsignal": rng.standard_normal((2, 12, int(rng.integers(1, 3))), np.float32), "n": rng.integers(2, 50)}
    return "y = DFT(xsignal, n)", values, {"inverse": int(rng.integers(2))}


def division(rng):
    dividends, divisors = rng.integers(-120, 120, 20), rng.choice([-100, -7, -2, -1, 1, 3, 8, 127], 20)
    name, attributes = [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})][rng.integers(3)]
    values = {"xa": np.int32(dividends), "xb": np.int32(divisors), "b": np.int32(divisors[: rng.choice([1, 20])])}
    return f"y = {name}(xa, {rng.choice(['xb', 'b'])})", values, attributes


@pytest.mark.parametrize("draw", [resize, pool, transposed_convolution, padding, grid_sample, fourier, division])
def test_random_attributes(draw, rng):
    for _ in range(TRIALS):
        text, values, attributes = draw(rng)
        case = text_case(str(text), {"x": rng.standard_normal((2, 2, 7, 9), np.float32)} | values, **attributes)
        for found, expected in zip(case.imported(), case.outputs, strict=True):
            assert found.shape == expected.shape, (text, attributes, values)
            assert np.allclose(found, expected, 1e-4, 1e-4), (text, attributes, values)


def test_cases_that_onnx_lacks_are_served_as_onnx_runtime_runs_them():
    assert [case.name for case in own_cases() if case.refusals or not case.is_matched_by(case.served())] == []


def test_unpooling_reads_only_the_windows_that_cover_each_place(tmp_path, rng):
    """Comparing every index with every place would be over the limit at this size."""
    window = "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]"
    body = f"largest, places = MaxPool<{window}>(x) y = MaxUnpool<{window}>(largest, places)"
    model = TextModel(tmp_path, body, {"x": rng.standard_normal((2, 3, 41, 41), np.float32)})
    assert np.array_equal(model.imported(), model.expected())


def test_many_writes_at_run_time_indices(rng):
    values = {"x": rng.standard_normal(400, np.float32), "xnew": rng.standard_normal(300, np.float32)}
    case = text_case("y = ScatterND(x, xat, xnew)", values | {"xat": rng.permutation(400)[:300, None]})
    assert case.is_matched_by(case.served("cpu"))


def test_rounding_takes_ties_to_even_at_every_size():
    sizes = np.float32([0, 1e-30, 0.49999997, 0.5, 1.5, 2.5, 2**22 + 0.5, 2**23 - 0.5, 2**23 + 1, 3e20])
    case = text_case("y = Round(x)", {"x": np.concatenate([sizes, -sizes])})
    assert np.array_equal(case.served(), case.outputs)


def test_a_dynamically_quantised_model_serves_each_row_as_a_batch_of_one(tmp_path, rng):
    def saved(last):
        text = f"""<ir_version: 10, opset_import: ["": 21]> g (float[n, 4] x) => (float[n, 4] y) {{
            q, scale, zero = DynamicQuantizeLinear(x)  a = DequantizeLinear(q, scale, zero)  y = {last} }}"""
        onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    x = rng.standard_normal((16, 4), np.float32) * np.float32(np.geomspace(1, 1000, 16))[:, None]
    icosa.compile(saved("Relu(a)"), tmp_path / "m.icosa", policy="integer", data={"x": x})
    assert icosa.inspect(tmp_path / "m.icosa")["export_gap"]["outputs"]["y"]["balanced_rms"] < 1e-4
    with pytest.raises(icosa.IcosaError, match="mixes the rows"):
        icosa.compile(saved("Softmax<axis=0>(a)"), tmp_path / "m.icosa", policy="integer")

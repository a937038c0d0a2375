"""The bar binds every output, and nothing in the data hides a wrong one. Faults are planted in the served outputs."""

import numpy as np
import pytest
from support import Graph

import icosa
from icosa.measure import comparators
from icosa.serving.session import Session

ROWS = 200


@pytest.fixture
def plant(monkeypatch):
    """`plant(fault)` passes a served output, as `[rows, ...]`, through `fault`."""
    advance = Session.advance

    def planted(fault, name="y"):
        def faulty(*arguments):
            outputs = advance(*arguments)
            y = outputs[name]
            return outputs | {name: fault(y.reshape(-1, y.shape[-1]).copy()).reshape(y.shape)}

        monkeypatch.setattr(Session, "advance", faulty)

    return planted


@pytest.fixture
def compiled(tmp_path):
    def compile_(model, data=None, **options):
        return icosa.compile(model, tmp_path / "m.icosa", policy="integer", data=data, **options)

    return compile_


@pytest.fixture
def negation(tmp_path):
    g = Graph()
    return g.save(tmp_path / "negation.onnx", g.Neg(g.input("x", 8)))


def small_values_erased(y):
    return np.where(np.abs(y) < 20, np.float32(0), y)


def masked(value):
    return lambda x, rng: np.where(rng.random(x.shape) < 0.3, value, x)


HIDERS = {
    "one huge column": lambda x, rng: x + np.float32([1.7e9, 0, 0, 0, 0, 0, 0, 0]),
    "mostly huge columns": lambda x, rng: x + np.float32([1e6, 1e6, 1e6, 1e6, 1e6, 1e6, 0, 0]),
    "columns of every size": lambda x, rng: x * np.logspace(-3, 4, 8),
    "one huge row": lambda x, rng: x * np.where(np.arange(ROWS) == 5, 1e8, 1)[:, None],
    "rows of every size": lambda x, rng: x * np.logspace(-4, 4, ROWS)[:, None],
    "a mask of 1e4": masked(1e4),
    "a mask of the largest float": masked(np.finfo(np.float32).max),
    "an infinite mask": masked(np.inf),
}


@pytest.mark.parametrize("hider", HIDERS)
def test_large_values_do_not_hide_the_loss_of_small_ones(negation, compiled, plant, rng, hider):
    data = {"x": HIDERS[hider](rng.normal(size=(ROWS, 8)), rng).astype(np.float32)}
    assert compiled(negation, data).manifest["export_gap"]["outputs"]["y"]["balanced_rms"] < 1e-3
    plant(small_values_erased)
    with pytest.raises(icosa.RuleError, match="error of output y"):
        compiled(negation, data)


def test_an_integer_mask_does_not_hide_the_other_values(tmp_path, compiled, plant, rng):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", g.Cast(g.input("x", 8), to=6))
    data = {"x": masked(-1e6)(5 * rng.normal(size=(ROWS, 8)), rng)}
    assert compiled(model, data).ok
    plant(lambda y: np.where(y > -1000, 0, y))
    with pytest.raises(icosa.RuleError, match="error of output y"):
        compiled(model, data)


def test_a_lost_mask_is_refused(negation, compiled, plant, rng):
    plant(lambda y: np.where(np.isinf(y), np.float32(0), y))
    with pytest.raises(icosa.RuleError, match="error of output y"):
        compiled(negation, {"x": masked(np.inf)(rng.normal(size=(ROWS, 8)), rng)})


@pytest.mark.parametrize("labels", [lambda x: x.argmax(1), lambda x: x + 0.1], ids=["classes", "targets"])
def test_labels_do_not_unbind_the_other_outputs(tmp_path, compiled, plant, rng, labels):
    g = Graph()
    x = g.input("x", 8)
    model = g.save(tmp_path / "m.onnx", scores=g.Identity(x), second=g.Neg(x))
    rows = rng.normal(size=(ROWS, 8))
    data = {"x": rows, "labels": labels(rows)}
    assert compiled(model, data).manifest["status"] == "released"
    plant(np.negative, "second")
    with pytest.raises(icosa.RuleError, match="error of output second"):
        compiled(model, data)


def test_labels_that_the_float_model_cannot_predict_vouch_for_nothing(negation, compiled, plant):
    x = np.tile(np.float32([1, 2, 3, 4, 5, 6, 7, 8]), (ROWS, 1))
    plant(lambda y: y[:, ::-1])
    with pytest.raises(icosa.RuleError, match="error of output y"):
        compiled(negation, {"x": x, "labels": np.full(ROWS, 3)})


@pytest.fixture
def quantised(tmp_path, rng):
    def save(zero_point):
        g = Graph()
        scores = g.MatMul(g.input("x", 32), rng.normal(size=(32, 8)))
        return g.save(tmp_path / "quantised.onnx", g.QuantizeLinear(scores, 0.2, zero_point))

    return save


@pytest.mark.parametrize("zero_point", [np.int8(0), np.int8(-20), np.uint8(128)], ids=repr)
def test_an_int8_output_is_scored_as_numbers(quantised, compiled, plant, rng, zero_point):
    model, data = quantised(zero_point), {"x": rng.normal(size=(ROWS, 32))}
    gap = compiled(model, data, calibration="none", precision="pair", waive="export-gap:pairs").manifest["export_gap"]
    assert gap["agreement"]["y"] < 0.5
    assert gap["outputs"]["y"]["balanced_rms"] < 0.12
    plant(lambda y: np.full_like(y, zero_point))
    with pytest.raises(icosa.RuleError, match="error of output y"):
        compiled(model, data, calibration="none")


def test_a_class_is_right_or_wrong_however_near_its_number(tmp_path, compiled, plant, rng):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", g.Add(g.ArgMax(g.input("x", 8), axis=1), [1000]))
    data = {"x": rng.normal(size=(ROWS, 8))}
    assert compiled(model, data).manifest["export_gap"]["outputs"]["y"] == {"differs": 0}
    plant(lambda y: y + 1)
    with pytest.raises(icosa.RuleError, match=r"100\.0% of output y differs"):
        compiled(model, data)


def test_with_no_data_the_artifact_is_unmeasured(tmp_path, compiled, rng):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", g.MatMul(g.input("x", 64), rng.normal(size=(64, 32))))
    report = compiled(model, precision="pair")
    check = report.manifest["made_up_check"]
    assert icosa.inspect(tmp_path / "m.icosa")["status"] == "unmeasured"
    assert check["error"] < 0.01 < 0.05 < check["error_with_snapping"] < 0.15
    assert "made-up rows" in str(report)
    (tmp_path / "m.icosa").unlink()
    with pytest.raises(icosa.RuleError, match="unmeasured"):
        compiled(model, strict=True)
    assert not (tmp_path / "m.icosa").exists()


def one_column_wrong(y):
    y[:, 3] = 0
    return y


FAULTS = {"a tenth too large": lambda y: 1.1 * y, "negatives lost": lambda y: y.clip(0), "a column": one_column_wrong}


@pytest.mark.parametrize("fault", FAULTS)
def test_with_no_data_wrong_machine_code_is_refused(tmp_path, compiled, plant, rng, fault):
    g = Graph()
    hidden = g.Relu(g.MatMul(g.input("x", 32), rng.normal(size=(32, 32))))
    model = g.save(tmp_path / "m.onnx", g.MatMul(hidden, rng.normal(size=(32, 16))))
    plant(FAULTS[fault])
    with pytest.raises(icosa.RuleError, match="on made-up inputs, output y of the machine code"):
        compiled(model)
    assert compiled(model, waive="export-gap:a test").manifest["status"] == "waived"


def test_a_noisy_small_column_does_not_excuse_the_others(tmp_path, compiled, plant):
    g = Graph()
    x = g.input("x", 4)
    rounding_only = g.Sub(g.Exp(g.Log(g.Abs(x))), g.Abs(x))
    model = g.save(tmp_path / "m.onnx", g.Concat(x, rounding_only, axis=1))
    assert compiled(model).ok
    plant(lambda y: 1.2 * y)
    with pytest.raises(icosa.RuleError, match="on made-up inputs"):
        compiled(model)


@pytest.mark.parametrize("shift", [0.0, 50.0])
def test_made_up_inputs_are_found_inside_the_models_domain(tmp_path, compiled, shift):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", g.Log(g.Sub(g.input("x", 8), shift)))
    assert compiled(model).manifest["made_up_check"]["rows"] > 1


@pytest.mark.parametrize("has_data", [True, False])
def test_the_report_says_when_onnx_runtime_is_not_the_comparator(negation, compiled, monkeypatch, rng, has_data):
    def unsupported(*_):
        raise RuntimeError(f"no kernel for Neg in {negation}")

    data = {"x": rng.normal(size=(ROWS, 8))} if has_data else None
    assert "ONNX Runtime" not in str(compiled(negation, data))
    monkeypatch.setattr(comparators, "onnx_step", unsupported)
    report = compiled(negation, data)
    assert "ONNX Runtime was not used: no kernel for Neg" in str(report)
    assert negation.parent.name not in str(report.manifest)

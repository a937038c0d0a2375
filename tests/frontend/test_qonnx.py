"""QONNX's quantisers, against values worked out from their definitions."""

import numpy as np
import onnx
import pytest
from op_cases import run_onnx_runtime
from own_op_cases import ROUNDINGS, one_node, quantiser_case, quantiser_cases

import icosa


def test_each_is_served_and_run_by_onnx_runtime_as_it_is_defined():
    for case in quantiser_cases():
        assert case.is_matched_by(run_onnx_runtime(case.model, case.inputs)), case.name
        assert case.is_matched_by(case.served()), case.name


def test_an_opset_that_has_no_round_is_raised():
    case = quantiser_case("Quant(x, one, zero, four)", *ROUNDINGS["ROUND"], opset=9)
    assert case.is_matched_by(run_onnx_runtime(case.model, case.inputs))


def test_a_quantiser_whose_scale_is_an_input_is_unverified(tmp_path):
    values = {"x": np.float32([1]), "xscale": np.float32([1])}
    onnx.save(one_node("y = qonnx.custom_op.general.BipolarQuant(x, xscale)", values)[0], tmp_path / "m.onnx")
    assert [finding.rule for finding in icosa.lint(tmp_path / "m.onnx").findings] == ["unverified"]


def test_an_unknown_rounding_is_named():
    with pytest.raises(icosa.IcosaError, match="Quant node y: there is no rounding_mode 'DICE'"):
        quantiser_case('Quant<rounding_mode="dice">(x, one, zero, four)', [1], [1])

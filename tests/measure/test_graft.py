"""Parity's comparators, on a model with maps in a loop, a cache and attention."""

import numpy as np
import onnx
import pytest
from decoder import decoder, decoder_inputs
from support import relative_error, served

import icosa
from icosa.frontend.source import open_source
from icosa.measure import comparators
from icosa.measure.graft import graft
from icosa.measure.probes import probed
from icosa.pipeline import Pipeline


@pytest.mark.parametrize("op", ["GRU", "LSTM"])
def test_parity_splits_the_gap(tmp_path, rng, op):
    model = decoder(tmp_path / "m.onnx", rng, op)
    artifact = served(tmp_path / "m.icosa", model, precision="pair")
    report = icosa.parity(artifact, model, data=decoder_inputs(rng, 24)).measured
    rounding, kernel, total = (report[part]["relative_rms"] for part in ("weight_rounding", "kernel", "end_to_end"))
    assert report["comparator"] == "ONNX Runtime"
    assert 0 < 5 * kernel < rounding == pytest.approx(total, rel=0.1)
    assert len(report["layers"]) == {"GRU": 6, "LSTM": 4}[op]
    assert all(layer["drift"] < 0.3 for layer in report["layers"])


@pytest.mark.parametrize("with_probes", [False, True])
def test_a_graft_is_the_model_that_was_built_with_those_weights(tmp_path, rng, with_probes):
    """Each weight is halved, by the graft or in the source."""
    full = Pipeline(open_source(decoder(tmp_path / "a.onnx", np.random.default_rng(1))))
    halved = onnx.load(decoder(tmp_path / "b.onnx", np.random.default_rng(1), scale=0.5))
    program = probed(full.recognised)[0] if with_probes else full.recognised
    grafted = graft(full.source.model, program, full.named, lambda weights: weights.array / 2)
    inputs = {name: x[:, None, None] for name, x in decoder_inputs(rng, 5).items()}
    found, expected = (
        comparators.drive(p, comparators.onnx_step(model, tmp_path, p, False), inputs)["y"]
        for model, p in ((grafted, program), (halved, full.recognised))
    )
    assert relative_error(found, expected) < 1e-5

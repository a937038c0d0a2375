"""An ONNX encoder with a dynamic length, against ONNX Runtime at each text's true length."""

import numpy as np
import pytest
from support import Graph, relative_error, run_onnx, served

import icosa


def encoder(path, rng, reads_padding=False):
    g = Graph()
    tokens, mask = (g.input(name, "tokens", dtype=np.int64) for name in ("input_ids", "attention_mask"))
    x = g.Gather(rng.normal(size=(50, 16)), tokens)
    query, key, value = (g.MatMul(x, rng.normal(size=(16, 16)) / 6) for _ in range(3))
    hidden = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, [1]), to=1)), -1e4)
    weights = g.Softmax(g.Add(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1])), hidden))
    y = g.Add(x, g.MatMul(weights, value))
    pooled = g.ReduceMean(y, [1], keepdims=0) if reads_padding else g.Gather(y, np.array(0), axis=1)
    return g.save(path, rows=y, pooled=pooled)


def test_texts_of_unequal_lengths(tmp_path, rng):
    model = encoder(tmp_path / "m.onnx", rng)
    texts = [rng.integers(50, size=length) for length in (9, 2, 20)]
    found = icosa.load(served(tmp_path / "m.icosa", model, max_length=20)).run({"input_ids": texts})
    for row, text in enumerate(texts):
        expected = run_onnx(model, {"input_ids": text[None], "attention_mask": np.ones_like(text[None])})
        assert relative_error(found["rows"][row, : len(text)], expected["rows"][0]) < 0.02
        assert relative_error(found["pooled"][row], expected["pooled"][0]) < 0.02
        assert not found["rows"][row, len(text) :].any()


def test_one_whose_result_depends_on_the_padding_is_refused(tmp_path, rng):
    with pytest.raises(icosa.IcosaError, match="read the padding"):
        served(tmp_path / "m.icosa", encoder(tmp_path / "m.onnx", rng, reads_padding=True), max_length=20)

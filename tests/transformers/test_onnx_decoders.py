"""An ONNX decoder with `past_key_values`, against ONNX Runtime stepping through its own cache."""

import numpy as np
import onnxruntime
import pytest
from support import Graph, relative_error, served

import icosa

VOCABULARY, HEADS, WIDTH, LONGEST = 50, 2, 16, 12


def decoder(path, rng, is_causal=True, mixes=False, is_fused=False):
    """One layer, spelled as exporters spell it: the mask and the shapes are worked out at run time."""
    g = Graph(23)
    tokens, positions = (g.input(name, "tokens", dtype=np.int64) for name in ("input_ids", "position_ids"))
    mask = g.input("attention_mask", "total", dtype=np.int64)
    past = [g.input(f"past_key_values.0.{name}", HEADS, "past", WIDTH) for name in ("key", "value")]
    x = g.Add(*(g.Gather(rng.normal(size=(n, 32)), i) for n, i in ((VOCABULARY, tokens), (LONGEST, positions))))
    x = g.CumSum(x, np.array(1)) if mixes else x

    def heads():
        rows = g.Reshape(g.MatMul(x, rng.normal(size=(32, 32)) / 6), [0, 0, HEADS, WIDTH])
        return g.Transpose(rows, perm=[0, 2, 1, 3])

    keys, values = (g.Concat(cache, heads(), axis=2) for cache in past)
    total, before = (g.Gather(g.Shape(cache), np.array(2)) for cache in (keys, past[0]))
    is_seen = g.Cast(g.Unsqueeze(mask, [1, 2]), to=9)
    if is_causal:
        queries = g.Unsqueeze(g.Range(before, total, np.array(1)), [1])
        is_seen = g.And(is_seen, g.LessOrEqual(g.Range(np.array(0), total, np.array(1)), queries))
    scores = g.MatMul(g.Mul(heads(), 0.5), g.Mul(g.Transpose(keys, perm=[0, 1, 3, 2]), 0.5))
    weights = g.Softmax(g.Add(scores, g.Where(is_seen, 0.0, -np.inf)))
    attended = g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), values)
    if is_fused:
        attended, keys, values = g.Attention(heads(), heads(), heads(), "", *past, is_causal=1, results=3)
    y = g.Add(x, g.Reshape(g.Transpose(attended, perm=[0, 2, 1, 3]), [0, 0, 32]))
    outputs = {"present.0.key": keys, "present.0.value": values}
    return g.save(path, logits=g.MatMul(y, rng.normal(size=(32, VOCABULARY))), **outputs)


@pytest.mark.parametrize("is_fused", [False, True])
def test_it_gives_the_scores_of_onnx_runtime(tmp_path, rng, is_fused):
    model, tokens = decoder(tmp_path / "m.onnx", rng, is_fused=is_fused), rng.integers(VOCABULARY, size=LONGEST)
    (tmp_path / "config.json").write_text(f'{{"n_positions": {LONGEST}}}')
    session, oracle = icosa.load(served(tmp_path / "m.icosa", model)), onnxruntime.InferenceSession(model)
    keys = values = np.zeros((1, HEADS, 0, WIDTH), np.float32)
    for position, token in enumerate(tokens):
        feeds = {"input_ids": [[token]], "position_ids": [[position]], "attention_mask": [[1] * (position + 1)]}
        feeds |= {"past_key_values.0.key": keys, "past_key_values.0.value": values}
        expected, keys, values = oracle.run(None, feeds)
        assert relative_error(session.step(token)["logits"], expected[0]) < 0.03


@pytest.mark.parametrize(
    ("fault", "max_length", "message"),
    [
        ({"is_causal": False}, LONGEST, "sees later tokens"),
        ({"mixes": True}, LONGEST, "mixes tokens outside attention"),
        ({}, LONGEST + 1, "give --max-length"),
    ],
)
def test_one_that_cannot_be_stepped_is_refused(tmp_path, rng, fault, max_length, message):
    with pytest.raises(icosa.IcosaError, match=message):
        icosa.lint(decoder(tmp_path / "m.onnx", rng, **fault), max_length=max_length)

"""Embedding tables that are stored in the alphabet."""

import numpy as np
import pytest
from onnx_exports import NEITHER_OR_ALL, assert_exact, checked, integers, served
from support import assert_backends_agree

import icosa
from icosa.geometry.icosian.snap import Snap
from icosa.ir import usage
from icosa.ir.encodings import ENCODINGS, PAIR
from icosa.ir.graph import constant, make
from icosa.ir.types import Share
from icosa.lowering.embeddings import read_rows


def table(rng, encoding, rows, blocks):
    """Its rows differ greatly in size and have gains. One is zero."""
    weights = rng.standard_t(3, (rows, blocks, 4)) * 2.0 ** rng.integers(-30, 30, (rows, 1, 1))
    weights[1] = 0
    snapped = encoding.snap(weights, Snap())._replace(gains=rng.integers(0, 8, rows, np.int32))
    return snapped, constant(snapped.codes, "table", encoding.dtype)


@pytest.mark.parametrize(("dtype", "shape"), [("icosian", (3,)), ("triple", (1,))])
def test_rows_have_the_snapped_values_on_every_backend(rng, tmp_path, gpu, dtype, shape):
    snapped, codes = table(rng, ENCODINGS[dtype], 12, 11)
    index = integers("index", shape, 0, 11)
    rows = read_rows(snapped, codes, index)
    artifact = served([index], {"m": rows.m, "e": rows.e})
    artifact.save(path := tmp_path / "m.icosa")
    feeds = {"index": np.arange(12).reshape(-1, *shape)}

    found = icosa.load(path).run(feeds)
    values = np.ldexp(found["m"].reshape(12, -1), found["e"].reshape(12, 1))
    expected = snapped.values().reshape(12, -1)
    assert (np.abs(values - expected) <= 2.0**-20 * np.abs(expected).max(1, keepdims=True)).all()
    assert_backends_agree(path, feeds)
    assert_exact(artifact, rng, NEITHER_OR_ALL, by_specification=True)
    assert usage.weight_counts(artifact.program)["read"] == 44 * index.size


def test_a_tied_head_stores_the_table_once(rng, tmp_path):
    snapped, codes = table(rng, PAIR, 2000, 32)
    index, x = integers("index", (1,), 0, 1999), integers("x", (1, 128), -100, 100)
    density = {"route": "static", "fan_in": Share(32, 32), "terms": 128, "components": 1, "masked": 0}
    head = make("icosian_map", x, codes, constant(np.arange(32)[None]), **density)
    artifact = served([index, x], {"row": read_rows(snapped, codes, index).m, "scores": head})
    artifact.save(tmp_path / "m.icosa")
    once = codes.size * PAIR.bits / 8
    assert once < (tmp_path / "m.icosa").stat().st_size < 1.2 * once
    assert once < len(checked(artifact)) < 1.2 * once

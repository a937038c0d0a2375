"""Compressed constants come back as they were."""

import numpy as np
import pytest

from icosa.ir.artifact.bundle import bundled, unbundled


@pytest.mark.parametrize("kind", [np.int8, np.int16, np.int32])
def test_regular_constants_shrink_and_noise_is_left_out(kind):
    limits, rng = np.iinfo(kind), np.random.default_rng(0)
    tensors = {
        "@extremes": np.array([[limits.min, limits.max, 0], [limits.max, limits.min, -1]], kind),
        "@ramp": (np.arange(50_000) * 7).astype(kind).reshape(-1, 5),
        "@parabola": (np.arange(50_000) ** 2).astype(kind),
        "@noise": rng.integers(limits.min, limits.max, 50_000).astype(kind),
    }
    bundle, left = bundled(tensors)
    assert left.keys() == {"@noise"}
    assert bundle.nbytes < 2000
    for name, values in unbundled(bundle).items():
        np.testing.assert_array_equal(values, tensors.pop(name), strict=True)
    assert tensors.keys() == left.keys()

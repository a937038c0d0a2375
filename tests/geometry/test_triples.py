"""The triple's snaps and its stored form."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from icosa.geometry.icosian import feedback, icosians
from icosa.geometry.icosian.alphabet import TRIPLES
from icosa.geometry.icosian.snap import Snap
from icosa.ir.encodings import PAIR, TRIPLE, encoding_of


def test_gaussian_blocks_keep_31_decibels(rng):
    weights = rng.normal(size=(300, 144, 4)) * 2.0 ** rng.integers(-30, 30, (300, 1, 1))
    snapped = TRIPLE.snap(weights, Snap())
    errors = np.linalg.norm(snapped.values() - weights, axis=(1, 2)) / np.linalg.norm(weights, axis=(1, 2))
    assert -10 * np.log10(np.mean(errors**2)) > 31.5
    assert encoding_of(snapped) is TRIPLE


@pytest.mark.parametrize("bits", [0, 2])
def test_the_table_finds_what_a_search_of_every_triple_does(rng, bits):
    """The search has each triple whose g1 is next to 1. Any icosian can then turn a block and its snap alike."""
    points = np.vstack([icosians.roots(), np.zeros(4)])
    sums = (points[points[:, 0] > 0.8, None, None] + points[:, None] / 4 + points / 8).reshape(-1, 4)
    sums = sums[sums[:, 0] > 0.97 * np.linalg.norm(sums, axis=1) * np.cos(np.radians(20))]
    scales = np.outer([0.5, 1, 2], 1 + np.arange(1 << bits) / (1 << bits)).reshape(-1, 1, 1)
    q = np.c_[np.ones(6000), rng.uniform(-0.3, 0.3, (6000, 3))] * rng.uniform(1, 2, (6000, 1))
    q = q[points[(q @ points.T).argmax(1), 0] == 1]
    least = KDTree((scales * sums).reshape(-1, 4), balanced_tree=False).query(q)[0]
    turned = icosians.hamilton(points[rng.integers(0, 120, len(q))], q)
    found = np.linalg.norm(TRIPLES.values(Snap(mantissa_bits=bits).fields(turned, TRIPLES)) - turned, axis=1)
    assert np.mean(np.isclose(found, least, atol=1e-5)) > 0.96
    assert (found - least).min() > -1e-5
    assert (found - least).max() < 0.02


def test_pairs_and_zeros_snap_to_themselves(rng):
    weights = PAIR.snap(rng.normal(size=(40, 50, 4)), Snap()).values()
    weights[3], weights[5, ::2] = 0, 0
    np.testing.assert_allclose(TRIPLE.snap(weights, Snap()).values(), weights, atol=1e-12)


@pytest.mark.parametrize(("scales", "passes"), [(1, 0), (4, 1)])
def test_feedback_lowers_the_error_of_outputs_however_they_are_sliced(rng, monkeypatch, scales, passes):
    weights = rng.normal(size=(24, 20, 4))
    x = rng.normal(size=(2, 3000, 80)) @ (rng.normal(size=(2, 80, 80)) / np.arange(1, 81)[:, None])
    hessian = x.mT @ x / 3000 + 1e-3 * np.eye(80)

    def error(snapped):
        return np.linalg.norm((snapped.values() - weights).reshape(2, 12, 80) @ x.mT)

    whole = TRIPLE.calibrated_snap(weights, hessian, Snap(), scales, passes)
    assert error(whole) < 0.6 * error(TRIPLE.snap(weights, Snap()))
    monkeypatch.setattr(feedback, "_SLICE_BLOCKS", 200 * scales)
    sliced = TRIPLE.calibrated_snap(weights, hessian, Snap(), scales, passes)
    assert (sliced.codes == whole.codes).all(1).mean() > 0.9  # BLAS may round a shorter matrix differently


@pytest.mark.parametrize("count", [1, 8, 70_003])
def test_an_artifact_holds_a_triple_in_26_bits(rng, count):
    codes = TRIPLES.codes([rng.integers(0, top, count) for top in (121, 121, 121, 4, 8)])
    stored = TRIPLE.pack(codes)
    assert 0 <= 8 * stored.nbytes - 26 * count < 16
    assert np.array_equal(TRIPLE.unpack(stored, count), codes)
    assert TRIPLE.is_valid(codes)
    codes[-1] |= 127 << 14
    assert not TRIPLE.is_valid(codes)

import hashlib

import numpy as np
import pytest
from scipy.spatial import KDTree

from icosa.geometry.icosian import alphabet, feedback, icosians, nearest, snap


def golden_product(p, q):
    return (p[0] * q[0] + p[1] * q[1], p[0] * q[1] + p[1] * q[0] + p[1] * q[1])


def exact_hamilton(p, q):
    """The textbook formula in Python integers, on doubled coordinates a + b phi."""
    terms = (
        ((1, 0, 0), (-1, 1, 1), (-1, 2, 2), (-1, 3, 3)),
        ((1, 0, 1), (1, 1, 0), (1, 2, 3), (-1, 3, 2)),
        ((1, 0, 2), (-1, 1, 3), (1, 2, 0), (1, 3, 1)),
        ((1, 0, 3), (1, 1, 2), (-1, 2, 1), (1, 3, 0)),
    )
    return [[sum(s * golden_product(p[i], q[j])[part] for s, i, j in row) for part in (0, 1)] for row in terms]


def degrees(p, q):
    cosine = (p * q).sum(-1) / np.linalg.norm(p, axis=-1) / np.linalg.norm(q, axis=-1)
    return np.degrees(np.arccos(cosine.clip(-1, 1)))


@pytest.fixture(scope="module")
def gaussian():
    return np.random.default_rng(0).normal(size=(200_000, 4))


def test_index_order_has_the_published_hash():
    digest = hashlib.sha256(icosians.roots().astype("<f4").tobytes()).hexdigest()
    assert digest == "69c969ebc9cfcf8c56109eb9d6fc853d446361f1d0c80a7b805ecfa65bbbaa2d"


def test_all_14400_products_are_exact():
    roots, doubled = icosians.exact_roots().tolist(), (2 * icosians.exact_roots()).tolist()
    for g, row in enumerate(icosians.cayley()):
        assert [exact_hamilton(roots[g], h) for h in roots] == [doubled[index] for index in row]


def test_hamilton_convention():
    assert icosians.hamilton(np.array([1, 2, 3, 4]), np.array([5, 6, 7, 8])).tolist() == [-60, 12, 30, 24]


def test_axes_and_signs_give_every_icosian():
    axis, negated = icosians.axis_and_sign()
    rebuilt = icosians.roots()[icosians.axes()[axis[:120]]] * np.where(negated[:120], -1, 1)[:, None]
    assert np.array_equal(rebuilt, icosians.roots())


def test_nearest_icosian_equals_brute_force(gaussian):
    found = nearest.nearest_icosian(np.ascontiguousarray(gaussian.T, np.float32))
    cosines = gaussian @ icosians.roots().T
    assert np.allclose(cosines[np.arange(len(found)), found], cosines.max(-1))
    assert degrees(gaussian, icosians.roots()[found]).mean() == pytest.approx(14.75, abs=0.06)


def test_greedy_snap_has_the_published_angle(gaussian):
    assert degrees(gaussian, snap.Snap("greedy")(gaussian).values()).mean() == pytest.approx(4.73, abs=0.02)


@pytest.mark.parametrize(("method", "bits"), [("nearest", 2), ("nearest", 1), ("nearest", 0), ("single", 2)])
def test_snaps_find_the_nearest_point(gaussian, method, bits):
    q = gaussian[np.linalg.norm(gaussian, axis=-1) > 0.4][:30_000]
    g1, g2, m, e = np.indices((120, 121 if method == "nearest" else 1, 2**bits, 7)).reshape(4, -1)
    distances = KDTree(alphabet.Blocks(g1, 120 - g2, m << 2 - bits, e - 3).values()).query(q)[0]
    found = np.linalg.norm(snap.Snap(method, bits)(q).values() - q, axis=-1)
    assert (found**2 - distances**2 <= 2e-5 * (q**2).sum(-1)).all()


@pytest.mark.parametrize("components", [4, 1])
def test_feedback_lowers_the_error_of_outputs_on_new_inputs(components):
    rng = np.random.default_rng(2)
    weights, mixing = rng.normal(size=(24, 20, 4)), rng.normal(size=(2, 80, 80)) * np.arange(1, 81)[:, None] ** -1.0
    weights[:, 3] = 0
    seen, unseen = (rng.normal(size=(2, 3000, 80)) @ mixing for _ in range(2))

    def error(snapped):
        change = (snapped.values() - weights).reshape(2, 12, 1, 20, 4)
        return np.linalg.norm(icosians.hamilton(change, unseen.reshape(2, 1, -1, 20, 4)).sum(3)[..., :components])

    slopes = icosians.hamilton(np.eye(4), seen.reshape(2, -1, 20, 1, 4))[..., :components]  # of outputs, by weight
    slopes = np.moveaxis(slopes, -1, 2).reshape(2, -1, 80)
    hessian = slopes.mT @ slopes
    damping = 0.01 * np.trace(hessian[0]) / 80 * np.eye(80)
    calibrated = feedback.snap_with_feedback(weights, hessian + damping, snap.Snap())
    assert error(calibrated) < 0.6 * error(snap.snap_map(weights))
    assert not calibrated.values()[:, 3].any()


def test_points_of_the_alphabet_snap_to_themselves():
    rng = np.random.default_rng(1)
    blocks = alphabet.Blocks(*(rng.integers(0, top, (16, 64)) for top in (120, 121, 4, 6)))
    weights = blocks.values() * 2.0 ** rng.integers(-40, 40, (16, 1, 1))
    weights[3], weights[5, ::2] = 0, 0
    snapped = snap.snap_map(weights)
    assert np.allclose(snapped.values(), weights, rtol=1e-12, atol=1e-27)
    assert snapped.codes.max() < 1 << alphabet.PAIRS.bits <= 1 << 20

"""The collapse, the statistics, the alignment and the four calls, against brute force and exact values."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
import torch
from scipy import integrate
from scipy.stats import ortho_group

from icosa import geometry
from icosa.geometry.codebooks.extraction import AGGREGATIONS
from icosa.geometry.icosian import icosians
from icosa.ir.encodings import kernel


def normalised(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def plain_collapse(rows, threshold, mutual):
    """The definition, on all pairwise cosines."""
    units = normalised(rows)
    cosines = (units @ units.T).round(12)
    nominee, used, pairs = cosines.argmin(1), set(), []
    for cosine, i, j in sorted((cosines[i, j], i, j) for i, j in enumerate(nominee)):
        if cosine < threshold and not used & {i, j} and (nominee[j] == i or not mutual):
            used |= {i, j}
            pairs.append([i, j])
    axes = [normalised(units[i] - units[j]) for i, j in pairs] + [x for i, x in enumerate(units) if i not in used]
    return pairs, [axis * np.sign(axis[np.abs(axis) > 1e-6][0]) for axis in axes]


KINDS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "ties": lambda rng, shape: rng.choice([-3.0, -2, -1, 1, 2, 3], shape),
    "copies": lambda rng, shape: rng.normal(size=shape)[rng.integers(1 + shape[0] // 2, size=shape[0])],
    "clusters": lambda rng, shape: rng.choice([-1, 1], (shape[0], 1)) + 0.1 * rng.normal(size=shape),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 4), (2, 2), (32, 3), (700, 3), (1100, 4), (600, 9)])
def test_the_collapse_is_the_definition(kind, shape, rng):
    for threshold, mutual in ((-0.9, False), (-0.9, True), (-0.47, False)):
        rows = KINDS[kind](rng, shape)
        found, (pairs, axes) = geometry.collapse(rows, threshold, mutual), plain_collapse(rows, threshold, mutual)
        assert found.pairs.tolist() == pairs
        np.testing.assert_allclose(found.axes, axes, atol=1e-12)


def test_a_row_has_no_second_choice():
    angles = np.radians([0, 181, 5, 195])  # row 2 wants row 1, which is taken; row 3 wants row 2
    rows = np.stack([np.cos(angles), np.sin(angles)], 1)
    assert geometry.collapse(rows).pairs.tolist() == [[0, 1], [3, 2]]
    assert geometry.collapse(rows, mutual=True).pairs.tolist() == [[0, 1]]


def test_zero_rows_are_left_out_and_size_does_not_matter():
    found = geometry.collapse([[0, 0], [-1e-300, 0], [0, 0], [1e300, 0], [0, -2]])
    assert [part.tolist() for part in found] == [[[1, 0], [0, 1]], [[1, 3]], [4]]


def test_many_rows_take_little_memory(rng):
    rows = rng.normal(size=(30_000, 4))
    tracemalloc.start()
    found = geometry.collapse(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * rows.nbytes
    i, j = found.pairs[::100].T
    assert ((normalised(rows[i]) @ normalised(rows).T).argmin(1) == j).all()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.zeros((3, 4)), "all zero"),
        ([[1, 2], [3, np.nan]], r"NaN or an infinite value, first at \[1, 1\]"),
        (np.ones(4), r"not \[4\]"),
        (np.ones((2, 3, 4)), r"must be \[V, D\]"),
        (np.ones((0, 4)), "V at least 1"),
        (np.ones((4, 1)), "D at least 2"),
        (np.ones((2, 2), complex), "not real numbers"),
    ],
)
def test_bad_rows_are_named(rows, message):
    with pytest.raises(ValueError, match=message):
        geometry.collapse(rows)


def test_the_baselines_are_exact():
    assert [geometry.uniform_angle(d) for d in (3, 4, 5)] == pytest.approx([1, math.pi / 4 + 1 / math.pi, 7 / 6])
    for d in (2, 6, 33):
        moment, mass = (
            integrate.quad(lambda t, k, d: t**k * math.sin(t) ** (d - 2), 0, math.pi / 2, (k, d))[0] for k in (1, 0)
        )
        assert geometry.uniform_angle(d) == pytest.approx(moment / mass)


def test_the_icosians_are_the_kernels_codebook(rng):
    found = geometry.collapse(icosians.roots())
    exact = 641 * math.pi / 1770 - math.pi / 4 - 1 / math.pi
    assert geometry.statistics(found) == pytest.approx((60, 60, exact, 1, 0, True))
    assert geometry.snap_error(found.axes) == pytest.approx(14.79, abs=0.05)
    assert geometry.random_snap_error(60, 4) == pytest.approx(17.5, abs=0.1)
    blocks = rng.integers(-1600, 1600, (200, 4))
    table = kernel._products(blocks)[:, :60, 0]  # the real part of a product is a cosine with the conjugate
    cosines = geometry.encode_axes(icosians.conjugate(blocks), geometry.icosian_axes())
    assert np.abs(cosines * np.linalg.norm(blocks, axis=1, keepdims=True) - np.abs(table)).max() < 4


@pytest.mark.parametrize(("dimension", "pairs"), [(3, 9.0), (4, 5.8), (5, 3.0)])
def test_chance_passes_too(dimension, pairs):
    control = geometry.random_control(32, dimension)
    assert control["pairs"] == pytest.approx(pairs, abs=0.3)
    assert control["clean"] > 0.94
    assert control == geometry.random_control(32, dimension) != geometry.random_control(32, dimension, seed=1)


def test_what_is_not_spread_is_not_clean(rng):
    flat = geometry.statistics(geometry.collapse(rng.normal(size=(32, 4)) * [1, 1, 1, 0]))
    assert (flat.utilisation <= 0.75, flat.clean) == (True, False)
    assert geometry.statistics(geometry.collapse([[1, 2, 3]])) == pytest.approx((0, 1, None, 1 / 3, 0, False))
    assert geometry.deviation(np.ones((5, 3))) == pytest.approx(-1)
    assert geometry.snap_error(np.eye(2)) == pytest.approx(22.5, abs=0.1)


def test_a_sampled_deviation_is_near_the_exact_one_even_on_sorted_axes(rng):
    axes = normalised(rng.normal(size=(2500, 3)) * [3, 1, 1])
    axes = axes[axes[:, 0].argsort()]
    exact = np.arccos(np.abs(axes @ axes.T).clip(max=1)).sum() / (2500 * 2499) - 1
    assert geometry.deviation(axes) == pytest.approx(exact, abs=2e-3)


def test_pentachoron_cv(rng):
    rows = normalised(rng.normal(size=(12, 4)))
    volumes = [abs(np.linalg.det(rows[rest] - rows[first])) for first, *rest in itertools.combinations(range(12), 5)]
    found = np.mean([geometry.pentachoron_cv(rows, seed) for seed in range(8)])
    assert found == pytest.approx(np.std(volumes) / np.mean(volumes), rel=0.08)
    assert [geometry.pentachoron_cv(x) for x in (rows[:, :3], rows[:4], np.ones((9, 4)))] == [None] * 3


@pytest.mark.parametrize("shape", [(1, 3), (3, 5), (23, 3), (29, 5), (40, 12), "icosians"])
def test_alignment_undoes_rotation_order_and_signs(shape, rng):
    a = geometry.icosian_axes() if shape == "icosians" else normalised(rng.normal(size=shape))
    b = rng.permutation(a @ ortho_group.rvs(a.shape[1], random_state=rng) * rng.choice([-1, 1], (len(a), 1)))
    found = geometry.align(a, b)
    assert found.similarity == pytest.approx(1)
    np.testing.assert_allclose(np.abs(a @ found.rotation @ b.T).max(1), 1)


def test_similarity_sees_through_noise_but_not_into_chance(rng):
    a = normalised(rng.normal(size=(29, 5)))
    noisy = normalised(a + 0.04 * rng.normal(size=a.shape))[:25]
    true = np.abs(a @ noisy.T)
    turned, other = noisy @ ortho_group.rvs(5, random_state=rng), rng.normal(size=(25, 5))
    assert geometry.similarity(a, turned) >= (true.max(0).mean() + true.max(1).mean()) / 2 > 0.98
    assert geometry.similarity(a, other) == pytest.approx(geometry.similarity(other, a))
    assert geometry.similarity(a, other) < 0.95
    with pytest.raises(ValueError, match="5 and 4 dimensions"):
        geometry.similarity(a, np.eye(4))


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 24), torch.nn.Dropout())

    def forward(self, x):
        return {"svd": {"M": self.layers(x).unflatten(-1, (8, 3))}}


@pytest.mark.parametrize(("patch_agg", "sample_agg"), list(itertools.product(AGGREGATIONS, repeat=2)))
def test_every_aggregation_of_a_module_and_of_its_rows(patch_agg, sample_agg, rng):
    model, images = Encoder().double(), rng.normal(size=(71, 3, 6))
    rows = model.layers[0](torch.from_numpy(images)).unflatten(-1, (8, 3))
    joins = {"mean": lambda x: sum(x) / len(x), "median": lambda x: torch.stack(x).median(0).values}
    joins |= {"first": lambda x: x[0], "cat": torch.cat}
    joined = joins[sample_agg]([joins[patch_agg](list(image)) for image in rows.detach()])
    expected, options = (
        plain_collapse(joined.numpy(), -0.9, False)[1],
        {"patch_agg": patch_agg, "sample_agg": sample_agg},
    )
    np.testing.assert_allclose(geometry.compute_axis_codebook(model, images, **options), expected, atol=1e-9)
    np.testing.assert_allclose(geometry.compute_axis_codebook(rows, **options), expected, atol=1e-9)
    assert model.layers[1].training


def test_banks_and_single_patches(rng):
    rows = rng.normal(size=(5, 3, 8, 4))
    found = geometry.compute_axis_codebooks({"a": rows, "b": torch.tensor(rows).bfloat16()}, patch_idx=2)
    np.testing.assert_allclose(found["a"], plain_collapse(rows[:, 2].mean(0), -0.9, False)[1])
    np.testing.assert_allclose(found["b"], found["a"], atol=0.03)
    assert list(geometry.compute_axis_codebooks(torch.nn.ModuleList([Encoder()] * 2), np.ones((2, 6)))) == [0, 1]
    with pytest.raises(ValueError, match="bank 'b': there is no patch 2"):
        geometry.compute_axis_codebooks({"a": rows, "b": rows[:, :2]}, patch_idx=2)


@pytest.mark.parametrize("count", [1, 26, 400])
def test_encoding_and_quantising(count, rng):
    rows, axes = rng.normal(size=(6, 5, 8, 4)), rng.normal(size=(count, 4))
    cosines = torch.cosine_similarity(torch.tensor(rows)[..., None, :], torch.tensor(axes), -1).numpy()
    np.testing.assert_allclose(geometry.encode_axes(rows, axes), np.abs(cosines), atol=1e-12)
    np.testing.assert_allclose(geometry.encode_axes(rows, axes, patch_idx=3), np.abs(cosines[:, 3]), atol=1e-12)
    rows[0, 0, 0] = cosines[0, 0, 0] = 0
    index, sign = geometry.quantize_axes(
        rows, np.vstack([axes, -axes]), return_sign=True
    )  # every axis ties with a copy
    np.testing.assert_array_equal(index, np.abs(cosines).argmax(-1))
    np.testing.assert_array_equal(sign, np.where(np.take_along_axis(cosines, index[..., None], -1)[..., 0] < 0, -1, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: geometry.compute_axis_codebook(x, sample_agg="max"), "choose from mean"),
        (lambda x: geometry.compute_axis_codebook(x[None]), r"not \[1, 2, 2, 3, 4\]"),
        (lambda x: geometry.compute_axis_codebook(x, threshold=0.9), "from -1 to 0"),
        (lambda x: geometry.compute_axis_codebook(Encoder()), "needs inputs"),
        (lambda x: geometry.compute_axis_codebook(lambda y: (y, y), x), "gives a tuple"),
        (lambda x: geometry.encode_axes(x, np.eye(3)), "4 dimensions, and the axes 3"),
        (lambda x: geometry.quantize_axes(x, np.eye(5, 4)), "axis 4 is zero"),
    ],
)
def test_bad_calls_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 2, 3, 4)))

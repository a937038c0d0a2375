"""Attention's integer products and run-time lengths, against Python's integers and on every backend."""

import itertools

import numpy as np
import pytest
from onnx_exports import NEITHER_OR_ALL, assert_exact, draw, integers, served

import icosa
from icosa.backends import targets
from icosa.backends.schedule.live import live_counts
from icosa.ir import build, prefixes
from icosa.ir.graph import constant, make
from icosa.ir.ops import OPS
from icosa.serving.session import Session

WORD = (-(1 << 31) + 1, (1 << 31) - 1)
GROUPS, HEADS, WIDTH, PLACES = 2, 3, 6, 128


def half(word, which):
    return int.from_bytes(int(word).to_bytes(4, "little", signed=True)[2 * which :][:2], "little", signed=True)


def test_the_products_are_those_of_python_integers(rng):
    query, keys = draw(rng, (-4095, 4095), (2, 2, 4)), draw(rng, WORD, (2, 2, 32))
    weights, values = rng.integers(0, 2048, (2, 2, 32)), draw(rng, WORD, (2, 32, 2))
    scores = OPS["key_scores"].meaning(query[None], keys[None], drop=3)[0]
    sums = OPS["value_sum"].meaning(weights[None], values[None], drop=2)[0]
    for g, r, p in np.ndindex(scores.shape):
        assert scores[g, r, p] == sum(int(query[g, r, i]) * (half(keys[g, i // 2, p], i % 2) // 8) for i in range(4))
    for g, r, i in np.ndindex(sums.shape):
        total = 0
        for weight, word in zip(weights[g, r].tolist(), values[g, :, i // 2], strict=True):
            level, fraction = divmod(weight, 64)
            divisor = 2 ** (31 - level)
            total += (64 + fraction) * ((16 * half(word, i % 2) + divisor // 2) // divisor)
        assert sums[g, r, i] == (total + 2) // 4


def products(width=WIDTH, places=PLACES, shows_scores=False):
    """Both products, a maximum and a sum, over a count that is known at run time."""
    query, last = integers("query", (GROUPS, HEADS, width), -4095, 4095), integers("last", (), 0, places - 1)
    keys = integers("keys", (GROUPS, width // 2, places), *WORD)
    values = integers("values", (GROUPS, places, width // 2), *WORD)
    count = last + 1
    scores = make("key_scores", query, keys, drop=3)
    weights = prefixes.first(scores & 2047, count, 0)
    outputs = {
        "top": build.reduce_max(prefixes.first(scores, count, -(1 << 30)), [2]),
        "total": build.reduce_sum(weights, [2]),
        "sums": make("value_sum", weights, values, drop=4),
    }
    return served([query, keys, values, last], outputs | ({"scores": scores} if shows_scores else {}))


def assert_same_integers(artifact, rng, counts, backends):
    inputs = {x.name: draw(rng, x.bounds, (1, len(counts), *x.shape)) for x in artifact.program.inputs}
    inputs["last"] = np.array([counts]) - 1
    expected, *others = (Session(artifact, *backend).advance(inputs, 1, len(counts)) for backend in backends)
    for found, name in itertools.product(others, expected):
        np.testing.assert_array_equal(found[name], expected[name], name)


@pytest.mark.parametrize(("width", "shows_scores"), [(WIDTH, True), (64, False)])
def test_every_cpu_gives_the_same_integers_at_any_count(rng, width, shows_scores):
    cpus = [("cpu", 1, target.name) for target in targets.host_targets()]
    counts = [PLACES, 1, 2, 31, 32, 33, 64, 65, 127]
    assert_same_integers(products(width, PLACES, shows_scores), rng, counts, [("reference",), *cpus])


def test_cuda_gives_the_same_integers(rng, gpu):
    assert_same_integers(products(), rng, [PLACES, 1, 33], [("reference",), ("cuda",)])


def test_onnx_gives_the_same_integers(rng):
    assert_exact(products(shows_scores=True), rng, NEITHER_OR_ALL)


def test_every_step_between_the_products_follows_the_count():
    plan = targets.planned(products().program, targets.TARGETS["x86-64"])
    wide = [step for step in plan.schedule.steps if step.work >= GROUPS * HEADS * PLACES]
    assert len(wide) >= 4
    assert all(step.vector.live for step in wide)


def test_what_shows_beyond_the_count_is_computed_in_full():
    x, last = integers("x", (2, 64), -9, 9), integers("last", (), 0, 63)
    count = last + 1
    doubled = x + x
    cases = {
        "a fill that counts": build.reduce_sum(prefixes.first(doubled, count, 1), [1]),
        "a fill that can be the largest": build.reduce_max(prefixes.first(doubled, count, 0), [1]),
        "another axis": build.reduce_sum(prefixes.first(doubled, count, 0), [0]),
        "a count that may be zero": build.reduce_max(prefixes.first(doubled, last, -99), [1]),
        "places out of order": build.reduce_sum(build.select(constant(np.arange(64)[::-1]) < count, doubled, 0), [1]),
    }
    for name, y in cases.items():
        assert not live_counts(served([x, last], {"y": y}).program), name
    y = build.reduce_sum(prefixes.first(doubled, count, 0), [1])
    assert doubled in live_counts(served([x, last], {"y": y}).program)
    assert doubled not in live_counts(served([x, last], {"y": y, "all": -doubled}).program)


def test_products_that_may_overflow_are_refused():
    keys, values = integers("keys", (1, 32, 64), *WORD), integers("values", (1, 64, 2), *WORD)
    query, weights = integers("query", (1, 1, 64), -4095, 4095), integers("weights", (1, 1, 64), 0, 2048)
    with pytest.raises(icosa.IcosaError, match="may overflow"):
        served([query, keys], {"y": make("key_scores", query, keys, drop=1)})
    with pytest.raises(icosa.IcosaError, match="may have no level"):
        served([weights, values], {"y": make("value_sum", weights, values, drop=4)})

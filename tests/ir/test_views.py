"""Strided positions against NumPy's own indexing, and long views in machine code."""

import numpy as np
import pytest
from support import Graph, assert_backends_agree, served

import icosa
from icosa.backends import targets
from icosa.ir.artifact.container import Artifact
from icosa.ir.strided import Strided
from icosa.ir.text import parse_program


def random_move(rng, size):
    """A strided choice among `size` elements, and the same choice made by NumPy."""
    shape = []
    while size > 1:
        shape.append(int(rng.choice([n for n in range(2, size + 1) if size % n == 0][:4])))
        size //= shape[-1]
    shape.insert(int(rng.integers(len(shape) + 1)), 1)
    order, axis = rng.permutation(len(shape)), int(rng.integers(len(shape)))
    index = np.arange(np.prod(shape)).reshape(shape).transpose(order)
    start = int(rng.integers(index.shape[axis]) * rng.integers(2))
    index = index.take(range(start, index.shape[axis]), axis)
    spread = [2 if n == 1 and rng.random() < 0.5 else n for n in index.shape]
    strided = Strided.whole(shape).transposed(order).sliced(axis, start, start + index.shape[axis]).broadcast(spread)
    return strided, np.broadcast_to(index, spread)


def test_moves_compose_as_numpy_s_do(rng):
    stayed_strided = 0
    for _ in range(1500):
        first, outer = random_move(rng, int(rng.choice([12, 24, 36, 64, 90])))
        second, inner = random_move(rng, first.size)
        if rng.random() < 0.3:  # backwards
            second = Strided(second.shape, tuple(-x for x in second.strides), first.size - 1 - second.offset)
            inner = first.size - 1 - inner
        np.testing.assert_array_equal(first.indices(), outer)
        expected = outer.ravel()[inner].ravel()
        for found in (first.select(second), Strided.of_indices(expected)):
            if found:
                stayed_strided += 1
                np.testing.assert_array_equal(found.indices().ravel(), expected)
                assert found.reach == (expected.min(), expected.max())
    assert stayed_strided > 1500


def test_a_shuffle_has_no_strides(rng):
    assert Strided.of_indices(rng.permutation(64)) is None


@pytest.mark.parametrize(("strides", "offset"), [("[3,1]", 1), ("[-3,1]", 2), ("[1]", 0)])
def test_a_view_outside_its_operand_is_refused(strides, offset):
    view = f"view %x {{shape = [2,3], strides = {strides}, offset = {offset}}} : i32[2,3]"
    with pytest.raises(icosa.IcosaError, match=r"out of bounds|a stride for each axis"):
        parse_program(f"program served {{ %x = input : i32[6] %y = {view} output y = %y }}")


def test_a_convolution_s_windows_are_a_view_and_no_table(tmp_path, rng):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", g.Conv(g.input("x", 8, 64, 64), rng.normal(size=(16, 8, 3, 3))))
    assert " = view " in icosa.show_ir(served(tmp_path / "m.icosa", model))
    assert (tmp_path / "m.icosa").stat().st_size < 30_000


@pytest.mark.parametrize("shape", [(4, 128, 64), (3, 100, 96), (3, 97, 101)])
def test_long_views_give_the_same_values_with_no_long_table(tmp_path, rng, shape):
    g = Graph()
    x, z = g.input("x", *shape), g.input("z", *shape[::2])
    y = g.Max(g.Transpose(x, perm=[0, 2, 1, 3]), g.Unsqueeze(z, [1]))
    artifact = served(tmp_path / "m.icosa", g.save(tmp_path / "m.onnx", y))
    feeds = {"x": rng.normal(size=(2, *shape)).astype("f"), "z": rng.normal(size=(2, *shape[::2])).astype("f")}
    expected = np.maximum(feeds["x"].swapaxes(1, 2), feeds["z"][:, None])
    np.testing.assert_array_equal(icosa.load(artifact).run(feeds)["y"], expected)
    assert len(targets.build(Artifact.load(artifact).program, targets.TARGETS["x86-64-v3"]).constants) < 10_000


@pytest.mark.parametrize("shape", [(4, 32, 16), (3, 11, 37)])
def test_computed_places_on_every_backend(tmp_path, rng, gpu, monkeypatch, shape):
    monkeypatch.setattr("icosa.backends.codegen.addresses._LONG_TABLE", 64)
    monkeypatch.setattr("icosa.backends.codegen.addresses.SHORT_TABLE", 16)
    g = Graph()
    backwards = g.Slice(g.Transpose(g.input("x", *shape), perm=[0, 3, 1, 2]), [-1], [-99], [2], [-1])
    artifact = served(tmp_path / "m.icosa", g.save(tmp_path / "m.onnx", g.Neg(backwards)))
    assert_backends_agree(artifact, {"x": rng.normal(size=(1, *shape))})

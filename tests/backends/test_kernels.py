"""Tiles of rows, and the bytes of weights that each target's kernels read."""

import numpy as np
import pytest
from support import ROOT, Graph, expanded, served

import icosa
from icosa import cli
from icosa.backends import targets
from icosa.backends.codegen import host
from icosa.backends.codegen.code import Constants
from icosa.backends.kernels.tiled import TiledKernel
from icosa.backends.schedule.vectors import Map
from icosa.ir import usage
from icosa.ir.artifact.container import Artifact

AVX2 = targets.TARGETS["x86-64-v3"]
needs_avx2 = pytest.mark.skipif(AVX2 not in targets.host_targets(), reason="it runs AVX2 code")


def one_map(folder, matrix, rows=1):
    """The model and the artifact of a product with `matrix`."""
    g = Graph()
    model = g.save(folder / "m.onnx", g.MatMul(g.input("x", rows, len(matrix)), matrix))
    return model, served(folder / "m.icosa", model, precision="pair")


def kernel_of(artifact, target):
    steps = targets.planned(Artifact.load(artifact).program, target).schedule.steps
    return next(step.vector.kernel for step in steps if isinstance(step.vector, Map))


@needs_avx2
@pytest.mark.parametrize(("rows", "threads"), [(8, 1), (52, 1), (70, 2)])
def test_rows_that_fill_no_tile_give_the_same_bits(tmp_path, monkeypatch, rng, rows, threads):
    _, artifact = one_map(tmp_path, rng.normal(size=(44, 21)), rows)
    monkeypatch.setenv("ICOSA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(host, "SHARED_BLOCKS", 1)
    monkeypatch.setattr(targets, "HELPED_BLOCKS", 1)
    assert (kernel_of(artifact, AVX2).tile_rows > 1) == (rows > 8)
    assert targets.build(Artifact.load(artifact).program, AVX2, threads).helped == (threads > 1)
    feeds = {"x": rng.normal(size=(1, rows, 44))}
    found = icosa.load(artifact, threads=threads, target=AVX2.name).run(feeds, raw=True)
    np.testing.assert_equal(found, icosa.load(artifact, "reference").run(feeds, raw=True))


@pytest.mark.parametrize("shape", [(12, 30), (70, 61)])
def test_the_reported_bytes_are_those_that_each_kernel_emits(tmp_path, monkeypatch, rng, shape):
    """A map's weights are the largest constant in its code."""
    _, artifact = one_map(tmp_path, expanded(rng.normal(size=(*shape, 4))))
    program, reported = Artifact.load(artifact).program, icosa.inspect(artifact)["weights"]["bytes_by_target"]
    sizes, offset = [], Constants.offset
    monkeypatch.setattr(Constants, "offset", lambda self, array: sizes.append(array.nbytes) or offset(self, array))
    monkeypatch.setattr(targets.Target, "generate", lambda *_: b"")
    for name, count in reported.items():
        sizes.clear()
        targets.build(program, targets.find_target("sm_90" if name == "cuda" else name))
        assert count == max(sizes) + usage.bytes_read_outside_maps(program), name


def test_counting_bytes_packs_no_weights(tmp_path, monkeypatch, rng):
    _, artifact = one_map(tmp_path, rng.normal(size=(64, 32)))
    monkeypatch.delattr(TiledKernel, "weights")
    assert kernel_of(artifact, AVX2).weight_bytes == 3 * 16 * 32


def test_the_limit_on_bytes_holds_for_the_target_that_reads_most(tmp_path, rng):
    model, _ = one_map(tmp_path, expanded(rng.normal(size=(8, 64, 4))))
    policy = tmp_path / "small.policy"
    policy.write_text("extends integer limit bytes-per-step <= 4_000")  # the file holds these 512 blocks in 1,216 bytes
    (finding,) = icosa.lint(model, policy=policy).findings
    assert "on x86-64-v4" in finding.message
    policy.write_text("extends integer limit bytes-per-step <= 6_000")
    assert icosa.lint(model, policy=policy).ok


def test_a_manifest_of_format_1_says_what_its_bytes_count(capsys):
    cli.app(["inspect", str(ROOT / "tests" / "format-1" / "model.icosa")], standalone_mode=False)
    assert "as the file stores them" in capsys.readouterr().out

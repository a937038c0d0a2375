"""Every kernel gives the reference's integers, for each encoding and each kind of map."""

import math
from fractions import Fraction

import numpy as np
import pytest
from map_programs import EMULATED_AVX512, Case, assert_target_agrees, program_of_maps, random_codes
from onnx_exports import NEITHER_OR_ALL, assert_exact

from icosa.backends import targets
from icosa.backends.kernels import block_kernel
from icosa.backends.kernels.maps import Tile
from icosa.backends.kernels.registry import kernel_for
from icosa.backends.kernels.tiled import TiledKernel
from icosa.backends.targets import nvidia
from icosa.backends.targets.cuda import audit_sass
from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.snap import Snap
from icosa.ir.encodings import PAIR, TRIPLE, kernel
from icosa.serving.machine_code import audit_code

CPUS = ["x86-64-v4", EMULATED_AVX512, "x86-64-v3", "x86-64", "aarch64", "rv32i"]
CASES = [
    Case(components=4, outputs=70, fan_in=19, groups=1),
    Case(components=4, outputs=24, fan_in=9, groups=2),
    Case(components=1, outputs=45, fan_in=11, groups=None, rows=2),
    Case(components=4, outputs=37, fan_in=10, groups=None, encoding=PAIR),
]
MANY_ROWS = [  # each fills a tile on every target, and leaves rows over
    Case(components=1, outputs=134, fan_in=21, groups=2, rows=59),
    Case(components=1, outputs=40, fan_in=9, groups=1, rows=43, encoding=PAIR, product="integer"),
    Case(components=4, outputs=40, fan_in=9, groups=2, rows=13),
]


@pytest.mark.parametrize(("encoding", "factors"), [(PAIR, (4, 1)), (TRIPLE, (8, 2, 1))])
def test_a_rounded_map_follows_its_definition_in_python_integers(rng, encoding, factors):
    product, codes = encoding.products["rounded"], random_codes(rng, encoding, (9, 5))
    x = rng.integers(-product.input_limit, product.input_limit + 1, (5, 4))
    found = product.reference(x, codes, np.arange(5)[None], 4).reshape(9, 4)
    (axis, negated), products = icosians.axis_and_sign(), kernel._products(x, unbiased=True).tolist()
    for j, c in np.ndindex(9, 4):
        total = 0
        for k, code in enumerate(codes[j].tolist()):
            indices = [code >> 7 * term & 127 for term in range(len(factors))]
            e, m = divmod(code >> 7 * len(factors), 4)
            signs = [-1 if negated[g] else 1 for g in indices]
            whole = sum(
                n * s * signs[0] * products[k][axis[g]][c] for n, s, g in zip(factors, signs, indices, strict=True)
            )
            total += (4 + m) * signs[0] * math.floor(Fraction(whole, factors[0] << e) + Fraction(1, 2))
        assert found[j, c] == total
    weights = encoding.alphabet.values(encoding.alphabet.fields(codes))
    np.testing.assert_allclose(found / 4, icosians.hamilton(weights, x.astype(float)).sum(1), atol=5 * 7)


@pytest.mark.parametrize("encoding", [PAIR, TRIPLE])
def test_rounding_errors_average_out_over_rows(rng, encoding):
    snapped, x = encoding.snap(rng.normal(size=(40, 16, 4)), Snap()), rng.integers(0, 60, (400, 16, 4))
    weights, product = encoding.alphabet.values(encoding.alphabet.fields(snapped.codes)), encoding.products["rounded"]
    found = np.array([product.reference(row, snapped.codes, np.arange(16)[None], 1) for row in x])
    errors = found / 4 - np.einsum("rkc,jkc->rj", x, icosians.conjugate(weights))
    assert errors.mean(0).std() < 0.3 * errors.std()
    assert not product.reference(0 * x[0], snapped.codes, np.arange(16)[None], 4).any()


@pytest.mark.parametrize("target", CPUS)
def test_each_cpu_gives_the_references_integers(rng, tmp_path, monkeypatch, target):
    assert_target_agrees(target, *program_of_maps(rng, CASES + MANY_ROWS), tmp_path, monkeypatch)


def test_the_avx512_code_passes_its_audit(rng):
    target = targets.TARGETS["x86-64-v4"]
    binary = targets.build(program_of_maps(rng, CASES + MANY_ROWS)[0].program, target)
    assert audit_code(binary.code, target)[1].ok


def test_a_count_of_rows_at_run_time_in_parts(rng, tmp_path, monkeypatch):
    """Each map is emitted as its parts, one after the other."""
    construct, emit = TiledKernel.__init__, TiledKernel.emit

    def emit_parts(self, machine, constant, tile):
        with machine.code.loop(self.parts) as part:
            emit(self, machine, constant, Tile(tile.rows, tile.scratch, part, tile.count))

    monkeypatch.setattr(TiledKernel, "__init__", lambda self, node, _, rows: construct(self, node, 3, rows))
    monkeypatch.setattr(TiledKernel, "emit", emit_parts)
    cases = [Case(components=1, outputs=170, fan_in=9, groups=1, rows=rows) for rows in (35, 51)]
    assert_target_agrees("x86-64-v3", *program_of_maps(rng, cases), tmp_path, monkeypatch)


@pytest.mark.parametrize("wide_blocks", [1 << 15, 64])
def test_cuda_gives_them_with_no_multiply_and_no_spill(rng, tmp_path, monkeypatch, gpu, wide_blocks):
    monkeypatch.setattr(block_kernel, "WIDE_BLOCKS", wide_blocks)
    monkeypatch.setenv("ICOSA_CACHE_DIR", str(tmp_path / "cache"))
    artifact, feeds = program_of_maps(rng, CASES)
    kinds = {type(kernel_for(y, "cuda")).__name__ for y in artifact.program.outputs.values()}
    assert kinds == ({"GridKernel"} if wide_blocks == 64 else {"BlockKernel", "DirectKernel"})
    assert_target_agrees("cuda", artifact, feeds, tmp_path, monkeypatch)

    optimised = nvidia.assemble(targets.build(artifact.program, targets.TARGETS["sm_90"]).code, "sm_90")
    listing = nvidia.disassemble(optimised)
    assert not audit_sass(listing).violations
    assert " STL" not in listing, "registers are spilled"


def test_an_onnx_export_gives_them(rng):
    assert_exact(program_of_maps(rng, CASES)[0], rng, NEITHER_OR_ALL, by_specification=True)

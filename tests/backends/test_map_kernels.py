"""Every kernel gives the reference's integers, for each encoding and each kind of map."""

import numpy as np
import pytest
from map_programs import EMULATED_AVX512, Case, assert_target_agrees, program_of_maps, random_codes

from icosa.backends import targets
from icosa.backends.kernels import block_kernel
from icosa.backends.kernels.registry import kernel_for
from icosa.backends.targets import nvidia
from icosa.backends.targets.cuda import audit_sass
from icosa.geometry.icosian import icosians
from icosa.ir.encodings import PAIR, TRIPLE, kernel

CPUS = ["x86-64-v4", EMULATED_AVX512, "x86-64-v3", "x86-64", "aarch64", "rv32i"]
CASES = [
    Case(components=4, outputs=70, fan_in=19, groups=1),
    Case(components=4, outputs=24, fan_in=9, groups=2),
    Case(components=4, outputs=37, fan_in=10, groups=None),
    Case(components=1, outputs=134, fan_in=21, groups=2, rows=3),
    Case(components=1, outputs=45, fan_in=11, groups=None, rows=2),
]


def test_a_map_of_triples_follows_its_definition_in_python_integers(rng):
    product, codes = TRIPLE.products["integer"], random_codes(rng, TRIPLE, (9, 5))
    x = rng.integers(-product.input_limit, product.input_limit + 1, (5, 4))
    found = product.reference(x, codes, np.arange(5)[None], 4).reshape(9, 4)
    (axis, negated), products = icosians.axis_and_sign(), kernel._products(x).tolist()
    for j, c in np.ndindex(9, 4):
        total = 0
        for k, code in enumerate(codes[j].tolist()):
            indices, m, e = [code >> bit & 127 for bit in (0, 7, 14)], code >> 21 & 3, code >> 23
            s1, s2, s3 = (-1 if negated[g] else 1 for g in indices)
            v1, v2, v3 = (products[k][axis[g]][c] for g in indices)
            total += (4 + m) * s1 * ((8 * v1 + 2 * s1 * s2 * v2 + s1 * s3 * v3) // 2 ** (e + 3))
        assert found[j, c] == total
    weights = TRIPLE.alphabet.values(TRIPLE.alphabet.fields(codes))
    np.testing.assert_allclose(found / 4, icosians.hamilton(weights, x.astype(float)).sum(1), atol=5 * 7)


@pytest.mark.parametrize("target", CPUS)
def test_triples_on_each_cpu(rng, tmp_path, monkeypatch, target):
    assert_target_agrees(target, *program_of_maps(rng, TRIPLE, CASES), tmp_path, monkeypatch)


@pytest.mark.parametrize("target", CPUS)
def test_pairs_on_each_cpu(rng, tmp_path, monkeypatch, target):
    assert_target_agrees(target, *program_of_maps(rng, PAIR, CASES), tmp_path, monkeypatch)


@pytest.mark.parametrize("wide_blocks", [1 << 15, 64])
def test_triples_on_cuda(rng, tmp_path, monkeypatch, gpu, wide_blocks):
    monkeypatch.setattr(block_kernel, "WIDE_BLOCKS", wide_blocks)
    monkeypatch.setenv("ICOSA_CACHE_DIR", str(tmp_path / "cache"))
    artifact, feeds = program_of_maps(rng, TRIPLE, CASES)
    kinds = {type(kernel_for(y, "cuda")).__name__ for y in artifact.program.outputs.values()}
    assert kinds == ({"GridKernel"} if wide_blocks == 64 else {"BlockKernel", "DirectKernel"})
    assert_target_agrees("cuda", artifact, feeds, tmp_path, monkeypatch)

    optimised = nvidia.assemble(targets.build(artifact.program, targets.TARGETS["sm_90"]).code, "sm_90")
    listing = nvidia.disassemble(optimised)
    assert not audit_sass(listing).violations
    assert " STL" not in listing, "registers are spilled"

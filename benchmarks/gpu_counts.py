"""What can be counted of the CUDA kernels with no GPU: in their SASS, and by running their PTX in the interpreter."""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from artifacts import compiled
from tables import table

import icosa
from icosa import nn
from icosa.backends import nvidia, targets
from icosa.ir.artifact import Artifact

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulated_gpu import SimulatedGpu


def _resources(ptx: bytes) -> tuple[int, int]:
    """The most registers that a kernel takes, and the bytes that all of them spill."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.ptx").write_bytes(ptx)
        command = [nvidia.tool("ptxas"), "--verbose", "--gpu-name", "sm_90", "in.ptx"]
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    registers, spills = (map(int, re.findall(x, said)) for x in (r"(\d+) registers", r"(\d+) bytes spill stores"))
    return max(registers), sum(spills)


def _instructions_a_block(sass: str) -> float:
    """In the first stretch without a barrier that reads tables, which takes two reads for each block."""
    stretch = next(part for part in sass.split("BAR.SYNC") if part.count("LDS.64") >= 32)
    return len(re.findall(r"/\*[0-9a-f]{4,}\*/", stretch)) / 16


def count(name: str, path: Path, feeds: dict[str, np.ndarray]) -> dict[str, str]:
    binary = targets.build(Artifact.load(path).program, targets.TARGETS["sm_90"])
    with pytest.MonkeyPatch.context() as patch:
        gpu = SimulatedGpu(patch)
        gpu.counts = counts = Counter()
        icosa.load(path, "cuda").run(feeds)

    def waste(space: str, *sizes: int) -> str:
        cost, least = (sum(counts[space, "load", size, side] for size in sizes) for side in ("cost", "least"))
        return f"{cost / least:.2f}"

    registers, spills = _resources(binary.code)
    return {
        "Model": name,
        "Kernels a step": str(max(len(binary.launches) - 1, 1)),
        "Registers": str(registers),
        "Spills": str(spills),
        "SASS a weight": f"{_instructions_a_block(nvidia.disassemble(nvidia.assemble(binary.code, 'sm_90'))) / 4:.1f}",
        "Bank passes of table reads": waste("shared", 8),
        "Sectors of global loads": waste("global", 1, 2, 4, 8, 16),
    }


def main() -> None:
    x = {"x": np.random.default_rng(0).normal(size=(1, 4096))}
    rows = [count("The example", Path(sys.argv[1]), {"token": np.array([97])})]
    for name, kind in (("static", nn.RoutedLinear), ("top-k", nn.TopKLinear)):
        rows.append(count(f"4096 x 4096, {name}", compiled(kind, 4096, 4096, 0.25), x))
    print(table(rows, tuple(rows[0])))


if __name__ == "__main__":
    main()

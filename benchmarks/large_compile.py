"""Writes a lawful ONNX model of 100 M stored weights, and rows for it. Then time its compile:

python benchmarks/large_compile.py build
time icosa compile build/large.onnx -o build/large.icosa --data build/large.npz --policy integer
"""

import sys
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
from support import Graph

WIDTH, GROUPS, LAYERS = 4096, 4, 24

if __name__ == "__main__":
    g, rng, folder, size = Graph(), np.random.default_rng(0), Path(sys.argv[1]), WIDTH // GROUPS
    x = g.input("x", WIDTH)
    for _ in range(LAYERS):
        weights = rng.standard_normal((GROUPS, size, size), np.float32) / np.float32(4 * size**0.5)
        y = g.Einsum(g.Reshape(g.Relu(x), [0, GROUPS, size]), weights, equation="ngi,gio->nog")
        x = g.Add(x, g.Reshape(y, [0, WIDTH]))
    (folder / "large.data").unlink(missing_ok=True)
    onnx.save(
        onnx.load(g.save(folder / "large.onnx", x)),
        folder / "large.onnx",
        save_as_external_data=True,
        location="large.data",
    )
    np.savez(folder / "large.npz", x=(rng.normal(size=(2048, 256)) @ rng.normal(size=(256, WIDTH))).astype(np.float32))

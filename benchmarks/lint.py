"""Times `icosa lint` as a command: on transformers of 5,000 and 50,000 nodes, and on ONNX's light models.

Names of further models, such as hf:distilbert/distilgpt2, may be given as arguments.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 3


def write_transformer(nodes: int, path: Path) -> None:
    """Blocks of width 64 on 16 tokens, with norms and GELU written out. One node in six is a MatMul."""
    import numpy as np

    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
    from support import Graph

    g, rng = Graph(), np.random.default_rng(0)

    def linear(x: str, inputs: int, outputs: int) -> str:
        return g.Add(g.MatMul(x, rng.normal(size=(inputs, outputs))), rng.normal(size=outputs))

    def norm(x: str) -> str:
        centred = g.Sub(x, g.ReduceMean(x, [-1]))
        spread = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 1e-5))
        return g.Add(g.Mul(g.Div(centred, spread), rng.normal(size=64)), rng.normal(size=64))

    x = g.input("x", 16, 64)
    while len(g.nodes) < nodes:
        h, orders = norm(x), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        q, k, v = (g.Transpose(g.Reshape(linear(h, 64, 64), [0, 16, 4, 16]), perm=order) for order in orders)
        mixed = g.Transpose(g.MatMul(g.Softmax(g.Mul(g.MatMul(q, k), 0.25)), v), perm=[0, 2, 1, 3])
        x = g.Add(x, linear(g.Reshape(mixed, [0, 16, 64]), 64, 64))
        h = linear(norm(x), 64, 256)
        x = g.Add(x, linear(g.Mul(g.Mul(h, 0.5), g.Add(g.Erf(g.Div(h, 2**0.5)), 1.0)), 256, 64))
    g.save(path, x)


def measure(model: str | Path, runs: int = 1) -> None:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", "icosa", "lint", model, "--format", "json"], stdout=-1) as process:
            findings = json.load(process.stdout)["findings"]
            peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
        seconds.append(time.perf_counter() - start)
    rules = ", ".join(sorted({finding["rule"] for finding in findings}))
    print(f"| {Path(model).name} | {min(seconds):.1f} | {peak:,.0f} | {len(findings)} | {rules} |", flush=True)


def main() -> None:
    print("| model | seconds | MB | findings | rules |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for nodes in (5_000, 50_000):
            # In another process, since a child's peak memory starts at its parent's.
            path = Path(folder, f"{nodes}-nodes.onnx")
            writer = multiprocessing.Process(target=write_transformer, args=(nodes, path))
            writer.start()
            writer.join()
            measure(path, RUNS)
    import onnx

    for model in [*sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx")), *sys.argv[1:]]:
        measure(model)


if __name__ == "__main__":
    main()

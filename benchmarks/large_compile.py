"""Times `compile`, a first token and `parity` on a large decoder, each in a process of its own, stage by stage.

    python benchmarks/large_compile.py                 SmolLM2-135M's shape, with random weights
    python benchmarks/large_compile.py --layers 3 --vocabulary 4096
    python benchmarks/large_compile.py --model hf:HuggingFaceTB/SmolLM2-135M-Instruct --text text.txt

Peak memory is that of the process so far, so it rises in the stage that sets it.
"""

import argparse
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import icosa

HEAD, QUERIES_PER_KEY = 64, 3
PLACES = 64  # in the random model's cache
type Row = dict[str, str]


def write_decoder(folder: Path, sizes: argparse.Namespace) -> None:
    """Writes a Llama-like step with a tied head, grouped attention over the latest tokens, and some tokens for it."""
    import numpy as np
    import onnx

    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
    from support import Graph

    g, rng, width, caches = Graph(), np.random.default_rng(0), sizes.width, {}
    keys = width // HEAD // QUERIES_PER_KEY

    def matrix(outputs: int, inputs: int) -> Any:
        return rng.standard_normal((outputs, inputs), np.float32) / np.float32(2 * inputs**0.5)

    def linear(x: str, outputs: int, inputs: int = width) -> str:
        return str(g.Gemm(x, matrix(outputs, inputs), transB=1))

    def normed(x: str) -> str:
        size = g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [-1]), 1e-5))
        return str(g.Mul(g.Div(x, size), rng.uniform(0.5, 1.5, width)))

    def cached(x: str, name: str) -> str:
        earlier = g.Slice(g.input(name, keys, PLACES, HEAD, batch=1), [1], [PLACES], [2])
        caches[f"next_{name}"] = g.Concat(earlier, g.Reshape(linear(x, keys * HEAD), [1, keys, 1, HEAD]), axis=2)
        return str(caches[f"next_{name}"])

    def attention(x: str, layer: int) -> str:
        queries = g.Reshape(linear(x, width), [1, keys, QUERIES_PER_KEY, HEAD])
        scores = g.MatMul(queries, g.Transpose(cached(x, f"keys{layer}"), perm=[0, 1, 3, 2]))
        mixed = g.MatMul(g.Softmax(g.Mul(scores, HEAD**-0.5)), cached(x, f"values{layer}"))
        return linear(g.Reshape(mixed, [1, width]), width)

    def gated(x: str) -> str:
        gate = linear(x, sizes.hidden)
        return linear(g.Mul(g.Mul(gate, g.Sigmoid(gate)), linear(x, sizes.hidden)), width, sizes.hidden)

    embedding = g.operand(matrix(sizes.vocabulary, width))
    x = g.Gather(embedding, g.input("token", dtype=np.int64, batch=1))
    for layer in range(sizes.layers):
        x = g.Add(x, attention(normed(x), layer))
        x = g.Add(x, gated(normed(x)))
    path = g.save(folder / "model.onnx", g.Gemm(normed(x), embedding, transB=1), **caches)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.data")
    np.savez(folder / "tokens.npz", token=rng.integers(sizes.vocabulary, size=sizes.tokens))


class Stages:
    """Listens to a verb's progress, and keeps a row for each stage and one for the whole."""

    def __init__(self, verb: str) -> None:
        self.verb, self.rows, self.stage = verb, list[Row](), "starting"
        self.start = self.stage_start = (time.perf_counter(), time.process_time())

    def _note(self, stage: str, since: tuple[float, float]) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        wall, cpu = time.perf_counter() - since[0], time.process_time() - since[1]
        figures = {"Wall s": f"{wall:.2f}", "CPU s": f"{cpu:.2f}", "Peak GB": f"{peak / 1e9:.2f}"}
        self.rows.append({"Verb": self.verb, "Stage": stage, **figures})

    def __call__(self, message: str) -> None:
        stage = re.sub(r": [\d,]+ of .*", "", message)
        if stage != self.stage:
            self._note(self.stage, self.stage_start)
            self.stage, self.stage_start = stage, (time.perf_counter(), time.process_time())

    def finished(self) -> list[Row]:
        self("")
        self._note("**all**", self.start)
        return self.rows


def timed(verb: str, *arguments: object, **options: object) -> list[Row]:
    stages = Stages(verb)
    getattr(icosa, verb)(*arguments, progress=stages, **options)
    return stages.finished()


def first_token_seconds(artifact: Path) -> float:
    """The best of three, from the start of a process. Compiling has left the machine code in the cache."""
    command = [sys.executable, "-c", "import icosa, sys; icosa.load(sys.argv[1]).generate([1], 1)", str(artifact)]
    return min(timeit.repeat(partial(subprocess.run, command, check=True), number=1, repeat=3))


def in_new_process[T](function: Callable[..., T], *arguments: object, **options: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def show(rows: list[Row]) -> None:
    """Prints a Markdown table. `tables.py` would load PyTorch into every process that is measured."""
    lines = [f"| {' | '.join(cells)} |" for cells in (rows[0], *(row.values() for row in rows))]
    print(lines[0], "|---" * len(rows[0]) + "|", *lines[1:], sep="\n", end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"layers": 30, "width": 576, "hidden": 1536, "vocabulary": 49152, "tokens": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--model", help="a model to use instead of the random one")
    parser.add_argument("--text", type=Path, help="data for that model's parity")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["ICOSA_CACHE_DIR"] = str(folder / "cache")
        model, data, artifact = options.model, options.text, folder / "model.icosa"
        if not model:
            in_new_process(write_decoder, folder, options)
            model, data = str(folder / "model.onnx"), folder / "tokens.npz"
        show(in_new_process(timed, "compile", model, artifact, policy="integer", precision=options.precision))
        print(f"First token: {first_token_seconds(artifact):.2f} s, from {artifact.stat().st_size / 1e6:.0f} MB\n")
        if data:
            show(in_new_process(timed, "parity", artifact, model, data=data))


if __name__ == "__main__":
    main()

"""Runs the device tests, compute-sanitizer and the GPU benchmark, and writes what they found as one JSON file.

Each part has a time limit, and those sum to under 8 minutes. The file is written again after each.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gpu_race
import numpy as np
import torch

import icosa
from icosa import nn
from icosa.ir.artifact import files

ROOT = Path(__file__).parents[1]
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
_TESTS, _SANITIZER, _RACE = 130, 80, 200  # seconds
_KEPT_CHARACTERS = 20_000
_EXERCISE = """
import icosa, numpy, sys
icosa.load(sys.argv[1], "cuda").generate(["def ", "a"], 3, seed=1)
for path in sys.argv[2:]:
    icosa.load(path, "cuda").run({"x": numpy.random.randn(2, 1024)})
"""


def _run(seconds: int, *command: str | Path) -> dict[str, Any]:
    """Runs a command with a time limit. What it printed is kept even if it is stopped, with all that it started."""
    start, passed, ending = time.perf_counter(), False, ""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
        try:
            process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, env=unbuffered, process_group=0)
            passed = process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            ending = f"\nstopped after {seconds} seconds"
        except OSError as error:
            ending = str(error)
        log.seek(0)
        output = log.read()[-_KEPT_CHARACTERS:] + ending
    return {"passed": passed, "seconds": round(time.perf_counter() - start), "output": output}


def _sanitize(folder: Path) -> dict[str, Any]:
    """The example takes the narrow schedule, and the two maps the wide one."""
    for name, kind in (("static", nn.RoutedLinear), ("top-k", nn.TopKLinear)):
        icosa.compile(kind(1024, 2048), folder / name, policy="integer", precision="pair")
    program = [sys.executable, "-c", _EXERCISE, *(folder / name for name in ("example", "static", "top-k"))]
    # cuda-bindings looks up every driver symbol that it knows, and each miss would count as an error.
    sanitizer = "compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"
    check = partial(_run, _SANITIZER, *sanitizer, "--tool")
    # Records have padding, which is copied to the host and never read.
    options = {tool: ["--check-api-memory-access", "no"] * (tool == "initcheck") for tool in SANITIZERS}
    with ThreadPoolExecutor() as pool:
        return dict(
            zip(SANITIZERS, pool.map(lambda tool: check(tool, *options[tool], *program), SANITIZERS), strict=True)
        )


def _race(folder: Path) -> None:
    """In a process of its own, so that it can be stopped. It keeps each result as it comes."""
    results: dict[str, Any] = {}
    for name, measure, place in (
        ("map", gpu_race.wide_map, folder),
        ("example", gpu_race.language_model, folder / "example"),
    ):
        results[name] = measure(place)
        files.write_atomically(folder / "race.json", json.dumps(results).encode())


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the many processes that this starts
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--race", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "error: this needs an NVIDIA GPU, and PyTorch built for it\n")
    if arguments.race:
        _race(arguments.output)
        return
    found: dict[str, Any] = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "numpy": np.__version__}

    def record(**parts: Any) -> None:
        found.update(parts)
        files.write_atomically(arguments.output, json.dumps(found, indent=1).encode())

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        pytest = sys.executable, "-m", "pytest", "-m", "device", "--numprocesses", "10", "--tb", "short"
        folder, tests = Path(name), pool.submit(_run, _TESTS, *pytest)
        icosa.compile(ROOT / "examples" / "bytelm" / "checkpoint", folder / "example", policy="integer")
        record(sanitizers=_sanitize(folder))
        record(tests=tests.result())
        record(benchmark=_run(_RACE, sys.executable, __file__, folder, "--race"))
        record(**(json.loads((folder / "race.json").read_text()) if (folder / "race.json").exists() else {}))
    passed = all(part["passed"] for part in (found["tests"], found["benchmark"], *found["sanitizers"].values()))
    print(f"{'passed' if passed else 'FAILED'} on {found['card']}: see {arguments.output}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()

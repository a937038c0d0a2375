"""Times every verb on the example and on a large model: as a command, start-up included, and as a Python call."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from language_model import LARGE, models
from tables import table

import icosa
from icosa import nn

EXAMPLE = Path(__file__).parents[1] / "examples" / "bytelm" / "checkpoint"
TEXT = Path(os.__file__).read_text(encoding="utf-8")[:4096]
VERBS: dict[str, tuple[str, Callable[[], object] | None]] = {
    "--help": ("--help", None),
    "lint": ("lint model", lambda: icosa.lint("model")),
    "compile": ("compile model -o a --policy integer", lambda: icosa.compile("model", "a", policy="integer")),
    "run, first time": ("run a --prompt a --tokens 1", lambda: icosa.load("a").generate("a", 1)),
    "run, code cached": ("run a --prompt a --tokens 1", lambda: icosa.load("a").generate("a", 1)),
    "inspect": ("inspect a", lambda: icosa.inspect("a")),
    "ir": ("ir a", lambda: icosa.show_ir("a")),
    "parity": ("parity a model --data text", lambda: icosa.parity("a", "model", data="text")),
    "audit": ("audit a", lambda: icosa.audit("a")),
    "export, object": ("export a --to object -o a.o", lambda: icosa.export("a", "a.o", to="object")),
    "export, onnx": ("export a --to onnx -o a.onnx", lambda: icosa.export("a", "a.onnx", to="onnx")),
    "export, cubin": (
        "export a --to cubin --target sm_90 -o a.cubin",
        lambda: icosa.export("a", "a.cubin", to="cubin", target="sm_90"),
    ),
}


def _command(line: str) -> None:
    done = subprocess.run([sys.executable, "-m", "icosa", *line.split()], capture_output=True, text=True, check=False)
    if done.returncode > 1:  # 1 is a verdict, such as an untrained model's gap
        raise RuntimeError(done.stderr)


def _seconds(verb: str, call: Callable[[], object]) -> str:
    if verb in ("compile", "run, first time"):
        os.environ["ICOSA_CACHE_DIR"] = tempfile.mkdtemp(dir=Path.cwd())
    start = time.perf_counter()
    call()
    return f"{float(f'{time.perf_counter() - start:.2g}'):g}"


def main() -> None:
    rows = {verb: {"Seconds": f"`{verb}`"} for verb in VERBS}
    torch.manual_seed(0)
    for name, model in (("Example", nn.load(EXAMPLE)), ("105 M", models.lawful(*LARGE, 0.25))):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            nn.save(model, "model")
            Path("text").write_text(TEXT, encoding="utf-8")
            for verb, (line, call) in VERBS.items():
                rows[verb][f"{name}, command"] = _seconds(verb, partial(_command, line))
                if name == "Example":
                    rows[verb][f"{name}, Python"] = _seconds(verb, call) if call else ""
                print(rows[verb], file=sys.stderr)
    print(table(rows.values(), tuple(rows["lint"])))


if __name__ == "__main__":
    main()

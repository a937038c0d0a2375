"""Untrained models, compiled once for the benchmarks, and sessions that share no weights."""

import hashlib
import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from timing import BUILD

import icosa
from icosa import ir, nn
from icosa.serving.session import Session


def compiled(factory: Callable[..., torch.nn.Module], *arguments: float) -> Path:
    """The artifact of `factory(*arguments)`. It is made again when the model's source or the compiler's changes."""
    sources = [file for package in (icosa, ir, nn) for file in sorted(Path(package.__file__).parent.rglob("*.py"))]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in (*sources, Path(inspect.getfile(factory)))))
    name, folder = "-".join(map(str, (factory.__name__, *arguments))), BUILD / "artifacts"
    if not (path := folder / f"{name}@{digest.hexdigest()[:12]}.icosa").exists():
        print(f"compiling {name}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(f"{name}@*"):
            stale.unlink()
        torch.manual_seed(0)
        icosa.compile(factory(*arguments), path, policy="integer", precision="pair")
    return path


def distinct_sessions(artifact: Path, count: int, target: str | None = None) -> list[Session]:
    """Each is loaded through its own copy of the code cache, which holds the weights."""
    sessions = []
    with tempfile.TemporaryDirectory(dir=BUILD) as root:
        for number in range(count):
            folder = Path(root, str(number))
            if number:
                shutil.copytree(Path(root, "0"), folder)
            with mock.patch.dict(os.environ, ICOSA_CACHE_DIR=str(folder)):
                sessions.append(icosa.load(artifact, target=target))
    return sessions

"""NVIDIA's assembler and disassembler, from their wheels or from the PATH."""

import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from icosa.ir.errors import IcosaError


def tool(name: str) -> str:
    wheels = (folder for entry in sys.path if entry for folder in sorted(Path(entry).glob("nvidia/cu*/bin")))
    found = next(filter(None, (shutil.which(name, path=folder) for folder in wheels)), None) or shutil.which(name)
    if not found:
        raise IcosaError(f"{name} was not found: install icosa with its cuda extra")
    return found


def _run(name: str, content: bytes, *arguments: str) -> bytes:
    """Runs a tool on a file named `in`. Gives the file `out` if it writes one, or else what it prints."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").write_bytes(content)
        done = subprocess.run([tool(name), *arguments, "in"], cwd=folder, capture_output=True, check=False)
        if unknown := re.search(rb"Value '(\w+)' is not defined for option 'gpu-name'", done.stderr):
            raise IcosaError(f"this ptxas does not know the GPU {unknown[1].decode()}: install a newer one")
        if done.returncode:
            raise IcosaError(f"{name} failed: {done.stderr.decode(errors='replace').strip()[:300]}")
        return Path(folder, "out").read_bytes() if "out" in arguments else done.stdout


@cache
def release() -> int:
    """The CUDA release that ptxas belongs to."""
    found = re.search(r"release (\d+)", _run("ptxas", b"", "--version").decode())
    return int(found[1]) if found else 0


def assemble(ptx: bytes, architecture: str, optimise: bool = True) -> bytes:
    """The cubin for a GPU such as `sm_90`."""
    level = () if optimise else ("--opt-level", "0")
    return _run("ptxas", ptx, *level, "--gpu-name", architecture, "--output-file", "out")


def disassemble(cubin: bytes) -> str:
    return _run("nvdisasm", cubin, "--print-code").decode()

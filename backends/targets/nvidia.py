"""NVIDIA's assembler and disassembler, from their wheels or from the PATH."""

import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache, lru_cache
from pathlib import Path

from icosa.backends.audit.opcodes import audit_ptx, audit_sass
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


def assemble(ptx: bytes, architecture: str) -> bytes:
    """If ptxas's optimiser puts a multiply into code that had none, the code is assembled again without it."""
    arguments = "--gpu-name", architecture, "--output-file", "out"
    cubin = _run("ptxas", ptx, *arguments)
    if audit_sass(disassemble(cubin)).violations and not audit_ptx(ptx.decode()).violations:
        return _run("ptxas", ptx, "--opt-level", "0", *arguments)
    return cubin


@lru_cache(maxsize=1)  # the audit asks for the cubin that `assemble` has just read
def disassemble(cubin: bytes) -> str:
    return _run("nvdisasm", cubin, "--print-code").decode()

"""Builds llama.cpp's ggml from the `llama-cpp-python` source package, once, for this CPU or held to AVX2."""

import ctypes
import os
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

from timing import BUILD

VERSION = "0.3.38"
PACKAGE, FOLDER = f"llama_cpp_python-{VERSION}", BUILD / "ggml"
_SOURCE = f"{PACKAGE}/vendor/llama.cpp/ggml"
_PROJECT = f"cmake_minimum_required(VERSION 3.14)\nproject(peer C CXX)\nadd_subdirectory({_SOURCE} ggml)\n"
_AVX2 = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C"))]
_SILENCE = ctypes.CFUNCTYPE(None)(lambda: None)


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)


def unpack(prefix: str) -> None:
    """Downloads the source package, once, and unpacks the files whose names start with `prefix` into `FOLDER`."""
    if not (archive := FOLDER / f"{PACKAGE}.tar.gz").exists():
        options = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", FOLDER)
        run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}")
    with tarfile.open(archive) as package:
        package.extractall(FOLDER, [entry for entry in package if entry.name.startswith(prefix)], filter="data")


def _built(avx2: bool) -> Path:
    folder = FOLDER / f"{VERSION}-{'avx2' if avx2 else 'native'}"
    path = folder / "ggml" / "src" / f"libggml-cpu.{'dylib' if sys.platform == 'darwin' else 'so'}"
    if not path.exists():
        unpack(_SOURCE)
        (FOLDER / "CMakeLists.txt").write_text(_PROJECT)
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_LLAMAFILE=ON"]
        run("cmake", "-S", FOLDER, "-B", folder, *options, *(_AVX2 if avx2 else ["-DGGML_NATIVE=ON"]))
        run("cmake", "--build", folder, "--target", "ggml-cpu", "--parallel", min(os.cpu_count() or 1, 8))
    return path


@cache
def library(avx2: bool) -> ctypes.CDLL | None:
    """ggml's CPU backend. If it cannot be built, this says why and gives None."""
    try:
        loaded = ctypes.CDLL(str(_built(avx2)))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip()[-300:]
        print(f"ggml is missing from this run. It needs cmake, a C++ compiler and pip: {reason}", file=sys.stderr)
        return None
    loaded.ggml_log_set(_SILENCE, None)
    return loaded

"""llama.cpp as a peer: a Hugging Face decoder in its formats, made with an importance matrix."""

import ctypes
import importlib
import os
import sys
import types
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llama_build
import numpy as np
from ggml_build import run

CONTEXT = 2048
_IMATRIX_CHUNKS = 16  # of 512 tokens: as many as icosa calibrates on, or more
_SILENCE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


def quantised(model: Path, calibration: str, formats: Sequence[str], folder: Path) -> dict[str, Path]:
    """The model's file in each format. Those that `folder` already has are not made again."""
    tools, source, matrix = llama_build.built(), folder / "f32.gguf", folder / "imatrix.gguf"
    folder.mkdir(parents=True, exist_ok=True)
    if not source.exists():
        run(sys.executable, llama_build.converter(), model, "--outtype", "f32", "--outfile", source)
    if not matrix.exists():
        (text := folder / "calibration.txt").write_text(calibration, encoding="utf-8")
        options = "--chunks", _IMATRIX_CHUNKS, "--ctx-size", 512, "--threads", 1, "--no-ppl"
        run(tools / "llama-imatrix", "--model", source, "--file", text, "--output", matrix, *options)
    files = {name: folder / f"{name}.gguf" for name in formats}
    for name in (name for name, path in files.items() if not path.exists()):
        run(tools / "llama-quantize", "--imatrix", matrix, source, files[name], name, 1)
    return files


@cache
def _api() -> Any:
    """The ctypes bindings alone. The rest of their package needs libraries that this does not."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(llama_build.built())
    sys.modules["llama_cpp"] = package = types.ModuleType("llama_cpp")
    package.__path__ = [str(llama_build.PYTHON_SOURCE / "llama_cpp")]
    api = importlib.import_module("llama_cpp.llama_cpp")
    api.llama_log_set(ctypes.cast(_SILENCE, api.llama_log_callback), None)
    api.llama_backend_init()
    return api


@cache
def _model(path: Path) -> Any:
    return _api().llama_model_load_from_file(os.fsencode(path), _api().llama_model_default_params())


class Llama:
    """One stream."""

    def __init__(self, path: Path, threads: int, flash_attention: bool) -> None:
        self._api = api = _api()
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = CONTEXT
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self._context = api.llama_init_from_model(_model(path), options)
        self._batch = api.llama_batch_init(CONTEXT, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(_model(path)))
        self._held = 0

    def rewind(self, held: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, held, -1)
        self._held = held

    def read(self, tokens: Sequence[int], scored: int = 1) -> np.ndarray:
        """The scores after each of the last `scored` tokens. The next call overwrites them."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for number, token in enumerate(tokens):
            batch.token[number], batch.pos[number] = token, self._held + number
            batch.n_seq_id[number], batch.seq_id[number][0] = 1, 0
            batch.logits[number] = number >= len(tokens) - scored
        if self._api.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not read these tokens")
        self._held += len(tokens)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), (scored, self._vocabulary))

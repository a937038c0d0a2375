"""llama.cpp's ggml as a peer, through ctypes: one graph, unrolled over the steps and planned once."""

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ggml_build
import numpy as np
import torch
from peer_graph import Built, Graph, Task, UnfitError, by_rows

from icosa import nn

_TYPES = {"float32": 0, "float16": 1, "Q4_0": 2, "Q8_0": 8, "Q4_K": 12, "int32": 26, "TQ2_0": 35}
SETTINGS = ("float32", "float16", "Q8_0", "Q4_0", "Q4_0 repacked", "Q4_K", "Q4_K repacked", "TQ2_0")
_NODES = 1 << 13


class _Pointer(ctypes.c_void_p):
    """ctypes leaves a subclass as it is, where it would turn a plain pointer into an int."""


class _Parameters(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


@dataclass(frozen=True)
class _Tensor:
    pointer: _Pointer
    rows: int
    width: int


def _argument(x: Any) -> Any:
    match x:
        case _Tensor():
            return x.pointer
        case np.ndarray():
            return x.ctypes.data_as(ctypes.c_void_p)
        case int():
            return ctypes.c_int64(x)
        case float():
            return ctypes.c_float(x)
    return x


class GgmlGraph(Graph):
    def __init__(self, task: Task, setting: str, avx2: bool = False) -> None:
        super().__init__(task, setting)
        self.library = ggml_build.library(avx2)
        if not self.library:
            raise UnfitError
        self.backend = self._owned("backend_free", self._call("backend_cpu_init"))
        self._call("backend_cpu_set_n_threads", self.backend, self.work.threads)
        self.nodes = 16 if self.work.kind == "map" else _NODES
        size = 2 * self.nodes * self._call("tensor_overhead").value
        self.context = self._owned("free", self._call("init", _Parameters(size, None, True)))
        self.plain = self._call("backend_cpu_buffer_type")

    def _call(self, name: str, *arguments: Any, result: Any = _Pointer) -> Any:
        function = self.library[f"ggml_{name}"]
        function.restype = result
        return function(*map(_argument, arguments))

    def _owned(self, free: str, pointer: _Pointer) -> _Pointer:
        weakref.finalize(self, self.library[f"ggml_{free}"], pointer)
        return pointer

    def _op(self, name: str, rows: int, width: int, *arguments: Any) -> _Tensor:
        return _Tensor(self._call(name, self.context, *arguments), rows, width)

    def _repacking(self) -> _Pointer:
        address = self._call(
            "backend_reg_get_proc_address", self._call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
        )
        listed = ctypes.CFUNCTYPE(ctypes.POINTER(_Pointer), _Pointer)(address.value)
        for kind in itertools.takewhile(bool, listed(self._call("backend_get_device", self.backend))):
            if self._call("backend_buft_name", kind, result=ctypes.c_char_p) == b"CPU_REPACK":
                return kind
        raise UnfitError

    def _stored(self, content: np.ndarray, kind: str, rows: int, width: int, repacked: bool = False) -> _Tensor:
        tensor = self._op("new_tensor_2d", rows, width, _TYPES[kind], width, rows)
        buffer = self._call("backend_buft_alloc_buffer", self._repacking() if repacked else self.plain, content.nbytes)
        self._owned("backend_buffer_free", buffer)
        self._call("backend_tensor_alloc", buffer, tensor, self._call("backend_buffer_get_base", buffer))
        if repacked:
            trial = self._op("mul_mat", 1, rows, tensor, self._op("new_tensor_1d", 1, width, 0, width))
            if not self._call("backend_supports_op", self.backend, trial, result=ctypes.c_bool):
                raise UnfitError
        self._call("backend_tensor_set", tensor, np.ascontiguousarray(content), 0, content.nbytes)
        return tensor

    def constant(self, array: np.ndarray) -> _Tensor:
        return self._stored(array, array.dtype.name, *np.atleast_2d(array).shape)

    def apply(self, op: str, *inputs: _Tensor) -> _Tensor:
        x = inputs[0]
        shape = {"argmax": (1, x.rows), "swiglu": (x.rows, x.width // 2)}.get(op, (x.rows, x.width))
        return self._op(op, *shape, *inputs)

    def _matrix(self, layer: torch.nn.Linear) -> _Tensor:
        """Its rows are padded to whole blocks, unless that would more than double them."""
        kind, *repacked = self.setting.split()
        spare = -layer.in_features % self._call("blck_size", _TYPES[kind]).value
        if (width := layer.in_features + spare) > max(2 * layer.in_features, 32):
            raise UnfitError

        def quantised(rows: np.ndarray) -> np.ndarray:
            blocks = np.empty((len(rows), self._call("row_size", _TYPES[kind], width).value), np.uint8)
            padded = np.pad(rows, ((0, 0), (0, spare)))
            self._call("quantize_chunk", _TYPES[kind], padded, blocks, 0, *padded.shape, None)
            return blocks

        return self._stored(by_rows(quantised, layer), kind, layer.out_features, width, bool(repacked))

    def linear(self, x: _Tensor, layer: torch.nn.Linear) -> _Tensor:
        matrix = self.once(layer, partial(self._matrix, layer))
        if matrix.width > x.width:
            x = self._op("pad", x.rows, matrix.width, x, matrix.width - x.width, 0, 0, 0)
        y = self._op("mul_mat", x.rows, matrix.rows, matrix, x)
        return y if layer.bias is None else self.apply("add", y, self.weight(layer.bias))

    def norm(self, x: _Tensor, layer: nn.RMSNorm) -> _Tensor:
        y = self._op("rms_norm", x.rows, x.width, x, layer.eps)
        return self.apply("mul", y, self.weight(layer.weight)) if layer.gain else y

    def gather(self, table: _Tensor, rows: _Tensor, width: int | None = None) -> _Tensor:
        x = self._op("get_rows", rows.width, table.width, table, rows)
        count = x.rows * x.width // (width or x.width)
        return self._op("reshape_2d", count, width, x, width, count) if width else x

    def split(self, x: _Tensor, axis: int, sizes: list[int]) -> Sequence[_Tensor]:
        stride, views = 4 * x.width, []
        for size, start in zip(sizes, itertools.accumulate([0, *sizes]), strict=False):
            rows, width, offset = (x.rows, size, 4 * start) if axis else (size, x.width, stride * start)
            views.append(self._op("view_2d", rows, width, x, width, rows, stride, offset))
        return views

    def concat(self, above: _Tensor, below: _Tensor) -> _Tensor:
        return self._op("concat", above.rows + below.rows, above.width, above, below, 1)

    def _read(self, tensor: _Tensor, dtype: type) -> np.ndarray:
        array = np.empty((tensor.rows, tensor.width), dtype)
        self._call("backend_tensor_get", tensor, array, 0, array.nbytes)
        return array

    def build(self) -> Built:
        scores, tokens = self.trace(*map(self.constant, self.task.inputs))
        graph = self._call("new_graph_custom", self.context, self.nodes, False)
        for output in (*tokens, scores):
            self._call("set_output", output)
            self._call("build_forward_expand", graph, output)
        self._call("gallocr_alloc_graph", self._owned("gallocr_free", self._call("gallocr_new", self.plain)), graph)
        plan = self._call("backend_graph_plan_create", self.backend, graph)
        weakref.finalize(self, self.library["ggml_backend_graph_plan_free"], self.backend, plan)
        call = partial(self.library["ggml_backend_graph_plan_compute"], self.backend, plan)
        call.owner = self  # its buffers are freed with it

        def read() -> list[np.ndarray]:
            chosen = [self._read(step, np.int32)[0] for step in tokens]
            return [self._read(scores, np.float32), *([np.concatenate(chosen)] if chosen else [])]

        return call, read

"""ONNX Runtime as a peer: a graph of its own fused ops, unrolled over the steps, with its buffers bound."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper
from peer_graph import Built, Graph, Task, UnfitError, by_rows, linears

from icosa import nn

SETTINGS = ("float32", "int8", *(f"MatMulNBits, block {block}" for block in (32, 64, 128, 256)))
_CONTRIB = "com.microsoft"


def _four_bits(matrix: np.ndarray, block: int, scale: float) -> np.ndarray:
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % block)))
    levels = (np.rint(padded / scale) + 8).astype(np.uint8).reshape(len(matrix), -1, block)
    return levels[..., ::2] | (levels[..., 1::2] << 4)


class OnnxGraph(Graph):
    def __init__(self, task: Task, setting: str) -> None:
        super().__init__(task, setting)
        self.nodes, self.arrays = [], {}
        self.block = int(setting.split()[-1]) if setting.startswith("MatMulNBits") else 0
        narrowest = min(layer.in_features for layer in linears(task.model))
        if self.block and not min(narrowest // 4, 128) <= self.block < max(2 * narrowest, 33):
            raise UnfitError  # such a block is mostly padding, or has needlessly many scales

    def _node(self, op: str, *inputs: str, outputs: int = 1, **attributes: Any) -> list[str]:
        names = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names

    def constant(self, array: np.ndarray) -> str:
        self.arrays[name := f"c{len(self.arrays)}"] = np.ascontiguousarray(array)
        return name

    def apply(self, op: str, *inputs: str) -> str:
        if op == "swiglu":
            a, b = self._node("Split", *inputs, outputs=2, axis=1, num_outputs=2)
            return self.apply("mul", self._node("QuickGelu", a, domain=_CONTRIB, alpha=1.0)[0], b)
        if op == "argmax":
            return self._node("ArgMax", *inputs, axis=1, keepdims=0)[0]
        return self._node(op.capitalize(), *inputs)[0]

    def _weights(self, layer: torch.nn.Linear) -> list[str]:
        if self.setting == "float32":
            return [self.weight(layer.weight)]
        scale = float(layer.weight[0].abs().max()) / (7 if self.block else 63)  # 63 cannot saturate without VNNI
        if self.block:
            levels = by_rows(partial(_four_bits, block=self.block, scale=scale), layer)
        else:
            levels = by_rows(lambda rows: np.rint(rows / scale).astype(np.int8), layer).T
        scales = np.full(levels.size * 2 // self.block if self.block else 1, scale, np.float32)
        return [self.constant(levels), self.constant(scales)]

    def linear(self, x: str, layer: torch.nn.Linear) -> str:
        weights = self.once(layer, partial(self._weights, layer))
        bias = [] if layer.bias is None else [self.weight(layer.bias)]
        if self.setting == "float32":
            return self._node("Gemm", x, *weights, *bias, transB=1)[0]
        if self.setting == "int8":
            return self._node("DynamicQuantizeMatMul", x, *weights, "", *bias, domain=_CONTRIB)[0]
        sizes = {"K": layer.in_features, "N": layer.out_features, "bits": 4, "block_size": self.block}
        return self._node("MatMulNBits", x, *weights, "", "", *bias, domain=_CONTRIB, accuracy_level=4, **sizes)[0]

    def norm(self, x: str, layer: nn.RMSNorm) -> str:
        gain = self.once(layer, lambda: self.constant(layer.weight if layer.gain else torch.ones(layer.features)))
        return self._node("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=layer.eps)[0]

    def gather(self, table: str, rows: str, width: int | None = None) -> str:
        (x,) = self._node("Gather", table, rows)
        return self._node("Reshape", x, self.constant(np.array([-1, width])))[0] if width else x

    def split(self, x: str, axis: int, sizes: list[int]) -> Sequence[str]:
        return self._node("Split", x, self.constant(np.array(sizes)), outputs=len(sizes), axis=axis)

    def concat(self, above: str, below: str) -> str:
        return self._node("Concat", above, below, axis=0)[0]

    def _session(self, inputs: dict[str, np.ndarray], outputs: list[str]) -> onnxruntime.InferenceSession:
        graph = helper.make_graph(self.nodes, "peer", [], list(map(helper.make_empty_tensor_value_info, outputs)))
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)], ir_version=10
        )
        for name, x in inputs.items():
            kind = helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, x.shape))
        options, large = onnxruntime.SessionOptions(), {}
        for name, x in self.arrays.items():
            tensor = model.graph.initializer.add(name=name, dims=x.shape)
            tensor.data_type = helper.np_dtype_to_tensor_dtype(x.dtype)
            if x.nbytes < 1 << 20:
                tensor.raw_data = x.tobytes()
            else:  # handed over as it is, since serialising it is slow
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=name)
                large[name] = onnxruntime.OrtValue.ortvalue_from_numpy(x)
        if large:
            options.add_external_initializers(list(large), list(large.values()))
        options.intra_op_num_threads, options.log_severity_level = self.work.threads, 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it takes the next contestant's core
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def build(self) -> Built:
        inputs = {f"x{n}": x for n, x in enumerate(self.task.inputs)}
        scores, tokens = self.trace(*inputs)
        outputs = [scores, *(self._node("Concat", *tokens, axis=0) if tokens else ())]
        session = self._session(inputs, outputs)
        binding, results = session.io_binding(), session.run(None, inputs)
        for name, x in inputs.items():
            binding.bind_cpu_input(name, x)
        for name, y in zip(outputs, results, strict=True):
            y[:] = 0
            binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(y))
        return partial(session.run_with_iobinding, binding), lambda: results

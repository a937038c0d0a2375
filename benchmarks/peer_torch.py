"""PyTorch as a peer: eager, or compiled ahead of time by AOTInductor, unrolled over the steps."""

import hashlib
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import peer_graph
import torch
from peer_graph import Built, Graph, UnfitError, map_weights
from timing import BUILD, Call
from torch import Tensor
from torch.nn import functional

from icosa import nn

SETTINGS = ("eager float32", "eager int8", "compiled float32")
_LARGEST_COMPILED = 1 << 22  # weights; beyond this, float32 waits on memory however it is compiled
_OPTIONS = {"aot_inductor.allow_stack_allocation": True, "assert_indirect_indexing": False, "compile_threads": 1}


class _Module(torch.nn.Module):
    def __init__(self, graph: TorchGraph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.graph.outputs(*inputs)


class TorchGraph(Graph):
    def constant(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.copy())

    def apply(self, op: str, *inputs: Tensor) -> Tensor:
        if op == "swiglu":
            a, b = inputs[0].chunk(2, 1)
            return functional.silu(a) * b
        return inputs[0].argmax(1) if op == "argmax" else getattr(torch, op)(*inputs)

    def _packed(self, layer: torch.nn.Linear) -> object:
        levels = torch.quantize_per_tensor(layer.weight, float(layer.weight[0].abs().max()) / 63, 0, torch.qint8)
        return torch.ops.quantized.linear_prepack(levels, layer.bias)

    def linear(self, x: Tensor, layer: torch.nn.Linear) -> Tensor:
        if self.setting == "eager int8":
            return torch.ops.quantized.linear_dynamic(x, self.once(layer, partial(self._packed, layer)))
        weight, bias = self.weight(layer.weight), None if layer.bias is None else self.weight(layer.bias)
        if self.setting.startswith("eager") or len(x) > 1:
            return functional.linear(x, weight, bias)
        # As a sum, the product joins the rest of the step in one generated kernel, with no call to a library.
        y = (x.T * self.once(layer, weight.T.contiguous)).sum(0, keepdim=True)
        return y if bias is None else y + bias

    def norm(self, x: Tensor, layer: nn.RMSNorm) -> Tensor:
        return functional.rms_norm(x, (layer.features,), self.weight(layer.weight) if layer.gain else None, layer.eps)

    def gather(self, table: Tensor, rows: Tensor, width: int | None = None) -> Tensor:
        return functional.embedding(rows, table).view(-1, width or table.shape[1])

    def split(self, x: Tensor, axis: int, sizes: list[int]) -> Sequence[Tensor]:
        return x.split(sizes, axis)

    def concat(self, above: Tensor, below: Tensor) -> Tensor:
        return torch.cat([above, below])

    def outputs(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        scores, tokens = self.trace(*inputs)
        return (scores, torch.cat(tokens)) if tokens else (scores,)

    def _compiled(self, inputs: list[Tensor]) -> Call:
        if self.work.kind == "map" or map_weights(self.task.model) > _LARGEST_COMPILED:
            raise UnfitError
        sources = [Path(file).read_text() for file in (__file__, peer_graph.__file__)]
        key = repr((self.task.model, self.work, self.setting, torch.__version__, sources))
        path = BUILD / "torch" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.pt2"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self.outputs(*inputs)  # makes the constants, outside the trace
            program = torch.export.export(_Module(self), tuple(inputs))
            options = _OPTIONS | {"cpp.threads": self.work.threads}
            try:
                torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)
            except RuntimeError as error:
                print(f"Compiled PyTorch is missing from this run: {str(error)[:300]}", file=sys.stderr)
                raise UnfitError from error
        return partial(torch._inductor.aoti_load_package(str(path), run_single_threaded=True).loader.run, inputs)

    def build(self) -> Built:
        torch.set_num_threads(self.work.threads)
        inputs = list(map(torch.from_numpy, self.task.inputs))
        call = partial(self.outputs, *inputs) if self.setting.startswith("eager") else self._compiled(inputs)
        return call, lambda: [y.numpy() for y in call()]

"""The example, one stream on one core, against its dense control in ONNX Runtime. All decode greedily.

The control's speed does not depend on its weights, so it is built untrained.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from timing import ort_session, race, report, use_one_core

import icosa
from icosa import nn
from icosa.backends.targets import host_targets

EXAMPLE = Path(__file__).parents[1] / "examples" / "bytelm"
sys.path.insert(0, str(EXAMPLE))
import model as models  # noqa: E402

TOKENS = 2000


class Greedy(torch.nn.Module):
    """Token in, token out. Greedy decoding does not need the control's softmax, so it is left off."""

    def __init__(self, control: nn.Sequential) -> None:
        super().__init__()
        self.step = nn.Step(nn.Sequential(*list(control)[:-1]))

    def forward(self, token: torch.Tensor, *states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        scores, *following = self.step(token, *states)
        return scores.argmax(-1), *following


def export(width: int, depth: int, opset: int) -> onnx.ModelProto:
    module = Greedy(models.control(width, depth)).eval()
    example = (torch.zeros(1, dtype=torch.int64), *module.step.zero_states(1))
    return torch.onnx.export(module, example, opset_version=opset, verbose=False).model_proto


def quantised(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    del model.graph.value_info[:]
    quantize_dynamic(model, folder / "int8.onnx", ["MatMul", "Gemm"], weight_type=QuantType.QInt8)
    return onnx.load(folder / "int8.onnx")


def zeros(model: onnx.ModelProto) -> list[np.ndarray]:
    types = [value.type.tensor_type for value in model.graph.input]
    return [np.zeros([d.dim_value for d in t.shape.dim], helper.tensor_dtype_to_np_dtype(t.elem_type)) for t in types]


def bound_buffers(model: onnx.ModelProto) -> Callable[[], None]:
    """One call a token, with two sets of buffers that swap roles, so that nothing is copied or allocated."""
    session = ort_session(model)
    buffers = [[onnxruntime.OrtValue.ortvalue_from_numpy(x) for x in zeros(model)] for _ in range(2)]
    bindings = [session.io_binding() for _ in range(2)]
    for binding, reads, writes in zip(bindings, buffers, buffers[::-1], strict=True):
        for source, result, read, write in zip(model.graph.input, model.graph.output, reads, writes, strict=True):
            binding.bind_ortvalue_input(source.name, read)
            binding.bind_ortvalue_output(result.name, write)

    def generate() -> None:
        for token in range(TOKENS):
            session.run_with_iobinding(bindings[token & 1])

    return generate


def graph_loop(model: onnx.ModelProto) -> Callable[[], object]:
    """The token loop as an ONNX Loop, so that Python is not entered between tokens."""
    step, scalar = model.graph, partial(helper.make_tensor_value_info, shape=[])
    count, again, still = scalar("i", 7), scalar("again", 9), scalar("still", 9)
    nodes = [*step.node, helper.make_node("Identity", ["again"], ["still"])]
    body = helper.make_graph(nodes, "step", [count, again, *step.input], [still, *step.output], step.initializer)
    first, last = (
        [helper.make_value_info(f"{side}_{x.name}", x.type) for x in step.input] for side in ("first", "last")
    )
    loop = helper.make_node("Loop", ["tokens", "", *(x.name for x in first)], [x.name for x in last], body=body)
    graph = helper.make_graph([loop], "generate", [scalar("tokens", 7), *first], last)
    session = ort_session(helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version))
    feeds = {"tokens": np.array(TOKENS), **{x.name: array for x, array in zip(first, zeros(model), strict=True)}}
    return partial(session.run, None, feeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path, help="the compiled example")
    parser.add_argument("--width", type=int, default=80, help="of the control")
    parser.add_argument("--depth", type=int, default=3, help="of the control")
    arguments = parser.parse_args()
    use_one_core()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    contestants: dict[str, Callable[[], object]] = {}
    for target in host_targets()[:2]:
        session = icosa.load(arguments.artifact, target=target.name)
        contestants[f"icosa {target.name}"] = partial(session.generate, "\n", TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        for opset in (20, 23):  # 23 has RMSNormalization; 20 leaves the norm for ONNX Runtime to fuse
            model = export(arguments.width, arguments.depth, opset)
            for precision, variant in (("float32", model), ("int8", quantised(model.__deepcopy__(), Path(folder)))):
                for driver in (bound_buffers, graph_loop):
                    name = f"ONNX Runtime {precision}, opset {opset}, {driver.__name__.replace('_', ' ')}"
                    contestants[name] = driver(variant)
    title = f"One token, against a control of width {arguments.width} and depth {arguments.depth} (equal quality)"
    report(title, race(contestants, TOKENS))


if __name__ == "__main__":
    main()

"""A quarter-routed quaternion map against a dense 4-bit map of equal shape, one row a call, through Python.

Equal shape is not equal quality: the routed map has a sixteenth of the dense one's parameters.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from timing import ort_session, race, report, use_one_core

import icosa
from icosa import nn
from icosa.backends.targets import host_targets

CALLS = 200


def repeated(call: Callable[[], object]) -> Callable[[], None]:
    def work() -> None:
        for _ in range(CALLS):
            call()

    return work


def matmul_nbits(x: np.ndarray, outputs: int, block: int) -> Callable[[], object]:
    """At accuracy level 4, which quantises the input to int8, with its buffers bound."""
    rng, inputs = np.random.default_rng(0), x.shape[1]
    weights = rng.integers(0, 256, (outputs, inputs // block, block // 2), np.uint8)
    scales = rng.random(outputs * inputs // block, np.float32)
    sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": block, "accuracy_level": 4}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)],
        "map",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (1, outputs))],
        [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(scales, "s")],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    session = ort_session(helper.make_model(graph, opset_imports=opsets, ir_version=10))
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_shape_and_type((1, outputs), np.float32))
    return partial(session.run_with_iobinding, binding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["1024x1024", "4096x4096", "4096x14336"], help="INPUTSxOUTPUTS")
    use_one_core()
    for shape in parser.parse_args().shapes:
        inputs, outputs = map(int, shape.split("x"))
        x = np.random.default_rng(1).normal(size=(1, inputs)).astype(np.float32)
        calls: dict[str, Callable[[], object]] = {}
        with tempfile.TemporaryDirectory() as folder:
            for route, layer in (("static", nn.RoutedLinear), ("top-k", nn.TopKLinear)):
                icosa.compile(layer(inputs, outputs), artifact := Path(folder, f"{route}.icosa"), policy="integer")
                for target in host_targets()[: 2 if route == "static" else 1]:
                    calls[f"icosa {target.name}, {route}"] = partial(
                        icosa.load(artifact, target=target.name).run, {"x": x}
                    )
        for block in (128, 256):
            calls[f"ONNX Runtime MatMulNBits, block {block}"] = matmul_nbits(x, outputs, block)
        times = race({name: repeated(call) for name, call in calls.items()}, CALLS)
        report(f"One row through {inputs} x {outputs}, again and again (equal shape)", times)


if __name__ == "__main__":
    main()

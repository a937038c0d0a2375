"""Small models for tests, and the checks that they share."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

import icosa
from icosa.backends.codegen.code import integer_type
from icosa.backends.targets import host_targets

ROOT = Path(__file__).parents[2]


class Graph:
    """Builds ONNX by hand: `g.Relu(g.input("x", 8))`. Arrays and numbers become initialisers."""

    def __init__(self, opset=20):
        self.opset, self.nodes, self.inputs, self.weights = opset, [], [], []
        self.count = 0  # of nodes that have moved into subgraphs

    def input(self, name, *shape, dtype=np.float32, batch="n"):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, [batch, *shape]))
        return name

    def operand(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op):
        def node(*operands, results=1, domain=None, **attributes):
            names = [f"{op.lower()}{len(self.nodes) + self.count}_{i}" for i in range(results)]
            self.nodes.append(
                helper.make_node(op, list(map(self.operand, operands)), names, domain=domain, **attributes)
            )
            return names if results > 1 else names[0]

        return node

    def save(self, path, y=None, **outputs):
        outputs = {"y": y, **outputs} if y else outputs
        nodes = self.nodes + [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        graph = helper.make_graph(nodes, "g", self.inputs, [onnx.ValueInfoProto(name=x) for x in outputs], self.weights)
        opsets = [
            helper.make_opsetid("", self.opset),
            helper.make_opsetid("custom", 1),
            helper.make_opsetid("com.microsoft", 1),
        ]
        onnx.save(
            onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=10)), path
        )
        return path


class Module(torch.nn.Module):
    """`Module(lambda m, x: x @ m.w, w=array)`."""

    def __init__(self, function, **weights):
        super().__init__()
        self.function = function
        for name, value in weights.items():
            setattr(self, name, value if isinstance(value, torch.nn.Module) else torch.nn.Parameter(value))

    def forward(self, x):
        return self.function(self, x)


def expanded(blocks):
    """The real matrix `[4 in, 4 out]` of left products with `blocks [out, in, 4]`, from the textbook formula."""
    w, x, y, z = np.moveaxis(blocks, -1, 0)
    rows = np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
    return rows.transpose(3, 1, 2, 0).reshape(4 * blocks.shape[1], -1)


def run_onnx(path, feeds):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds), strict=True))


def relative_error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def completed(draft, reviewer, reviewed):
    """A draft sheet by A with every field filled in."""
    edits = {'author = ""': 'author = "A"', '\nsha256 = ""': f'\nsha256 = "{reviewed}"', '""': f'"{reviewer}"'}
    for old, new in (edits | {"[]": "[1]", "noise_band = 0.0": "noise_band = 0.01"}).items():
        draft = draft.replace(old, new)
    return draft


def library_call(a, b):
    """For planting in emitted code."""
    return a + b + a.code.call("helper", integer_type(32), b.lane(0))


def broken_rules(report):
    return sorted({finding.rule for finding in report.findings})


def sessions(artifact):
    """The reference, then every CPU path that this machine has, then CUDA."""
    cpus = [icosa.load(artifact, target=target.name) for target in host_targets()]
    return [icosa.load(artifact, "reference"), *cpus, icosa.load(artifact, "cuda")]


def assert_backends_agree(artifact, feeds):
    expected, *others = (session.run(feeds, raw=True) for session in sessions(artifact))
    for found in others:
        assert found.keys() == expected.keys()
        for name, integers in expected.items():
            assert integers.dtype == np.int32
            np.testing.assert_array_equal(found[name], integers, name)


def served(path, model, *example, policy="integer", **options):
    """Compiles with no data, and gives the artifact's path."""
    icosa.compile(model, path, example or None, policy=policy, **options)
    return path

"""Served programs built by hand, and the check that their ONNX exports give the reference's integers."""

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from icosa.backends.exporters.onnx_audit import audit_onnx
from icosa.backends.exporters.onnx_model import to_onnx
from icosa.ir.artifact.container import Artifact
from icosa.ir.graph import Program, evaluate, placeholder
from icosa.ir.types import I32, Type
from icosa.ir.verify import SERVED, verify_served

LEVELS = list(onnxruntime.GraphOptimizationLevel.__members__.values())
NEITHER_OR_ALL = [LEVELS[0], LEVELS[-1]]


def start(content, level=LEVELS[-1]):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = level, 1
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run(session, feeds):
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds), strict=True))


def checked(artifact):
    content = to_onnx(artifact)
    onnx.checker.check_model(content, full_check=True)
    assert not audit_onnx(content).violations
    return content


def served(inputs, outputs):
    verify_served(program := Program(SERVED, tuple(inputs), outputs))
    return Artifact(program, {})


def integers(name, shape, low, high):
    return placeholder(name, Type(I32, shape), (low, high))


def draw(rng, bounds, shape):
    """Of every size, with both ends of the range and many ties."""
    values = rng.integers(*bounds, shape, endpoint=True) >> rng.integers(0, 31, shape) * rng.integers(0, 2, shape)
    return np.where(rng.random(shape) < 0.2, rng.choice(bounds, shape), values).clip(*bounds)


def assert_exact(artifact, rng, levels=LEVELS, by_specification=False):
    content, program = checked(artifact), artifact.program
    runners = [start(content, level) for level in levels] + [ReferenceEvaluator(content)] * by_specification
    for batch in (1, 5):
        given = {x: draw(rng, x.bounds, (batch, *x.shape)) for x in program.inputs}
        values = evaluate(program.nodes, given)
        shapes = {x.name: x.shape[1:] for x in (*runners[0].get_inputs(), *runners[0].get_outputs())}
        feeds = {x.name: value.astype(np.int32).reshape(batch, *shapes[x.name]) for x, value in given.items()}
        for runner in runners:
            for (name, node), found in zip(program.outputs.items(), runner.run(None, feeds), strict=True):
                expected = np.broadcast_to(values[node], (batch, *node.shape)).reshape(batch, *shapes[name])
                np.testing.assert_array_equal(found, expected.astype(np.int32), f"{node.op} {name}", strict=True)

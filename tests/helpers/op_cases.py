"""One ONNX op on given inputs, taken through the compiler and compared with the outputs that it should give."""

import itertools
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests

import icosa
from icosa.frontend.source import Source
from icosa.ir.artifact.container import Artifact
from icosa.ir.graph import evaluate
from icosa.pipeline import Pipeline
from icosa.rules.policy_file import load_policy

LEFT_OUT = (
    # It counts taps beyond the padding, which ONNX Runtime and the other cases do not.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_dynamicquantizelinear",  # -2.5 / (5 / 255) is a tie, which the last bit of the scale decides
    "test_log1p_near_negative_one_float64",  # the input is -1 in float32
    "test_sce_small_loss",  # log(1 + 3e-8), for which ONNX Runtime gives 0
)
_LAWFUL, _INTEGER = load_policy(), load_policy("integer")


def _is_plain(x):
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fiub" and x.dtype.isbuiltin and x.size


def matches(found, expected):
    expected = np.asarray(expected)
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    # The expected values are float32's or float16's, so one that cancelled is known only relative to the others.
    step, finite = max(np.finfo(expected.dtype).eps, 2.0**-21), abs(expected[np.isfinite(expected)])
    close = np.isclose(found, expected.astype(float), max(1e-3, 2 * step), step * float(finite.max(initial=0)))
    return (close | np.isnan(expected)).all()


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    outputs: list
    about: tuple = ()  # the domain and name of each op that it tests, unless it has only one node

    @property
    def subjects(self):
        nodes = self.model.graph.node
        return self.about or tuple((node.domain, node.op_type) for node in nodes if len(nodes) == 1)

    @property
    def is_servable(self):
        """Whether all its tensors are of types that serving has, none is empty, and no input is NaN."""
        is_plain = all(map(_is_plain, itertools.chain(self.inputs.values(), self.outputs)))
        has_numbers = bool(self.inputs) and is_plain and not any(np.isnan(x).any() for x in self.inputs.values())
        return has_numbers and not self.name.startswith(LEFT_OUT)

    @cached_property
    def pipeline(self):
        shapes = {name: np.shape(x) for name, x in self.inputs.items()} if self.is_servable else None
        return Pipeline(Source("m.onnx", self.model), shapes)

    @cached_property
    def findings(self):
        return list(self.pipeline.findings(_LAWFUL))

    @property
    def refusals(self):
        """The findings that stop it from compiling under any policy."""
        return [finding for finding in self.findings if finding.rule in _INTEGER.severities]

    def with_constants(self, names):
        """The same case, with these inputs as weights."""
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(self.inputs[x]), x) for x in names)
        kept = [x for x in model.graph.input if x.name not in names]
        del model.graph.input[:]
        model.graph.input.extend(kept)
        return replace(self, model=model, inputs={x.name: self.inputs[x.name] for x in kept})

    def with_fixed_parameters(self):
        """The same case, with its axes, shapes and scales as constants, as they are in real models."""
        others = list(self.inputs.items())[1:]
        names = [name for name, x in others if x.dtype.kind != "f" or x.size == 1 or name in ("scales", "roi")]
        return self.with_constants(names)

    def compilable(self):
        """The case itself if lint lets it through, and otherwise its form with fixed parameters."""
        return self.with_fixed_parameters() if self.refusals else self

    @cached_property
    def program(self):
        return self.pipeline.lowered(self.pipeline.snaps()).program

    def imported(self):
        """The float program's outputs, in order."""
        return self.evaluated(self.pipeline.imported)

    def evaluated(self, program):
        given = {x: np.asarray(self.inputs[x.name], "f" if x.dtype == "f32" else "q")[None] for x in program.inputs}
        values = evaluate(program.nodes, given)
        return [values[x][0] for x in program.outputs.values()]

    def served(self, backend="reference", target=None):
        """The served program's outputs, in order."""
        session = icosa.Session(Artifact(self.program, {}), backend, target=target)
        calls = {name: np.asarray(self.inputs[name])[None, None] for name in session.interface.inputs}
        found = session.advance(calls, 1, 1)
        return [found[name][0, 0] for name in self.pipeline.imported.outputs]

    def is_matched_by(self, outputs):
        return all(matches(found, expected) for found, expected in zip(outputs, self.outputs, strict=True))


def node_cases():
    """Yields ONNX's own node tests. Each is a new object, so that its compiled forms are freed with it."""
    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    for test in tests:
        inputs, outputs = test.data_sets[0]
        names = (x.name for x in test.model.graph.input)
        yield Case(test.name, test.model, dict(zip(names, inputs, strict=True)), list(outputs))


def run_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, inputs)

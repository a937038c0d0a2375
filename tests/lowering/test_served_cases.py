"""ONNX's own node tests, through the lowering and the machine code."""

import itertools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import icosa
from icosa.backends.targets import host_targets
from icosa.frontend.source import Source
from icosa.geometry.icosian.snap import Snap
from icosa.ir.artifact.container import Artifact
from icosa.pipeline import Pipeline
from icosa.rules.policy_file import load_policy

PARTS = 32
ILL_CONDITIONED = (
    "test_dynamicquantizelinear",  # -2.5 / (5 / 255) is a tie, which the last bit of the scale decides
    "test_log1p_near_negative_one_float64",  # the input is -1 in float32
    "test_sce_small_loss",  # log(1 + 3e-8), for which ONNX Runtime gives 0
)
# Served integers have 31 bits with their sign, and an input that indexes a table starts at 0. These say so.
CLEAR_REFUSALS = re.compile("may overflow 32 bits|takes whole numbers from")


def _is_plain(x):
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fiub" and x.dtype.isbuiltin and x.size


def _with_constants(model, given):
    """The model with its integer inputs after the first as constants, as axes and shapes are in real models."""
    fixed = {name: x for name, x in list(given.items())[1:] if x.dtype.kind != "f" or x.size == 1}
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in fixed.items())
    kept = [x for x in model.graph.input if x.name not in fixed]
    del model.graph.input[:]
    model.graph.input.extend(kept)
    return model


def _pipeline(case, given):
    """For the first form of the case that lint lets through."""
    policy = load_policy("integer")
    for model in (case.model, _with_constants(case.model, given)):
        pipeline = Pipeline(Source("m.onnx", model), {name: x.shape for name, x in given.items()})
        if not any(finding.rule in policy.severities for finding in pipeline.findings(policy)):
            return pipeline
    return None


def _without_locations(program):
    """Many cases differ only in those, and then share their machine code through the cache."""
    artifact = Artifact(program, {})
    vars(artifact)["text"] = re.sub("  loc.*", "", artifact.text)
    return artifact


def _matches(found, expected):
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    # The expected values are float32's or float16's, so one that cancelled is known only relative to the others.
    step, finite = max(np.finfo(expected.dtype).eps, 2.0**-21), abs(expected[np.isfinite(expected)])
    close = np.isclose(found, expected.astype(float), max(1e-3, 2 * step), step * float(finite.max(initial=0)))
    return (close | np.isnan(expected)).all()


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = [case for case in load_model_tests(kind="node") if not case.name.startswith(ILL_CONDITIONED)]
    return [case for case in found if all(map(_is_plain, itertools.chain(*case.data_sets[0])))]


@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_that_compiles_is_served_as_onnx_says(cases, part):
    """Vector code takes LLVM several times as long to build, so only the first part is run in it."""
    wrong, checked, refused, target = [], 0, 0, host_targets()[-1 if part else 0].name
    for case in cases[part::PARTS]:
        inputs, outputs = ([np.asarray(x) for x in side] for side in case.data_sets[0])
        given = {x.name: value for x, value in zip(case.model.graph.input, inputs, strict=True)}
        if not inputs or any(np.isnan(x).any() for x in inputs) or not (pipeline := _pipeline(case, given)):
            continue
        try:
            session = icosa.Session(_without_locations(pipeline.lowered(pipeline.snaps(Snap())).program), target=target)
            found = session.advance({name: given[name][None, None] for name in session.interface.inputs}, 1, 1)
        except icosa.IcosaError as error:
            refused += 1
            wrong += [] if CLEAR_REFUSALS.search(str(error)) else [f"{case.name}: {error}"]
            continue
        checked += 1
        for name, expected in zip(pipeline.imported.outputs, outputs, strict=True):
            if found[name].shape[2:] != expected.shape or not _matches(found[name][0, 0], expected):
                wrong.append(case.name)
    assert not wrong, ", ".join(wrong)
    assert checked > 30
    assert refused < 5

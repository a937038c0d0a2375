"""ONNX's own node tests: every one lints, and those that import are computed as ONNX says."""

import re
import warnings

import numpy as np
import pytest
from onnx.backend.test.loader import load_model_tests

from icosa.frontend.source import Source
from icosa.ir.graph import evaluate
from icosa.pipeline import Pipeline
from icosa.rules.policy_file import load_policy

NORMALISES = re.compile(r"softmax|_sce_|(?<!linear_)attention|log_sum_exp|logcumsumexp")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [(case, Pipeline(Source("m.onnx", case.model))) for case in load_model_tests(kind="node")]


def test_every_case_lints_with_nothing_unverified_and_softmax_exactly_where_it_is(cases):
    policy, wrong = load_policy(), []
    for case, pipeline in cases:
        rules = {finding.rule for finding in pipeline.findings(policy)}
        if "unverified" in rules or ("softmax" in rules) != bool(NORMALISES.search(case.name)):
            wrong.append(case.name)
    assert len(cases) > 2000
    assert not wrong, " ".join(wrong)


def test_imported_cases_give_the_expected_outputs(cases):
    wrong, checked = [], 0
    for case, pipeline in cases:
        program, (inputs, outputs) = pipeline.imported, case.data_sets[0]
        ordinary = all(
            isinstance(x, np.ndarray | np.generic)
            and x.dtype in (np.float32, np.int64, np.int32, np.int8, np.uint8, bool)
            for x in (*inputs, *outputs)
        )
        if (
            not ordinary
            or any(node.op == "opaque" or not node.size for node in program.nodes)
            or not all(np.isfinite(x).all() for x in (*inputs, *outputs))
        ):
            continue
        if any(np.shape(x) != node.shape for node, x in zip(program.inputs, inputs, strict=True)):
            continue
        checked += 1
        given = {
            node: np.asarray(x, np.float32 if x.dtype == np.float32 else np.int64)[None]
            for node, x in zip(program.inputs, inputs, strict=True)
        }
        for stage in (program, pipeline.recognised):
            values = evaluate(stage.nodes, given)
            for node, expected in zip(stage.outputs.values(), outputs, strict=True):
                found = values[node][0]
                if found.shape != np.shape(expected) or not np.allclose(found, expected, rtol=2e-3, atol=1e-4):
                    wrong.append(f"{case.name} after {stage.stage}")
    assert checked > 700
    assert not wrong, ", ".join(wrong)

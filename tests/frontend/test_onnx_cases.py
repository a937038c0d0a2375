"""ONNX's own node tests: every one lints, and those that import or compile are computed as ONNX says."""

import re
from collections import Counter
from functools import cache

import numpy as np
from op_cases import node_cases
from ops_page import FIRST_OPSET, FULL, NONE
from support import ROOT

import icosa
from icosa.backends.targets import host_targets, planned
from icosa.frontend.converters import CONVERTERS

NORMALISES = re.compile(r"softmax|_sce_|(?<!linear_)attention|log_sum_exp|logcumsumexp")
# Served integers have 31 bits with their sign, and an input that indexes a table starts at 0. These say so.
CLEAR_REFUSALS = re.compile("may overflow 32 bits|does not fit 32 bits|takes whole numbers from")
IMPORTED_TYPES = (np.float32, np.int64, np.int32, np.int8, np.uint8, bool)


@cache
def listed_under(heading):
    """The words in one section of the page of ops."""
    section = (ROOT / "docs" / "ops.md").read_text().partition(f"## {heading}\n")[2].partition("##")[0]
    return set(re.findall(r"\w+", section))


def _distinct_cases():
    """Leaves out the expanded twin of a case whose op has no converter, since icosa expands that op in the same way."""
    expanded_here = set()
    for case in node_cases():
        if case.model.graph.node[0].op_type not in CONVERTERS:
            expanded_here.add(case.name)
        if "_expanded" not in case.name or case.name.partition("_expanded")[0] not in expanded_here:
            yield case


def _view_kind(view):
    if view.only_place is not None:
        return "one element"
    if view.start is not None:
        return "in order"
    return "listed" if isinstance(view.places, np.ndarray) else "strided"


def _kinds_of_code(program, target):
    """What the emitter branches on: each vector's class and op, and how it reads each operand."""
    vectors = (x for step in planned(program, target).schedule.steps for x in (step.vector, *step.fused))
    return {(type(x), getattr(x, "op", ""), *map(_view_kind, x.operands)) for x in vectors}


def _length(case):
    return len(case.program.nodes)


class Checker:
    """Checks each stage of a case, and keeps what was `wrong` and how many cases each stage `checked`."""

    def __init__(self):
        self.wrong, self.checked = [], Counter()
        self.smallest = {}  # for each kind of code, the case with the shortest program that has it

    def note(self, case, stage, is_right):
        self.checked[stage] += 1
        if not is_right:
            self.wrong.append(f"{case.name} ({stage})")

    def lint(self, case):
        rules = {finding.rule for finding in case.findings}
        has_softmax = bool(NORMALISES.search(case.name))
        self.note(case, "lint", "unverified" not in rules and ("softmax" in rules) == has_softmax)

    def float_program(self, case):
        program, arrays = case.pipeline.imported, [*case.inputs.values(), *case.outputs]
        if not case.is_servable or not all(x.dtype in IMPORTED_TYPES and np.isfinite(x).all() for x in arrays):
            return
        if any(node.op == "opaque" or not node.size for node in program.nodes):
            return
        for stage in (program, case.pipeline.recognised):
            pairs = zip(case.evaluated(stage), case.outputs, strict=True)
            self.note(case, stage.stage, all(a.shape == b.shape and np.allclose(a, b, 2e-3, 1e-4) for a, b in pairs))

    def page(self, case):
        """The page of ops must not promise what is refused, nor deny what compiles."""
        if any(not entry.domain and entry.version < FIRST_OPSET for entry in case.model.opset_import):
            return
        for op in (op for domain, op in case.subjects if not domain):
            self.note(case, "docs/ops.md", op not in listed_under(FULL if case.refusals else NONE))

    def served_program(self, case):
        try:
            outputs = case.served()
        except icosa.IcosaError as error:
            self.note(case, "refusal", CLEAR_REFUSALS.search(str(error)))
            return
        self.note(case, "reference", case.is_matched_by(outputs))
        for kind in _kinds_of_code(case.program, host_targets()[0]):
            self.smallest[kind] = min(self.smallest.get(kind, case), case, key=_length)

    def machine_code(self):
        """Building takes most of the time, so each kind of code is built in one case, as vector and as scalar code."""
        built = set()
        for kind, case in sorted(self.smallest.items(), key=lambda pair: (-_length(pair[1]), pair[1].name)):
            if kind not in built:
                built |= _kinds_of_code(case.program, host_targets()[0])
                for target in (host_targets()[0], host_targets()[-1]):
                    pairs = zip(case.served("cpu", target.name), case.served(), strict=True)
                    self.note(case, "machine code", all(np.array_equal(*pair) for pair in pairs))


def test_every_case_is_judged_and_computed_as_onnx_says():
    """It is one test, since each stage starts from what the last one made."""
    checker = Checker()
    for case in _distinct_cases():
        checker.lint(case)
        checker.float_program(case)
        if case.is_servable:
            compilable = case.compilable()
            checker.page(compilable)
            if not compilable.refusals:
                checker.served_program(compilable)
    checker.machine_code()
    assert not checker.wrong, ", ".join(checker.wrong)
    least = {"lint": 1800, "import": 700, "reference": 1100, "machine code": 50}
    assert checker.checked >= Counter(least)
    assert checker.checked["refusal"] < 60

"""Prints docs/ops.md, from what compiles and gives the right values. It takes about a minute.

Each case is restated for every version that its op has had since opset 11. It exits with an error if a case compiles
and gives wrong values.
"""

import re
import sys
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernelError
from op_cases import node_cases, run_onnx_runtime
from own_op_cases import own_cases, quantiser_cases

import icosa
from icosa.frontend.converters import CONVERTERS

FIRST_OPSET, LAST_OPSET = 11, onnx.defs.onnx_opset_version()
FULL, PARTLY, CONSTANT, NONE = "Ops that compile", "Ops that compile in part", "Only on constants", "No integer form"
DOMAINS = {"ai.onnx.ml": "ai.onnx.ml", "com.microsoft": "ONNX Runtime's own", "qonnx.custom_op.general": "QONNX"}
INTRODUCTION = f"""# Supported ops

`make docs` writes this page. It compiles each of ONNX's node tests, and cases of our own, in every version that the op
has had from opset {FIRST_OPSET} to {LAST_OPSET}. A case is served if its values are within 0.1% of ONNX's, or of
ONNX Runtime's.

- Shapes, axes, paddings and scales must not depend on the data.
- Integer arithmetic compiles where ranges show that no value passes 31 bits.
- Serving has no NaN, no empty tensors and no 8-bit floats, so cases with those are left out.
- [Classical and quantised models](classical.md) has more on scikit-learn, tree ensembles, strings and quantisers."""


@dataclass
class Record:
    """What became of one op's cases."""

    served: Counter = field(default_factory=Counter)  # by the opset of the op's version
    refusals: Counter = field(default_factory=Counter)  # by reason
    folded: int = 0  # cases that compile only if every operand is constant


def versions(op):
    """The opset from which each version of a standard op is in force. Those that ONNX has withdrawn are left out."""
    schemas = (onnx.defs.get_schema(op, n) for n in range(FIRST_OPSET, LAST_OPSET + 1) if onnx.defs.has(op, n))
    return sorted({max(schema.since_version, FIRST_OPSET) for schema in schemas if not schema.deprecated})


def restated(case, opset):
    """The case in another opset, if it is valid there. Constant operands become attributes where they have to."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (entry,) = (x for x in model.opset_import if not x.domain)
    node, constants = model.graph.node[-1], {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    own, other = (onnx.defs.get_schema(node.op_type, n) for n in (entry.version, opset))
    for position, formal in reversed(list(enumerate(own.inputs[: len(node.input)]))):
        if formal.name in other.attributes and np.size(constants.get(node.input[position], [])):
            node.attribute.append(helper.make_attribute(formal.name, constants[node.input.pop(position)].tolist()))
    entry.version, model.ir_version = opset, 10
    try:
        onnx.checker.check_model(typed(model), full_check=True)
    except onnx.checker.ValidationError, onnx.shape_inference.InferenceError:
        return None
    return replace(case, model=model)


def typed(model):
    """A copy that the checker takes: our own cases do not declare their outputs."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    del model.graph.output[:]
    return model


def is_right(case, outputs):
    """Another version may mean something else. Then ONNX Runtime says what, or ONNX's evaluator where it cannot."""
    if case.is_matched_by(outputs):
        return True
    try:
        expected = run_onnx_runtime(case.model, case.inputs)
    except NoKernelError:
        expected = ReferenceEvaluator(case.model).run(None, case.inputs)
    return replace(case, outputs=expected).is_matched_by(outputs)


def reason(message):
    if re.search("32 bits|30 bits", message):
        return "integers that may pass 31 bits"
    if "takes whole numbers" in message:
        return "an input that is a negative index, or over 24 bits"
    return found[1] if (found := re.search(r"\((.*)\)", message)) else message.removesuffix(" has no integer form")


def try_case(case, opset, record):
    if not case.refusals:
        try:
            outputs = case.served()
        except icosa.IcosaError as error:
            record.refusals[reason(str(error))] += 1
            return
        if not is_right(case, outputs):
            sys.exit(f"{case.name} gives wrong values at opset {opset}")
        record.served[opset] += 1
        return
    record.refusals[reason(case.refusals[0].message)] += 1
    if not record.served and not (constant := case.with_constants(list(case.inputs))).refusals:
        record.folded += constant.is_matched_by(constant.imported())


def records():
    """The record of each op, under its domain and name."""
    found = defaultdict(Record)
    for case in chain(node_cases(), own_cases(), quantiser_cases()):
        if not case.is_servable:
            continue
        for domain, op in case.subjects:
            record = found[domain, op]
            if domain or not versions(op):
                try_case(case.compilable(), 0, record)
                continue
            compilable, fixed = case.compilable(), case.with_fixed_parameters()
            for opset in versions(op):
                if form := restated(compilable, opset) or restated(fixed, opset):
                    try_case(form, opset, record)
    return found


def label(op, record):
    """The op's name, with the versions for which no case was served."""
    missing = [str(opset) for opset in versions(op) if not record.served[opset]]
    return f"{op} (not shown for its version at opset {', '.join(missing)})" if missing else op


def names(ops):
    return textwrap.fill(", ".join(sorted(ops)), 120)


def limits(rows):
    lines = ["| Op | Cases served | Refused |", "|---|---|---|"]
    for op, record in sorted(rows):
        served = record.served.total()
        share, reasons = f"{served} of {served + record.refusals.total()}", "; ".join(sorted(record.refusals))
        lines.append(f"| {label(op, record)} | {share} | {reasons} |")
    return "\n".join(lines)


def page():
    found = records()
    standard = {op: record for (domain, op), record in found.items() if not domain}
    defined = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    folded = {op for op, record in standard.items() if record.folded and not record.served}
    unserved = {op for op in defined if op not in standard or not standard[op].served}
    parts = [
        INTRODUCTION,
        f"## {FULL}",
        "Every case is served, at every opset that has the op.",
        names(label(op, record) for op, record in standard.items() if record.served and not record.refusals),
        f"## {PARTLY}",
        limits((op, record) for op, record in standard.items() if record.served and record.refusals),
        f"## {CONSTANT}",
        "These are worked out at compile time, so every operand must be constant.",
        names(folded),
        f"## {NONE}",
        "No case of these is served. They are `no-integer-form`, and the rules still judge what follows them.",
        names(unserved - folded),
    ]
    for domain, title in DOMAINS.items():
        served = {op for (own, op), record in found.items() if own == domain and record.served and not record.refusals}
        parts += [f"## {title}", names(served)]
        if others := {x.partition("::")[2] for x in CONVERTERS if x.startswith(f"{domain}::")} - served:
            parts += ["The rules judge these too, but no case here shows that they compile:", names(others)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())

"""The audit passes what icosa emits, and catches what is planted in it."""

import pytest
from llvmlite import ir
from support import Graph, library_call, served

import icosa
from icosa.backends import targets
from icosa.backends.codegen import primitives
from icosa.backends.codegen.code import Value
from icosa.backends.targets import cuda


def multiply(a, b):
    return a._binary("mul", b)


def divide(a, b):
    return a._binary("sdiv", b | 1)


def through_floats(a, b):
    floats = ir.FloatType() if a.lanes == 1 else ir.VectorType(ir.FloatType(), a.lanes)
    return Value(a.code, a.code.builder.fptosi(a.code.builder.sitofp(a.raw, floats), a.raw.type)) + b


@pytest.mark.parametrize("target", targets.TARGETS)
def test_emitted_code_is_clean(small_lm, target):
    report = icosa.audit(small_lm / "model.icosa", target)
    assert report.findings == []
    assert all(part.instructions > 1000 for part in report.audits)


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", "x86-64", "aarch64", "sm_90"])
@pytest.mark.parametrize(
    ("planted", "rule"),
    [(multiply, "multiplier-at-serving"), (divide, "multiplier-at-serving"), (through_floats, "float-at-serving")],
)
def test_a_planted_instruction_is_caught(small_lm, monkeypatch, target, planted, rule):
    monkeypatch.setitem(primitives.ELEMENTWISE, "product", lambda a, b, **_: planted(a, b))
    report = icosa.audit(small_lm / "model.icosa", target)
    assert not report.ok
    assert rule in {finding.rule for finding in report.findings}
    assert all(part.violations for part in report.audits)


@pytest.mark.parametrize("target", ["x86-64", "aarch64", "rv32i"])
def test_a_planted_library_call_is_caught(small_lm, monkeypatch, target):
    monkeypatch.setitem(primitives.ELEMENTWISE, "product", lambda a, b, **_: library_call(a, b))
    findings = icosa.audit(small_lm / "model.icosa", target).findings
    assert any(
        finding.rule == "float-at-serving" and "a reference to helper" in finding.message for finding in findings
    )


def test_code_that_fails_is_never_run(small_lm, monkeypatch, tmp_path):
    monkeypatch.setenv("ICOSA_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(primitives.ELEMENTWISE, "product", lambda a, b, **_: multiply(a, b))
    for _ in range(2):  # the second load would find the code if it had been cached
        with pytest.raises(icosa.RuleError, match="multiplier-at-serving"):
            icosa.load(small_lm / "model.icosa")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
def test_ptxas_makes_no_multiply_of_a_shift_and_an_add(tmp_path, monkeypatch, target):
    g = Graph()
    path = served(tmp_path / "m.icosa", g.save(tmp_path / "m.onnx", g.Log(g.input("x", 70))))
    optimised = icosa.audit(path, target)
    monkeypatch.setitem(primitives.ELEMENTWISE, "shl", Value.__lshift__)
    unoptimised = icosa.audit(path, target)
    assert optimised.findings == unoptimised.findings == []
    assert 2 * optimised.audits[1].instructions < unoptimised.audits[1].instructions


def test_an_unknown_opcode_fails():
    assert list(cuda.audit_ptx("{ add.s32 %r1, %r2, 1; @%p1 atom.inc.u32 %r1, [%rd1], 1; }").violations) == [
        ("unverified", "atom.inc.u32")
    ]


def test_sass_may_multiply_only_by_zero_or_a_power_of_two():
    lines = [
        "IMAD R1, R2, 0x8, R3",
        "IMAD.MOV.U32 R1, RZ, RZ, 0x7",
        "IMAD R1, R2, 0x6, R3",
        "IMAD.X R1, R2, R4, RZ, P0",
    ]
    found = cuda.audit_sass("".join(f"   /*00{i}0*/  {line} ;\n" for i, line in enumerate(lines)))
    assert (found.counted.total(), found.violations.total()) == (2, 2)

import numpy as np
import pytest
from support import Graph

import icosa
from icosa.ir.artifact.container import Artifact
from icosa.ir.errors import IRError
from icosa.ir.graph import evaluate
from icosa.ir.text import parse_program, print_program
from icosa.ir.verify import verify_served
from icosa.pipeline import PASSES

TEXT = r"""program import {
  %x = input : f32[1,4]
  %"a \"b\"\n" = input {range = [-3,3]} : i32[]
  const @gain : f32[4] = [0.1, -2.5e-08, +inf, 3.0]
  const @blocks.0.up : f32[8,2,4]
  %scaled = mul %x, @gain : f32[1,4]  loc("model.py":41, "blocks.0")
  %1 = add %scaled, 1e-05 : f32[1,4]
  %2 = reduce_sum %1 {axes = [1]} : f32[1,1]  loc("\u001b[31m.py":1)
  %3 = take @blocks.0.up, %"a \"b\"\n" {axis = 0} : f32[2,4]
  output y = %2
  output "next one" = %3
}
"""


def served(*lines):
    return parse_program("program served {\n" + "\n".join(lines) + "\noutput y = %y }")


def test_text_prints_back_unchanged():
    assert print_program(parse_program(TEXT)) == TEXT


def test_every_stage_prints_back_unchanged_with_one_line_a_map(small_lm, tmp_path):
    for stage in PASSES:
        text = icosa.show_ir(small_lm / "checkpoint", after=stage)
        assert print_program(parse_program(text)) == text
        assert text.count("_map ") == (3 if stage in ("recognise", "lower") else 0)
    icosa.compile(small_lm / "checkpoint", tmp_path / "m.icosa", policy="integer")
    assert print_program(parse_program(icosa.show_ir(tmp_path / "m.icosa"))) == text


def test_names_from_a_model_stay_text(tmp_path):
    g, name = Graph(), 'x" = input\n\x1b[2J} é'
    model = g.save(tmp_path / "m.onnx", **{name + "!": g.Relu(g.input(name, 4))})
    icosa.compile(model, tmp_path / "m.icosa", policy="integer")
    assert icosa.show_ir(tmp_path / "m.icosa").isascii()
    assert "\x1b" not in icosa.show_ir(model)
    assert icosa.load(tmp_path / "m.icosa").run({name: [[1, -1, 2, 0]]})[name + "!"].tolist() == [[1, 0, 2, 0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mul %x", "mul %q", "line 6: %q is not defined"),
        ("mul %x", "frobnicate %x", "there is no op 'frobnicate'"),
        ("axes = [1]", "axes = [2]", "has no axis 2"),
        ("axes = [1]", "axis = 1", "its attributes are: axes"),
        ("f32[1,1]", "f32[1,2]", r"gives f32\[1,1\], not f32\[1,2\]"),
        ("1e-05", "1", "operands differ in type"),
        ("%1 = add", "%x = add", "defined twice"),
        (", 3.0]", "]", "3 values do not fill"),
        ("%scaled =", "%scaled", "line 6, column 11"),
        ("f32[8,2,4]", "f32[99999,99999]", "over the limit"),
    ],
)
def test_malformed_text_names_its_fault(old, new, message):
    with pytest.raises(IRError, match=message):
        parse_program(TEXT.replace(old, new))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y = shl %x, 22 : i32[4]", "may overflow"),
        ("%y = shr %x, %x : i32[4]", "shift may be outside"),
        ("%y = take %x, %x {axis = 0} : i32[4]", "outside the table"),
        ("%y = product %x, %x {shift = 8} : i32[4]", "wider than its shift"),
        ("%y = mul %x, %x : i32[4]", "not an integer primitive"),
        ("%y = to_float %x : f32[4]", "it is a float"),
    ],
)
def test_the_verifier_refuses_what_it_cannot_prove(line, message):
    verify_served(served("%x = input {range = [-1000,1000]} : i32[4]", "%y = shl %x, 21 : i32[4]"))
    with pytest.raises(IRError, match=message):
        verify_served(served("%x = input {range = [-1000,1000]} : i32[4]", line))


def test_values_stay_inside_their_proved_ranges(small_lm, rng):
    program = Artifact.load(small_lm / "model.icosa").program
    given = {}
    for x in program.inputs:
        extremes, anywhere = rng.choice(x.bounds, (32, *x.shape)), rng.integers(*x.bounds, (32, *x.shape))
        given[x] = np.concatenate([extremes, anywhere, anywhere >> 20])
    for node, values in evaluate(program.nodes, given).items():
        assert node.bounds[0] <= values.min() <= values.max() <= node.bounds[1], node


def test_the_product_is_exact_in_python_integers(tmp_path, rng):
    limit = 2**30 - 1
    inputs = f"%a = input {{range = [-{limit},{limit}]}} : i32[1,50]", "%b = input {range = [-4096,4095]} : i32[1,50]"
    Artifact(served(*inputs, "%y = product %a, %b {shift = 12} : i32[1,50]"), {}).save(tmp_path / "p.icosa")
    a, b = rng.integers(-limit, limit, (40, 50)), rng.integers(-4096, 4096, (40, 50))
    a[0, :4], b[0, :4] = [limit, -limit] * 2, [4095, 4095, -4096, -4096]
    expected = [(2 * int(x) * int(y) + 4096) // 8192 for x, y in zip(a.flat, b.flat, strict=True)]
    for backend in ("reference", "cpu"):
        assert icosa.load(tmp_path / "p.icosa", backend).run({"a": a, "b": b})["y"].ravel().tolist() == expected

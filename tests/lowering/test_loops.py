"""Rolled loops: recurrent layers against ONNX Runtime, and the checks on a loop's form and ranges."""

import numpy as np
import pytest
from support import Graph, assert_backends_agree, broken_rules, expanded, relative_error, run_onnx, served

import icosa
from icosa.backends import targets
from icosa.geometry.icosian.snap import snap_map
from icosa.ir.artifact.container import Artifact
from icosa.ir.text import parse_program, print_program
from icosa.ir.verify import verify_served

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(path, op, steps, ragged=False, direction="forward", batch="n"):
    """Its weights are on the alphabet, so that snapping changes nothing."""
    rng, g, directions = np.random.default_rng(1), Graph(), 1 + (direction == "bidirectional")

    def weights(inputs):
        shape = (4 * GATES[op], inputs // 4, 4)
        return np.array([expanded(snap_map(rng.normal(size=shape) / 5).values()).T for _ in range(directions)])

    x = g.Transpose(g.input("x", steps, 8, batch=batch), perm=[1, 0, 2])
    lengths = [g.input("lengths", dtype=np.int32, batch=batch)] if ragged else []
    operands = x, weights(8), weights(16), rng.normal(size=(directions, 32 * GATES[op])) / 4, *lengths
    y, last = getattr(g, op)(*operands, hidden_size=16, direction=direction, results=2)
    return g.save(path, g.Transpose(y, perm=[2, 0, 1, 3]), last=g.Transpose(last, perm=[1, 0, 2]))


@pytest.mark.parametrize(
    ("op", "ragged", "direction", "batch"),
    [
        ("LSTM", False, "forward", "n"),
        ("GRU", True, "bidirectional", "n"),
        ("LSTM", True, "reverse", 4),
        ("RNN", False, "reverse", "n"),
    ],
)
def test_recurrent_layers_on_every_backend(tmp_path, rng, gpu, op, ragged, direction, batch):
    model = recurrent(tmp_path / "m.onnx", op, 5, ragged, direction, batch)
    feeds = {"x": rng.normal(size=(4, 5, 8)).astype("f")} | ({"lengths": np.int32([2, 5, 0, 3])} if ragged else {})
    artifact = served(tmp_path / "m.icosa", model)
    found = icosa.load(artifact).run(feeds)
    for name, expected in run_onnx(model, feeds).items():
        assert relative_error(found[name], expected) < 0.01
        assert not found[name][expected == 0].any()
    assert_backends_agree(artifact, {name: x[: 4 if batch == 4 else 1] for name, x in feeds.items()})


def test_code_does_not_grow_with_the_steps(tmp_path, rng):
    sizes = []
    for steps in (64, 2048):
        model = recurrent(tmp_path / "m.onnx", "LSTM", steps)
        artifact = served(tmp_path / "m.icosa", model)
        sizes.append(len(targets.build(Artifact.load(artifact).program, targets.TARGETS["x86-64-v3"]).code))
    assert sizes[1] < 1.1 * sizes[0]
    feeds = {"x": rng.normal(size=(2, steps, 8)).astype("f")}
    assert relative_error(icosa.load(artifact).run(feeds)["y"], run_onnx(model, feeds)["y"]) < 0.01


def test_the_rules_see_inside_a_loop(tmp_path):
    assert broken_rules(icosa.lint(recurrent(tmp_path / "m.onnx", "LSTM", 9))) == [
        "banned-activation",
        "dense-contraction",
    ]


def test_maps_inside_a_loop_are_calibrated_and_reported(tmp_path, rng):
    g = Graph()
    x = g.Transpose(g.input("x", 12, 16), perm=[1, 0, 2])
    last = g.GRU(x, *rng.normal(size=(2, 1, 48, 16)) / 4, hidden_size=16, results=2)[1]
    model = g.save(tmp_path / "m.onnx", g.Transpose(last, perm=[1, 0, 2]))
    data = {"x": rng.normal(size=(128, 12, 16)).astype("f")}
    icosa.compile(model, tmp_path / "m.icosa", policy="integer", data=data, precision="pair", waive="export-gap:pairs")
    manifest = icosa.inspect(tmp_path / "m.icosa")
    errors = [gap["output_error"] for gap in manifest["gaps"] if gap["kind"] == "snap"]
    assert manifest["calibration"]["rows"] == 32
    assert len(errors) == 4
    assert all(0.01 < error < 0.15 for error in errors)


COUNTING = """program served {
  %count = input {range = [0,9]} : i32[]
  %x = input {range = [0,100]} : i32[]
  %turn = loop %count : i32[]
  %a = carry 0, %turn {shape = [], range = [0,1000]} : i32[]
  %b = carry %x, %turn {shape = [], range = [0,1000]} : i32[]
  %sum = add %a, %b : i32[]
  %kept = min %sum, 1000 : i32[]
  %end = end_loop %turn, %a, %b, %b, %kept : i32[]
  %y = after %a, %end : i32[]
  output y = %y
}
"""


def test_a_count_that_is_known_at_run_time_and_carries_that_swap(tmp_path, gpu):
    program = parse_program(COUNTING)
    assert print_program(program) == COUNTING
    Artifact(program, {}).save(tmp_path / "m.icosa")
    feeds = {"count": np.arange(10), "x": np.ones(10, int)}
    assert icosa.load(tmp_path / "m.icosa").run(feeds)["y"].tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]
    assert_backends_agree(tmp_path / "m.icosa", feeds)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%b, %kept", "%b, %sum", "a carry may leave its range"),
        ("[0,100]", "[0,1001]", "it may start outside its range"),
        ("[0,9]", "[-1,9]", "its count may be negative"),
        ("output y = %y", "output y = %y output z = %sum", "an output lies inside a loop"),
        ("%a, %b, %b, %kept", "%a, %kept", "each of its carries once"),
        ("after %a", "after %sum", "after needs a carry"),
        ("%y = after %a, %end", "%z = after %a, %end : i32[] %y = add %z, %sum", "a loop that has ended"),
        ("%sum = add %a, %b", "%sum = loop %a", "a loop is inside another"),
    ],
)
def test_a_malformed_or_unproved_loop_is_refused(old, new, message):
    with pytest.raises(icosa.IcosaError, match=message):
        verify_served(parse_program(COUNTING.replace(old, new)))

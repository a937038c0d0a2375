"""Seeded random lawful models against ONNX Runtime and across backends, and damaged files against their readers."""

import contextlib
import random
import re

import numpy as np
import pytest
from simulated_gpu import SimulatedGpu
from support import Graph, assert_backends_agree, broken_rules, expanded, relative_error, run_onnx

import icosa
from icosa.geometry.icosian.snap import snap_map
from icosa.ir.artifact.container import Artifact
from icosa.ir.text import parse_program
from icosa.rules.policy_file import BUILT_IN, load_policy

# On both sides of a run of 8 terms, and of tiles of 16 and 32 outputs.
FAN_INS, WIDTHS = (1, 7, 8, 9, 16, 17, 33), (1, 15, 16, 17, 31, 32, 33, 65)


@pytest.mark.parametrize("seed", range(10))
def test_random_lawful_models(tmp_path, gpu, seed):
    rng, g = np.random.default_rng(seed), Graph()
    groups, fan_in = int(rng.choice([2, 3])), FAN_INS[seed % len(FAN_INS)]
    x = g.input("x", inputs := 4 * groups * fan_in)
    for width in (WIDTHS[seed % len(WIDTHS)], int(rng.choice(WIDTHS))):
        blocks = rng.normal(size=(groups * width, fan_in, 4)) * (
            rng.random((groups * width, fan_in, 1)) > 0.2 * (fan_in > 1)
        )
        blocks[1:2] *= width == 1  # a dead output
        matrices = np.array([expanded(part) for part in np.split(snap_map(blocks).values(), groups)])
        route = 4 * rng.permutation(groups * fan_in).reshape(groups, -1, 1) + np.arange(4)
        y = g.Flatten(g.Einsum(g.Gather(x, route.reshape(groups, -1), axis=1), matrices, equation="ngi,gio->ngo"))
        x, fan_in = [g.Relu, g.Abs, g.LeakyRelu][seed % 3](g.Mul(y, rng.uniform(0.5, 2, 4 * groups * width))), width
    model = g.save(tmp_path / "m.onnx", x)
    assert broken_rules(icosa.lint(model)) == []
    icosa.compile(model, tmp_path / "m.icosa", policy="integer")

    rows = rng.normal(size=(12, inputs)) * (np.arange(inputs) % 5 > 0)  # with dead channels
    rows[0], rows[1], rows[2], rows[3, -1] = 0, np.sign(rows[1]) * 1e30, rows[2] * 1e-30, 300
    feeds = {"x": rows.astype(np.float32)}
    served, expected = icosa.load(tmp_path / "m.icosa").run(feeds)["y"], run_onnx(model, feeds)["y"]
    assert not served[0].any()
    errors = [relative_error(*pair) for pair in zip(served[1:], expected[1:], strict=True)]
    assert errors.pop(2) < 0.1  # a map reads 11 bits below its row's peak, so the spike leaves its neighbours about 3
    assert max(errors) < 0.012
    assert_backends_agree(tmp_path / "m.icosa", {"x": feeds["x"][:4]})
    assert icosa.audit(tmp_path / "m.icosa", ["aarch64", "rv32i"][seed % 2]).ok


def mutations(text, count):
    """Each with one number, name or mark replaced by another of the text's own, or by an awkward one."""
    chooser, pieces = random.Random(0), re.split(r"([%@]?[\w.]+|[^\w\s])", text)
    for _ in range(count):
        place = chooser.randrange(1, len(pieces), 2)
        alike = [piece for piece in pieces[1::2] if piece[0].isdigit() == pieces[place][0].isdigit()]
        replacement = chooser.choice(chooser.choice([alike, alike, ["-1", "0", "31", "99999999999", '"', ""]]))
        yield "".join([*pieces[:place], replacement, *pieces[place + 1 :]])


def test_a_damaged_policy_is_read_or_refused(tmp_path):
    refused = 0
    for text in mutations(re.sub("#.*", "", BUILT_IN["lawful"].read_text()) + 'waive softmax at "a" because "b"', 300):
        (tmp_path / "p.policy").write_text(text)
        try:
            load_policy(tmp_path / "p.policy")
        except icosa.IcosaError:
            refused += 1
    assert 100 < refused < 300


def test_hand_edited_ir_is_refused_or_stays_in_bounds(tmp_path, rng, monkeypatch):
    """An edit with a fresh checksum. What still loads runs in the PTX interpreter, which checks every access."""
    SimulatedGpu(monkeypatch)
    g = Graph()
    rows = g.Gather(rng.normal(size=(5, 16)), g.input("token", dtype=np.int64))
    model = g.save(tmp_path / "m.onnx", g.Softsign(g.MatMul(rows, expanded(rng.normal(size=(2, 4, 4))))))
    icosa.compile(model, tmp_path / "m.icosa", policy="integer")
    original, loaded = Artifact.load(tmp_path / "m.icosa"), []
    for text in mutations(re.sub("  loc.*", "", original.text), 400):
        with contextlib.suppress(icosa.IcosaError):
            parse_program(text)
        edited = Artifact(original.program, {})
        edited.__dict__["text"] = text
        edited.save(tmp_path / "edited.icosa")
        with contextlib.suppress(icosa.IcosaError):
            loaded.append(Artifact.load(tmp_path / "edited.icosa"))
    changed = [artifact for artifact in loaded if artifact.text != re.sub("  loc.*", "", original.text)]
    assert 5 < len(changed) < 100
    for artifact in changed[:8]:
        results = []
        for backend in ("reference", "cuda"):
            session = icosa.Session(artifact, backend)
            results.append(
                session.run({name: port.node.bounds for name, port in session.interface.inputs.items()}, raw=True)
            )
        np.testing.assert_equal(*results)

"""Random integer programs of updates, views, states and loops: the schedule must not change what they compute."""

import numpy as np
import pytest
from support import assert_backends_agree

import icosa
from icosa.backends.targets import host_targets, planned
from icosa.ir import build
from icosa.ir.artifact.container import Artifact
from icosa.ir.graph import Program, make, placeholder
from icosa.ir.loop_building import after, carry, end_loop
from icosa.ir.types import I32, Type
from icosa.ir.verify import SERVED, verify_served

SIDE, BOUNDS = 6, (0, 255)


class Builder:
    """Every table is `[SIDE, SIDE]`, and every place is an index into either axis."""

    def __init__(self, rng):
        self.rng = rng

    def pick(self, values):
        """Often one of the latest."""
        return values[-min(int(self.rng.geometric(0.35)), len(values))]

    def step(self, tables, places):
        a, b, place, axis = self.pick(tables), self.pick(tables), self.pick(places), int(self.rng.integers(2))
        match self.rng.integers(8):
            case 0:
                return (a + b + 1) & 255
            case 1:
                return build.transpose(a, 1, 0)
            case 2:
                return (a + build.take(b, place, axis)) & 255
            case 3:
                return build.broadcast(build.reduce_max(a, [axis]), a.shape)
            case 4:
                return make("update", a, build.sliced(b, axis, 2, 3), place, axis=axis)
        rows = (build.take(b, build.reshape(self.pick(places), 1), axis) + 3) & 255
        return make("update", a, rows, place, axis=axis)

    def loop(self, tables, places):
        turn = make("loop", self.pick(places))
        carries = [carry(self.pick(tables), turn, bounds=BOUNDS) for _ in range(self.rng.integers(1, 3))]
        inner = [*tables[-2:], *carries]
        for _ in range(self.rng.integers(1, 5)):
            inner.append(self.step(inner, [*places, turn]))
        end = end_loop(turn, {x: self.pick(inner) for x in carries})
        return [after(x, end) for x in carries]


def random_program(rng):
    builder, table = Builder(rng), Type(I32, (SIDE, SIDE))
    places = [placeholder(name, Type(I32, ()), (0, SIDE - 1)) for name in "ij"]
    inputs = [placeholder(name, table, BOUNDS, is_state=name != "x") for name in "xab"]
    tables = list(inputs)
    for _ in range(rng.integers(2, 9)):
        tables += builder.loop(tables, places) if rng.random() < 0.25 else [builder.step(tables, places)]
    outputs = {name: builder.pick(tables) for name in ("y", "next_a", "next_b")}
    return Program(SERVED, (*places, *inputs), outputs | {"z": inputs[rng.integers(3)]})


def feeds(rng):
    return {"x": rng.integers(256, size=(8, SIDE, SIDE))} | {name: rng.integers(SIDE, size=8) for name in "ij"}


def test_on_a_cpu():
    in_place = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        verify_served(program := random_program(rng))
        artifact, given = Artifact(program, {}), feeds(rng)
        found = icosa.Session(artifact, target=host_targets()[-1].name).run(given)
        np.testing.assert_equal(found, icosa.Session(artifact, "reference").run(given), f"seed {seed}")
        steps = planned(program, host_targets()[-1]).schedule.steps
        in_place += any(getattr(step.vector, "in_place", False) for step in steps)
    assert in_place > 30


@pytest.mark.parametrize("seed", range(1000, 1008))
def test_on_every_backend(tmp_path, gpu, seed):
    rng = np.random.default_rng(seed)
    Artifact(random_program(rng), {}).save(tmp_path / "m.icosa")
    assert_backends_agree(tmp_path / "m.icosa", {name: x[:3] for name, x in feeds(rng).items()})

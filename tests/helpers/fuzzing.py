"""Random float graphs on hostile but ordinary inputs, judged element by element against PyTorch in float64.

An element may be off by 0.1%, plus a few times what float32's own rounding, or a map's, could move it by.
`python tests/helpers/fuzzing.py MINUTES [FIRST_SEED]` runs it for longer than the tests do.
"""

import itertools
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from support import Graph, expanded
from torch.nn import functional

import icosa
from icosa.geometry.icosian.snap import snap_map

ROWS, TOLERANCE, TRIALS, MARGIN = 24, 1e-3, 24, 3
ROUNDING, MAP_ROUNDING = 2.0**-22, 2.0**-8
FLOAT32 = np.finfo(np.float32)


def _hostile(rng, width):
    x = rng.normal(size=(ROWS, width))
    match rng.integers(9):
        case 0:  # columns from 1e-6 to 1e9
            x *= 10 ** rng.uniform(-6, 9, width)
        case 1:  # a large offset
            x += rng.choice([-1, 1]) * 10 ** rng.uniform(2, 5)
        case 2:  # a mask
            x[:, 1:][rng.random(x[:, 1:].shape) < 0.3] = rng.choice([-1e4, -1e9, FLOAT32.min, -np.inf])
        case 3:  # exact multiples, and zeros
            x = np.rint(4 * x) * rng.choice([1, 5, 60, 255, 0.25])
        case 4:  # rows of very different sizes
            x *= 10 ** rng.uniform(-12, 12, (ROWS, 1))
        case 5:  # one spike
            x[:, rng.integers(width)] = rng.choice([1e6, np.inf])
        case 6:
            x *= 10 ** rng.uniform(-6, 2, x.shape)
    return x.astype(np.float32)


def _standardised(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def _periodic(function):
    """Beyond 2^17 the served phase is lost, and the session warns of that."""
    return lambda x: torch.where(x.abs() < 2**17, function(x), torch.nan)


UNARY = {
    **{op: _periodic(getattr(torch, op.lower())) for op in ("Sin", "Cos", "Tan")},
    **{
        op: getattr(torch, op.lower())
        for op in ["Abs", "Neg", "Exp", "Log", "Sqrt", "Reciprocal", "Floor", "Ceil", "Round", "Sign", "Erf"]
    },
    **{
        op: getattr(torch, op.lower())
        for op in ["Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"]
    },
    **{
        op: getattr(functional, op.lower())
        for op in ["Relu", "Sigmoid", "Softplus", "Softsign", "Elu", "Selu", "Mish", "HardSwish"]
    },
    "Gelu": lambda x: torch.where(x > -4, functional.gelu(x), torch.nan),  # below that, 1 + erf cancels in float32
    "LeakyRelu": functional.leaky_relu,
    "Softmax": lambda x: x.softmax(-1),
    "LogSoftmax": lambda x: x.log_softmax(-1),
}
BINARY = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Max": torch.maximum,
    "Min": torch.minimum,
}
REDUCTIONS = {
    "ReduceSum": torch.sum,
    "ReduceMean": torch.mean,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceL2": lambda x, *rest: x.square().sum(*rest).sqrt(),
}


class _Steps:
    """Each method adds one step to the graph, and gives its result with the same step as a PyTorch function."""

    def __init__(self, rng, width):
        self.rng, self.width, self.g = rng, width, Graph()

    def _pick(self, ops):
        name = str(self.rng.choice(list(ops)))
        return getattr(self.g, name), ops[name]

    def unary(self, a, _):
        node, function = self._pick(UNARY)
        return node(a), lambda a, _: torch.where(a.isnan(), a, function(a))

    def binary(self, a, b):
        node, function = self._pick(BINARY)
        return node(a, b), function

    def constant(self, a, _):
        (node, function), rng = self._pick(BINARY), self.rng
        size = rng.choice([1, self.width])
        c = np.float32(
            rng.choice([-1, 1], size) * 10 ** (rng.uniform(-1, 1, size) * rng.choice([1, 6]) - rng.choice([0, 0, 10]))
        )
        return node(a, c), lambda a, _: function(a, torch.from_numpy(c).to(a.dtype))

    def power(self, a, _):
        exponent = float(self.rng.choice([2, 3, -1, 0.5, -0.5, 1.5, 0.25, 11]))
        return self.g.Pow(a, exponent), lambda a, _: a**exponent

    def reduced(self, a, b):
        (reduce, reduction), (node, function) = self._pick(REDUCTIONS), self._pick(BINARY)
        return node(a, reduce(b, [1])), lambda a, b: function(a, reduction(b, 1, True))

    def masked(self, a, b):
        low = float(np.float32(self.rng.choice([0, -1e9, FLOAT32.min, -np.inf])))
        node = self.g.Where(self.g.Greater(b, 0.5), low, a)
        return node, lambda a, b: torch.where(b.isnan(), b, torch.where(b > 0.5, low, a))

    def layer_norm(self, a, _):
        return self.g.LayerNormalization(a, np.ones(self.width)), lambda a, _: _standardised(a)

    def shuffled(self, a, b):
        order = self.rng.permutation(2 * self.width)[: self.width]
        return self.g.Gather(self.g.Concat(a, b, axis=1), order, axis=1), lambda a, b: torch.cat([a, b], 1)[:, order]

    def sorted(self, a, _):
        def function(a, _):
            return torch.where(a.isnan().any(1, True), torch.nan, a.sort(descending=True).values)

        return self.g.TopK(a, [self.width], results=2)[0], function

    def attended(self, a, b):
        """A product of two activations, for a width of 256."""
        g, square = self.g, [0, 16, 16]
        node = g.Flatten(g.MatMul(g.Reshape(a, square), g.Reshape(b, square)))
        return node, lambda a, b: (a.reshape(-1, 16, 16) @ b.reshape(-1, 16, 16)).flatten(1)

    def map(self, a, _):
        blocks = snap_map(self.rng.normal(size=(self.width // 4, self.width // 4, 4))).values()
        weights = torch.from_numpy(expanded(blocks))

        def function(a, _):
            a = torch.where(a.abs().amax(1, True) > FLOAT32.max / 1024, torch.nan, a)  # a map takes no infinity
            return a @ weights.to(a.dtype)

        function.is_map = True
        return self.g.MatMul(a, weights.numpy()), function


def _jitter(x):
    return 2 * torch.rand_like(x) - 1


def _rounded(x, rounding):
    """Moved by up to that share of itself. A zero may change its sign, which a served zero does not have."""
    return torch.where(x == 0, x * _jitter(x), x * (1 + rounding * _jitter(x))) if rounding else x


def _evaluate(steps, inputs, dtype, rounding=0.0):
    values = [torch.from_numpy(x).to(dtype) for x in inputs]
    for function, operands in steps:
        a, b = (_rounded(values[i], rounding) for i in operands)
        if rounding and hasattr(function, "is_map"):
            a = a + MAP_ROUNDING * a.abs().amax(1, True) * _jitter(a)
        values.append(_rounded(function(a, b), rounding))
    return [x.double().numpy() for x in values[len(inputs) :]]


def _wrong(found, exact, others):
    """Which elements are wrong, and which could be judged."""
    with np.errstate(invalid="ignore", over="ignore"):
        noise = np.max([np.where(x == exact, 0, abs(x - exact)) for x in others], 0)
        judged = np.isfinite(noise) & (noise <= abs(exact) / 8)
        allowed = TOLERANCE * abs(np.nan_to_num(exact, posinf=0, neginf=0)) + MARGIN * noise + FLOAT32.tiny
        return judged & (found != exact) & ~(abs(found - exact) <= allowed), judged


def trial(seed, folder):
    """Builds and serves one graph. Gives its faults as text, and the number of elements that were judged."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    width = int(rng.choice([1, 5, 16, 32, 70, 256, 3000], p=[0.1, 0.2, 0.2, 0.2, 0.2, 0.08, 0.02]))
    builder, inputs = _Steps(rng, width), [_hostile(rng, width) for _ in "xz"]
    kinds = 4 * ["unary", "binary"] + 2 * ["constant", "reduced"] + ["power", "masked", "layer_norm", "shuffled"]
    kinds += 4 * ["attended"] * (width == 256)
    kinds += ["sorted"] * (width <= 70) + 5 * ["map"] * (width in (16, 32) and bool(np.isfinite(inputs).all()))
    names, steps = [builder.g.input(name, width) for name in "xz"], []
    for _ in range(rng.integers(1, 8)):
        operands = len(names) - 1, int(rng.integers(len(names)))
        name, function = getattr(builder, rng.choice(kinds))(*(names[i] for i in operands))
        names.append(name)
        steps.append((function, operands))
    shown = range(len(steps)) if rng.random() < 0.3 else [len(steps) - 1]
    model = builder.g.save(folder / "m.onnx", **{f"y{i}": names[2 + i] for i in shown})
    icosa.compile(model, folder / "m.icosa", policy="integer", waive="export-gap:judged here")
    session = icosa.load(folder / "m.icosa")
    if any(gap["kind"] == "snap" and gap["error"] > 1e-5 for gap in session.manifest["gaps"]):
        return [], 0  # weights were merged into a map that is off the alphabet
    with warnings.catch_warnings(action="ignore"):
        found = session.run(dict(zip("xz", inputs, strict=True)))

    exact, single = (_evaluate(steps, inputs, dtype) for dtype in (torch.float64, torch.float32))
    others = [single, *(_evaluate(steps, inputs, torch.float64, ROUNDING) for _ in range(TRIALS))]
    faults, count = [], 0
    for i in shown:
        wrong, judged = _wrong(found[f"y{i}"], exact[i], [values[i] for values in others])
        count += int(judged.sum())
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0])
            path = " > ".join(f"{x[at]:.9g}" for x in (*inputs, *exact[: i + 1]))
            graph = " ".join(f"{node.op_type}({','.join(node.input)})" for node in builder.g.nodes)
            faults.append(f"seed {seed}: {wrong.sum()} wrong in y{i} of {graph}: {path}, not {found[f'y{i}'][at]:.9g}")
    return faults[:1], count


def main(minutes, first=0):
    end, judged, failed = time.monotonic() + 60 * minutes, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for graphs, seed in enumerate(itertools.count(int(first)), 1):  # noqa: B007
            try:
                faults, count = trial(seed, Path(folder))
            except Exception as error:  # a crash is a finding too
                faults, count = [f"seed {seed}: {error!r}"], 0
            judged, failed = judged + count, failed + len(faults)
            print(*faults, end="\n" * len(faults), flush=True)
            if time.monotonic() > end:
                break
    print(f"{graphs:,} graphs, {judged:,} elements judged, {failed} graphs wrong")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))

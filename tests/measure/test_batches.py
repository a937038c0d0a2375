"""A model with a dynamic batch is served one row at a time, so one whose rows affect each other is refused."""

import numpy as np
import pytest
import torch
from support import Graph, Module

import icosa


def count(g, x):
    return g.Cast(g.Shape(x, end=1), to=1)


def places(g, x):
    return g.Unsqueeze(g.Range(0, g.Squeeze(g.Shape(x, end=1)), 1), [1])


MIXING = {
    "behind a threshold": lambda g, x: g.Greater(x, g.Add(g.ReduceMean(x, [0]), 100.0)),
    "only for huge values": lambda g, x: g.Add(x, g.Relu(g.Sub(g.ReduceMax(x, [0]), 1e6))),
    "faintly": lambda g, x: g.Add(x, g.Mul(g.ReduceSum(x, [0]), 1e-9)),
    "over every axis": lambda g, x: g.Div(x, g.ReduceMax(x)),
    "in a product": lambda g, x: g.MatMul(g.MatMul(x, g.Transpose(x)), x),
    "by reversing": lambda g, x: g.Slice(x, [-1], [-(2**62)], [0], [-1]),
    "by a running sum": lambda g, x: g.CumSum(x, 0),
    "by reading the first": lambda g, x: g.Sub(x, g.Gather(x, [0])),
    "by reading a chosen row": lambda g, x: g.Gather(x, g.Min(g.ArgMax(x, axis=1, keepdims=0), [1])),
    "by a transpose and a reshape": lambda g, x: g.Reshape(g.Transpose(x), [-1, 4]),
    "by their number": lambda g, x: g.Greater(x, g.Add(count(g, x), 100.0)),
    "by their place": lambda g, x: g.Add(g.ArgMax(x, axis=1), places(g, x)),
    "by their place, behind a threshold": lambda g, x: g.Greater(g.ArgMax(x, axis=1), g.Add(places(g, x), [2])),
}
SEPARATE = {
    "a norm": lambda g, x: g.Sub(x, g.ReduceMean(x, [1])),
    "transposed and back": lambda g, x: g.Transpose(g.MatMul(np.eye(4), g.Transpose(x))),
    "flattened and back": lambda g, x: g.Reshape(g.Relu(g.Reshape(x, [-1])), g.Shape(x)),
    "a read within the row": lambda g, x: g.GatherElements(x, g.ArgMax(x, axis=1), axis=1),
    "a read of the flattened rows": lambda g, x: g.Gather(
        g.Reshape(x, [-1]), g.Add(g.ArgMax(x, axis=1), g.Mul(places(g, x), [4]))
    ),
    "a constant for each row": lambda g, x: g.Add(x, g.Expand([[0.5]], g.Shape(x))),
}


def compile_graph(folder, write):
    g = Graph()
    model = g.save(folder / "m.onnx", write(g, g.input("x", 4)))
    return icosa.compile(model, folder / "m.icosa", policy="integer")


@pytest.mark.parametrize("way", MIXING)
def test_rows_that_affect_each_other_are_refused(tmp_path, way):
    with pytest.raises(icosa.IcosaError, match="each row is served alone"):
        compile_graph(tmp_path, MIXING[way])


@pytest.mark.parametrize("way", SEPARATE)
def test_separate_rows_are_served(tmp_path, way):
    assert compile_graph(tmp_path, SEPARATE[way]).ok


def test_a_module_that_freezes_and_mixes_its_batch_keeps_that_batch(tmp_path):
    def forward(_, x):
        return x + torch.relu(x.sum(0).expand(int(x.shape[0]), 4) - 50)

    module, x = Module(forward), torch.randn(3, 4)
    icosa.compile(module, tmp_path / "m.icosa", x, policy="integer")
    served = icosa.load(tmp_path / "m.icosa").run({"x": x + 30})["output"]
    np.testing.assert_allclose(served, module(x + 30), rtol=1e-3)

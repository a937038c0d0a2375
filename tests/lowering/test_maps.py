"""Recognition of maps however they are written, and the kernel that serves them."""

import numpy as np
import pytest
import torch
from support import Graph, Module, assert_backends_agree, broken_rules, expanded, relative_error, run_onnx

import icosa
from icosa import nn
from icosa.frontend.source import open_source
from icosa.geometry.icosian import alphabet, icosians
from icosa.ir.encodings import kernel
from icosa.ir.graph import evaluate
from icosa.pipeline import Pipeline

R = np.random.default_rng(3)


def routed(outputs, inputs, keep=0.25, rng=R):
    """Blocks with a different random route for every output."""
    return rng.normal(size=(outputs, inputs, 4)) * (rng.random((outputs, inputs)).argsort(1) < keep * inputs)[..., None]


def planar(matrix):
    rows, columns = (np.arange(n).reshape(-1, 4).T.ravel() for n in matrix.shape)
    return matrix[rows][:, columns]


def shuffled(matrix):
    """Each block's four channels lie anywhere, in their order."""
    rows, columns = (np.sort(R.permutation(n).reshape(-1, 4)).ravel().argsort() for n in matrix.shape)
    return matrix[rows][:, columns]


def right_product(blocks):
    """The matrix of x (x) q, as the conjugate of conj(q) (x) conj(x)."""
    signs = np.array([1, -1, -1, -1])
    return expanded(blocks * signs) * np.tile(signs, blocks.shape[1])[:, None] * np.tile(signs, len(blocks))


def chunks(g, x):
    parts = g.Split(g.Mul(x, R.uniform(0.5, 2, 64)), axis=1, num_outputs=2, results=2)
    return g.Concat(*(g.Relu(g.MatMul(part, expanded(R.normal(size=(3, 8, 4))))) for part in parts), axis=1)


def grouped_convolution(g, x):
    taps = [[expanded(R.normal(size=(2, 2, 4))).T for _ in range(3)] for _ in range(2)]
    weights = np.array(taps).transpose(0, 2, 3, 1).reshape(16, 8, 3)
    return g.Conv(g.Reshape(x, [0, 16, 4]), weights, group=2, pads=[1, 1])


def gathered_by_argmax(g, x):
    """A mixture of experts: each has its own quarter of the inputs."""
    quarters = g.Reshape(x, [0, 4, 16])
    best = g.ArgMax(g.ReduceL1(quarters, [2], keepdims=0), axis=1)
    chosen = g.GatherElements(quarters, g.Expand(g.Unsqueeze(best, [2]), [1, 1, 16]), axis=1)
    experts = np.array([expanded(R.normal(size=(5, 4, 4))) for _ in range(4)])
    return g.MatMul(chosen, g.Squeeze(g.Gather(experts, best), [1]))


# name: (graph, what the maps' lines say, the findings)
ONNX_MAPS = {
    "zero blocks": (lambda g, x: g.MatMul(x, expanded(routed(9, 16))), "static, fan_in = 4/16", ["dense-kernel"]),
    "planar": (lambda g, x: g.MatMul(x, planar(expanded(routed(40, 16)))), "static, fan_in = 4/16", ["dense-kernel"]),
    "shuffled channels": (
        lambda g, x: g.MatMul(x, shuffled(expanded(routed(8, 16, 0.5)))),
        "fan_in = 8/16, terms = 32, components = 4",
        ["dense-kernel"],
    ),
    "right product": (lambda g, x: g.MatMul(x, right_product(routed(5, 16))), "fan_in = 4/16", ["dense-kernel"]),
    "gemm": (
        lambda g, x: g.Gemm(x, expanded(routed(5, 16, 0.5)).T, R.normal(size=20), transB=1),
        "8/16",
        ["dense-kernel"],
    ),
    "dense": (lambda g, x: g.MatMul(x, expanded(routed(70, 16, 1))), "fan_in = 16/16", ["dense-contraction"]),
    "chunks after a gain": (chunks, "static, fan_in = 8/16", []),
    "rows": (lambda g, x: g.MatMul(g.Reshape(x, [0, 2, 32]), expanded(routed(3, 8, 0.5))), "4/8", ["dense-kernel"]),
    "convolution": (grouped_convolution, "fan_in = 2/4, terms = 24, components = 4", []),
    "real groups": (
        lambda g, x: g.Einsum(
            g.Reshape(g.Slice(x, [0], [60], [1]), [0, 4, 15]), R.normal(size=(4, 15, 11)), equation="ngi,gio->ngo"
        ),
        "fan_in = 15/64, terms = 15, components = 1",
        [],
    ),
    "experts": (gathered_by_argmax, "dynamic, fan_in = 4/16, terms = 16, components = 4", []),
}


def check_map(tmp_path, model, example, expected, says, findings):
    assert broken_rules(icosa.lint(model, example)) == findings
    lines = [line for line in icosa.show_ir(model, example).splitlines() if "quaternion_map" in line]
    assert lines
    assert all(says in line for line in lines)

    # Recognition changes nothing. With its weights snapped, the float program is what the integers approximate.
    x, pipeline = example[0].numpy(), Pipeline(open_source(model, example))

    def run(program):
        return evaluate(program.nodes, {program.inputs[0]: x[:, None]})[next(iter(program.outputs.values()))][:, 0]

    assert relative_error(run(pipeline.recognised), expected) < 1e-5
    icosa.compile(model, tmp_path / "m.icosa", example, policy="integer")
    (served,) = icosa.load(tmp_path / "m.icosa").run({"x": x}).values()
    parity = icosa.parity(tmp_path / "m.icosa", model, example, data={"x": x}).to_json()
    assert parity["kernel"]["relative_rms"] < 0.01
    assert relative_error(served, expected) < 0.11
    assert_backends_agree(tmp_path / "m.icosa", {"x": x[:2]})


@pytest.mark.parametrize("case", ONNX_MAPS)
def test_maps_written_in_onnx(tmp_path, gpu, case):
    write, says, findings = ONNX_MAPS[case]
    g, x = Graph(), torch.randn(32, 64)
    model = g.save(tmp_path / "m.onnx", write(g, g.input("x", 64)))
    check_map(tmp_path, model, (x,), run_onnx(model, {"x": x.numpy()})["y"], says, findings)


ROUTE = torch.tensor(R.random((6, 16)).argsort(1)[:, :4])


def top_blocks(x):
    return x.unflatten(-1, (16, 4)).square().sum(-1).topk(4)


def compact_static(m, x):
    return nn.hamilton(m.q[:, :4], x.unflatten(-1, (16, 4))[:, ROUTE]).sum(2).flatten(1)


def compact_top_k(m, x):
    index = top_blocks(x).indices
    chosen = x.unflatten(-1, (16, 4)).gather(1, index[..., None].expand(-1, -1, 4))
    return nn.hamilton(m.q.transpose(0, 1)[index], chosen[:, :, None]).sum(1).flatten(1)


def scattered_mask(m, x):
    mask = torch.zeros(x.shape[0], 16).scatter(1, top_blocks(x).indices, 1.0)
    return nn.hamilton(m.q, (x.unflatten(-1, (16, 4)) * mask[..., None])[:, None]).sum(2).flatten(1)


def threshold_mask(m, x):
    blocks = x.unflatten(-1, (16, 4))
    sizes = blocks.square().sum(-1)
    kept = torch.where((sizes >= sizes.topk(4).values[:, -1:])[..., None], blocks, 0)
    return nn.hamilton(m.q, kept[:, None]).sum(2).flatten(1)


def four_matrices(m, x):
    r, i, j, k = m.q.permute(2, 1, 0)
    columns = [(r, -i, -j, -k), (i, r, -k, j), (j, k, r, -i), (k, -j, i, r)]
    return x @ torch.cat([torch.cat(column) for column in columns], 1)


TORCH_MAPS = {
    compact_static: ("static, fan_in = 4/16", []),
    compact_top_k: ("dynamic, fan_in = 4/16", []),
    scattered_mask: ("dynamic, fan_in = 4/16", ["dense-kernel"]),
    threshold_mask: ("dynamic, fan_in = 4/16", ["dense-kernel"]),
    four_matrices: ("static, fan_in = 16/16, terms = 64, components = 4", ["dense-contraction"]),
}


@pytest.mark.parametrize("function", TORCH_MAPS)
def test_maps_written_in_torch(tmp_path, gpu, function):
    module, x = Module(function, q=torch.randn(6, 16, 4)), torch.randn(32, 64)
    path = tmp_path / "m.onnx"
    path.write_bytes(open_source(module, (x,)).model.SerializeToString())
    check_map(tmp_path, path, (x,), module(x).detach().numpy(), *TORCH_MAPS[function])


def test_top_k_over_several_rows_and_a_ragged_run(tmp_path, gpu):
    module, x = nn.TopKLinear(44, 140, 0.3), torch.randn(8, 3, 44)
    check_map(tmp_path, module, (x,), module(x).detach().numpy(), "dynamic, fan_in = 3/11", [])


def test_a_table_chooses_the_route_by_token(tmp_path):
    def forward(m, token):
        route = m.routes[token]
        blocks = m.rows(token).unflatten(-1, (16, 4)).gather(1, route[..., None].expand(-1, -1, 4))
        return nn.hamilton(m.q[route], blocks[:, :, None]).sum(1).flatten(1)

    module, tokens = Module(forward, rows=nn.Embedding(30, 64), q=torch.randn(16, 5, 4)), torch.arange(30)
    module.register_buffer("routes", torch.rand(30, 16).argsort(1)[:, :4])
    report = icosa.lint(module, tokens)
    assert (report.findings, report.maps[0]["route"], report.maps[0]["fan_in"]) == ([], "dynamic", "4/16 blocks")
    icosa.compile(module, tmp_path / "m.icosa", tokens, policy="integer")
    served = icosa.load(tmp_path / "m.icosa").run({"x": tokens})["output"]
    assert np.linalg.norm(served - module(tokens).detach().numpy()) < 0.1 * np.linalg.norm(served)


def planar_convolution(m, x):
    r, i, j, k = m.q
    columns = [(r, -i, -j, -k), (i, r, -k, j), (j, k, r, -i), (k, -j, i, r)]
    return m.norm(torch.nn.functional.conv2d(x, torch.cat([torch.cat(column, 1) for column in columns]), padding=1))


def test_a_quaternion_convolution_in_two_dimensions(tmp_path, gpu):
    module = Module(planar_convolution, q=torch.randn(4, 3, 2, 3, 3), norm=torch.nn.BatchNorm2d(12)).eval()
    x, says = torch.randn(4, 8, 4, 3), "fan_in = 2/2, terms = 72, components = 4"
    check_map(tmp_path, module, (x,), module(x).detach().numpy(), says, ["dense-contraction"])


def test_the_table_holds_every_product_within_its_limit():
    corners = kernel.INPUT_LIMIT * (np.indices((3,) * 4).reshape(4, -1).T - 1)
    x = np.vstack([corners, R.integers(-kernel.INPUT_LIMIT, kernel.INPUT_LIMIT + 1, (2000, 4))])
    exact = icosians.hamilton(icosians.roots()[icosians.axes()], x[:, None].astype(float))
    products = kernel._products(x)
    assert np.abs(products[:, :60] - exact).max() <= 2.2
    assert not products[:, 60:].any()
    assert np.abs(products).max() <= kernel.TABLE_LIMIT
    assert 5 * kernel.TABLE_LIMIT // 4 <= kernel.TERM_LIMIT <= 32767 // kernel.RUN


def test_the_kernel_follows_its_definition_in_python_integers(rng):
    x = rng.integers(-1636, 1637, (5, 4))
    blocks = alphabet.Blocks(*(rng.integers(0, top, (3, 5)) for top in (121, 121, 4, 8)))
    found = kernel.icosian_map(x, blocks.codes(), np.arange(5)[None], 4).reshape(3, 4)
    (axis, negated), products = icosians.axis_and_sign(), kernel._products(x).tolist()
    for j, c in np.ndindex(3, 4):
        total = 0
        for k in range(5):
            g1, g2, m, e = (int(field[j, k]) for field in blocks)
            s1, s2 = (-1 if negated[g] else 1 for g in (g1, g2))
            total += (
                (4 + m) * s1 * ((4 * products[k][axis[g1]][c] + s1 * s2 * products[k][axis[g2]][c]) // 2 ** (e + 2))
            )
        assert found[j, c] == total
    assert relative_error(found / 4, icosians.hamilton(blocks.values(), x.astype(float)).sum(1)) < 0.01


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_possible_sums_do_not_wrap(tmp_path, gpu, sign):
    g, blocks = Graph(), np.tile(1.75 * 1.25 * np.array([0.5, -0.5, -0.5, -0.5]), (33, 41, 1))
    model = g.save(tmp_path / "m.onnx", g.MatMul(g.input("x", 164), expanded(blocks)))
    icosa.compile(model, tmp_path / "m.icosa", policy="integer")
    feeds = {"x": np.full((1, 164), sign * 1636, np.float32)}
    assert relative_error(icosa.load(tmp_path / "m.icosa").run(feeds)["y"], run_onnx(model, feeds)["y"]) < 1e-3
    assert_backends_agree(tmp_path / "m.icosa", feeds)


def test_outputs_of_very_different_sizes_keep_their_precision(tmp_path, rng):
    g, scales = Graph(), 10.0 ** np.arange(-6, 6)
    y = g.MatMul(g.input("x", 64), expanded(routed(12, 16) * scales[:, None, None]))
    model = g.save(tmp_path / "m.onnx", g.Div(g.Relu(y), scales.repeat(4)))
    report = icosa.compile(model, tmp_path / "m.icosa", policy="integer", data={"x": rng.normal(size=(50, 64))})
    assert report.manifest["export_gap"]["relative_rms"] < 0.11

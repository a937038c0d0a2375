"""The CUDA runtime: both schedules, arrays that stay on the device, and the driver's failures."""

import gc
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import has_gpu
from cuda.bindings.driver import CUresult
from simulated_gpu import SimulatedGpu
from support import Graph, Module, assert_backends_agree, served

import icosa
from icosa import nn
from icosa.backends import targets
from icosa.backends.codegen import device
from icosa.backends.kernels import block_kernel
from icosa.backends.targets import nvidia
from icosa.ir.artifact.container import Artifact
from icosa.runtime_cuda import driver, engine
from icosa.runtime_cuda.arrays import DeviceArray


@pytest.fixture
def artifact(small_lm):
    return small_lm / "model.icosa"


@pytest.fixture
def spread(monkeypatch, tmp_path):
    """Makes small steps count as wide, so that small models take the wide schedule."""
    monkeypatch.setenv("ICOSA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(block_kernel, "WIDE_BLOCKS", 64)
    monkeypatch.setattr(device, "WIDE_ELEMENTS", 200)


def launches(path):
    return targets.build(Artifact.load(path).program, targets.TARGETS["sm_90"]).launches


def on_device(array):
    gpu = driver.Device()
    result = DeviceArray.allocate(gpu, array.dtype, array.shape)
    with result.device.current():
        result.device.upload("array", array)
        result.device.wait()
    return result


def test_the_compiler_chooses_the_schedule(artifact, tmp_path):
    assert [launch.blocks for launch in launches(artifact)] == [0]
    wide = launches(served(tmp_path / "wide.icosa", nn.RoutedLinear(2048, 2048), precision="pair"))
    assert [launch.blocks for launch in wide] == [1, 32, 1]


def assert_generates_as_the_reference(artifact):
    prompts = [[1, 2, 3, 4], [9], [7, 7]]
    session, reference = icosa.load(artifact, "cuda"), icosa.load(artifact, "reference")
    assert session.generate(prompts, 2, seed=5) == [reference.generate(x, 2, 5 + n) for n, x in enumerate(prompts)]
    assert session.generate([3], 2) == reference.generate([3], 2)
    np.testing.assert_equal(session.save_state(), reference.save_state())


def test_narrow_streams_of_unequal_length(artifact, gpu):
    assert_generates_as_the_reference(artifact)


def test_wide_streams_of_unequal_length(artifact, gpu, spread):
    assert len(launches(artifact)) > 5
    assert_generates_as_the_reference(artifact)


class Chain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.map = nn.RoutedLinear(64, 64)

    def forward(self, push, x):
        return {"y": x + push, "next_x": self.map(x + push)}


def test_a_graph_holds_several_steps(tmp_path, rng, gpu, spread, monkeypatch):
    """Each call takes two graphs of three steps, and then one of a single step."""
    path = served(tmp_path / "m.icosa", Chain(), *torch.zeros(2, 2, 64))
    monkeypatch.setattr(engine, "_GRAPH_KERNELS", 3 * (len(launches(path)) - 1))
    session, reference = icosa.load(path, "cuda"), icosa.load(path, "reference")
    for pushes in rng.normal(size=(2, 7, 64)):
        np.testing.assert_equal(session.run({"push": pushes}), reference.run({"push": pushes}))
    assert gpu is None or (gpu.calls["cuGraphInstantiate"], gpu.calls["cuGraphLaunch"]) == (2, 6)


def test_no_token_makes_a_round_trip(artifact, spread, monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    session = icosa.load(artifact, "cuda")
    gpu.calls.clear()
    session.run({"token": [1, 2, 3]})
    assert (gpu.calls["cuStreamSynchronize"], gpu.calls["cuGraphLaunch"]) == (1, 3)
    session.run({"token": [4, 5, 6]})
    assert gpu.calls["cuGraphInstantiate"] == 1


def convolution(m, x):
    y = m.conv(x).relu()
    return y / (1 + y.sum((2, 3), keepdim=True))


@pytest.mark.parametrize(
    ("model", "shape", "options"),
    [
        (lambda: nn.RoutedLinear(80, 2200, 0.5), (80,), {}),
        (lambda: nn.TopKLinear(80, 1100, 0.3), (80,), {}),
        (lambda: nn.TopKLinear(160, 24, 0.5), (3, 160), {}),
        (lambda: nn.RoutedLinear(64, 64), (64,), {"activations": "icosian"}),
        (lambda: Module(convolution, conv=torch.nn.Conv2d(4, 8, 2)), (4, 7, 7), {}),
    ],
)
def test_the_wide_schedule_gives_the_references_integers(tmp_path, gpu, spread, model, shape, options):
    x = torch.randn(2, *shape)
    path = served(tmp_path / "m.icosa", model(), x, **options)
    assert max(launch.blocks * launch.rows for launch in launches(path)) > 1 or options
    assert_backends_agree(path, {"x": x[: 1 + (len(shape) == 1)].numpy()})


def test_streams_that_outgrow_shared_memory_are_served_in_waves(tmp_path, rng, gpu, monkeypatch):
    g = Graph()
    path = served(tmp_path / "m.icosa", g.save(tmp_path / "m.onnx", g.Relu(g.input("x", 17_000))))
    monkeypatch.setattr(engine, "_WAVE_STREAMS", 2)
    assert_backends_agree(path, {"x": rng.normal(size=(3, 17_000))})


def test_a_static_map_has_no_bank_conflicts_and_wastes_no_sector(tmp_path, monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    gpu.counts = counts = Counter()
    artifact = served(tmp_path / "m.icosa", nn.RoutedLinear(256, 2048), precision="pair")
    icosa.load(artifact, "cuda").run({"x": np.ones((1, 256))})
    for access in (("shared", "load", 8), ("shared", "store", 8), ("global", "load", 16)):
        assert counts[*access, "cost"] == counts[*access, "least"] > 0
    assert counts["global", "load", 16, "cost"] * 32 == 4 * 512 * 16


def test_a_small_map_reads_its_parts_without_bank_conflicts(tmp_path, monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    gpu.counts = counts = Counter()
    icosa.load(served(tmp_path / "m.icosa", nn.RoutedLinear(64, 256, 1)), "cuda").run({"x": np.ones((1, 64))})
    assert counts["shared", "load", 8, "cost"] == counts["shared", "load", 8, "least"] > 6 * 64


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
def test_no_kernel_spills(artifact, spread, architecture):
    binary = targets.build(Artifact.load(artifact).program, targets.TARGETS[architecture])
    text = nvidia.disassemble(nvidia.assemble(binary.code, architecture))
    assert "LDG.E.128" in text
    assert "STL" not in text


def test_arrays_can_stay_on_the_device(tmp_path, gpu, rng):
    def forward(m, x):
        return {"y": m.map(x), "best": x.argmax(1)}

    x = rng.normal(size=(3, 32)).astype(np.float32)
    path = served(tmp_path / "m.icosa", Module(forward, map=nn.RoutedLinear(32, 16)), torch.tensor(x))
    session = icosa.load(path, "cuda")
    for raw in (False, True):
        found = session.run({"x": on_device(x)}, raw)
        assert all("data" in y.__cuda_array_interface__ for y in found.values())
        np.testing.assert_equal({name: np.asarray(y) for name, y in found.items()}, icosa.load(path).run({"x": x}, raw))
    for bad, message in ((x * np.nan, "x has a NaN"), (x.astype(float), "must be float32")):
        with pytest.raises(icosa.IcosaError, match=message):
            session.run({"x": on_device(bad)})
    del session
    gc.collect()
    assert np.asarray(found["best"]).tolist() == x.argmax(1).tolist()


def test_tokens_on_the_device_are_checked(artifact, gpu):
    session = icosa.load(artifact, "cuda")
    np.testing.assert_equal(session.run({"token": on_device(np.array([7]))}), session.run({"token": [7]}))
    with pytest.raises(icosa.IcosaError, match="from 0 to 255"):
        session.run({"token": on_device(np.array([256]))})


@pytest.mark.skipif(not (has_gpu() and torch.cuda.is_available()), reason="it needs a GPU, and PyTorch built for it")
def test_it_shares_a_process_with_pytorch(tmp_path, gpu):
    path, x = served(tmp_path / "m.icosa", nn.RoutedLinear(2048, 2048)), torch.randn(4, 2048, device="cuda")
    y = torch.as_tensor(icosa.load(path, "cuda").run({"x": x * 2})["output"], device="cuda")
    np.testing.assert_array_equal((y + 0).cpu(), icosa.load(path).run({"x": x.cpu() * 2})["output"])
    with pytest.raises(icosa.IcosaError, match="contiguous"):
        icosa.load(path, "cuda").run({"x": x.T.contiguous().T})


def test_compile_and_parity_measure_on_cuda(tmp_path, gpu, rng):
    model, data = nn.RoutedLinear(32, 16), {"x": rng.normal(size=(4, 32))}
    for backend in ("cpu", "cuda"):
        icosa.compile(model, tmp_path / backend, policy="integer", data=data, backend=backend)
    assert (tmp_path / "cpu").read_bytes() == (tmp_path / "cuda").read_bytes()
    launched = len(gpu.launches) if gpu else 0
    reports = [icosa.parity(tmp_path / "cpu", model, data=data, backend=x).to_json() for x in ("cpu", "cuda")]
    assert reports[0] == reports[1]
    assert gpu is None or len(gpu.launches) > launched > 0


def test_nothing_leaks_over_a_thousand_loads(tmp_path, monkeypatch, spread):
    gpu, g = SimulatedGpu(monkeypatch), Graph()
    loaded = Artifact.load(served(tmp_path / "m.icosa", g.save(tmp_path / "m.onnx", g.Relu(g.input("x", 200)))))
    for load in range(1000):
        session = icosa.Session(loaded, "cuda")
        if load % 500 == 0:
            session.run({"x": on_device(np.ones((1, 200), np.float32))})
            session.run({"x": np.ones((2, 200))})
    assert gpu.leaks()
    del session
    gc.collect()
    assert (gpu.calls["cuModuleLoadData"], gpu.calls["cuGraphInstantiate"], gpu.leaks()) == (1000, 4, [])


def test_every_driver_failure_is_reported_and_leaks_nothing(tmp_path, monkeypatch, spread):
    gpu, g = SimulatedGpu(monkeypatch), Graph()
    path = served(tmp_path / "m.icosa", g.save(tmp_path / "m.onnx", g.Relu(g.input("x", 200))))

    def serve():
        icosa.load(path, "cuda").run({"x": on_device(np.ones((2, 200), np.float32))})

    serve()
    releases = ("Destroy", "Free", "Unload", "Release", "PopCurrent", "PushCurrent", "PointerGet")
    calls = [name for name in gpu.calls if not any(word in name for word in releases)]
    assert len(calls) > 15
    for name in calls:
        gpu.failing, gpu.downloads = {name: CUresult.CUDA_ERROR_UNKNOWN}, []
        with pytest.raises(icosa.IcosaError, match=f"{name}: CUDA_ERROR_UNKNOWN"):
            serve()
    gpu.failing = {}
    gc.collect()
    assert gpu.leaks() == []


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"capability": (7, 5)}, "this GPU is sm_75"),
        ({"capability": (99, 0)}, "does not know the GPU sm_990"),
        ({"version": 12040}, "serves CUDA 12, and ptxas needs 13"),
        ({"memory": 99}, "out of memory"),
        ({"failing": {"cuInit": CUresult.CUDA_ERROR_NO_DEVICE}}, "the driver found none"),
    ],
)
def test_an_unfit_gpu_is_named(artifact, monkeypatch, fault, message):
    SimulatedGpu(monkeypatch, **fault)
    with pytest.raises(icosa.IcosaError, match=message):
        icosa.load(artifact, "cuda")

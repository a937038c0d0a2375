import gc
import os
from functools import cache

import numpy as np
import pytest
import torch
from simulated_gpu import SimulatedGpu

import icosa
from icosa import nn
from icosa.runtime_cuda.driver import Device


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("device")


def pytest_collection_finish():
    """Compiling makes many small objects. By default, searching them for cycles takes a tenth of the run."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ICOSA_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@cache
def has_gpu():
    try:
        Device()
    except icosa.IcosaError:
        return False
    return True


@pytest.fixture
def gpu(monkeypatch):
    """The cuda backend runs on a GPU where there is one, and otherwise in the PTX interpreter."""
    return None if has_gpu() else SimulatedGpu(monkeypatch)


@pytest.fixture(scope="session")
def small_lm(tmp_path_factory):
    """A checkpoint folder with every kind of layer, and its artifact."""
    torch.manual_seed(1)
    folder = tmp_path_factory.mktemp("small_lm")
    mix = [nn.CausalConv(32, 3), nn.RoutedLinear(32, 96, 0.5, bias=True), nn.Recurrence(32)]
    feed = [nn.TopKLinear(32, 64, 0.5), nn.GatedUnit()]
    model = nn.Sequential(
        nn.Embedding(256, 32),
        *(nn.Residual(nn.RMSNorm(32), *branch) for branch in (mix, feed)),
        nn.RoutedLinear(32, 256, 0.5),
        nn.Head(),
    )
    nn.save(model, folder / "checkpoint")
    icosa.compile(folder / "checkpoint", folder / "model.icosa", policy="integer", precision="pair")
    return folder

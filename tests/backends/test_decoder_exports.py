"""A model with a loop, a cache and a contraction gives the reference's integers as an object and as ONNX."""

import freestanding
import numpy as np
import pytest
from decoder import decoder, decoder_inputs
from object_exports import STEPS, assert_references, input_records
from onnx_exports import NEITHER_OR_ALL, assert_exact
from support import served

import icosa
from icosa.ir.artifact.container import Artifact


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    path = served(folder / "m.icosa", decoder(folder / "m.onnx", np.random.default_rng(1)))
    assert {"loop", "update", "contract"} <= {node.op for node in Artifact.load(path).program.nodes}
    return path


@pytest.mark.parametrize("target", ["rv32i", "aarch64"])
def test_as_an_object(tmp_path, rng, artifact, target):
    freestanding.need(target)
    icosa.export(artifact, tmp_path / "m.o", to="object", target=target)
    feeds = decoder_inputs(rng, 10)
    records, rows = input_records(artifact, feeds)
    words = np.frombuffer(freestanding.run(tmp_path, target, STEPS, rows.tobytes()), np.int32)
    assert_references(artifact, feeds, records.outputs.unpack(words[:-1].reshape(len(rows), -1)))


def test_as_onnx(rng, artifact):
    assert_exact(Artifact.load(artifact), rng, NEITHER_OR_ALL)

"""Lints, compiles, measures and times each ONNX file in a folder, beside ONNX Runtime.

    python benchmarks/models.py FOLDER [--data FOLDER] [--only NAME ...]

A model NAME.onnx is compiled with NAME.npz, NAME.npy or NAME.csv if that lies beside it or under `--data`. Otherwise it
is compiled with no data, at the sizes that lint finds for its dynamic axes, and measured on random inputs. Times are
for one row on one core. ONNX Runtime has all its optimisations, and the faster of a plain call and bound buffers.
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import timing

import icosa
from icosa.frontend.source import open_source
from icosa.frontend.tensors import graph_inputs, numpy_type
from icosa.ir.errors import printable
from icosa.ir.ports import Layout, Port
from icosa.ir.types import Array
from icosa.measure.distance import relative_error
from icosa.measure.rows import Data
from icosa.serving.text import Text

type Arrays = dict[str, Array]
COLUMNS = "model", "lint", "compile, s", "data", "error", "artifact / source, KB", "icosa / ONNX Runtime, us"
_ROWS = 32  # the most on which the error is measured
_WIDE_RANGE = 1 << 18  # an integer input with no narrower range is given zeros and ones


def _random(port: Port, rng: np.random.Generator) -> Array:
    if port.is_float:
        return rng.standard_normal(port.node.shape)
    low, high = port.node.bounds
    return rng.integers(*((0, 2) if high - low > _WIDE_RANGE else (low, high + 1)), port.node.shape)


def _calls(path: Path, session: icosa.Session, data: Path | None) -> list[Arrays]:
    """The inputs of some single calls, in the model's own types. State is zero."""
    source, interface, rng = open_source(path), session.interface, np.random.default_rng(1)
    if data:
        layout = Layout.recorded(session.manifest)
        rows = Data.load(data, Text(), source).laid_out(layout).rows(interface)
        places = list(np.ndindex(rows.steps, rows.streams))[-_ROWS:]
        calls = [{name: x[place] for name, x in rows.inputs.items()} for place in places]
    else:
        calls = [{name: _random(port, rng) for name, port in interface.inputs.items()} for _ in range(_ROWS)]
    states = {name: np.zeros(port.node.shape) for name, port in interface.states.items()}
    types = {value.name: numpy_type(value) for value in graph_inputs(source.model.graph)}
    return [{name: np.array(x, types[name]) for name, x in (call | states).items()} for call in calls]


def _peer(path: Path) -> onnxruntime.InferenceSession | None:
    """It gets the model as icosa opens it, with QONNX ops and ZipMap in standard ops, which it can run and bind."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent.resolve()))
    try:
        model = open_source(path).model.SerializeToString()
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception:  # it lacks an op, and its errors share no base class
        return None


def _peer_outputs(peer: onnxruntime.InferenceSession, call: Arrays) -> Arrays:
    """The outputs that are arrays of numbers."""
    results = zip(peer.get_outputs(), peer.run(None, call), strict=True)
    return {output.name: y for output, y in results if isinstance(y, np.ndarray) and y.dtype.kind in "biuf"}


def _error(session: icosa.Session, peer: onnxruntime.InferenceSession, calls: list[Arrays]) -> float:
    """The relative RMS error of the worst output."""
    expected, served = [_peer_outputs(peer, call) for call in calls], list(map(session.run, calls))

    def joined(results: list[Arrays], name: str) -> Array:
        return np.concatenate([result[name].ravel() for result in results]).astype(np.float64)

    return max(relative_error(joined(expected, name), joined(served, name)) for name in expected[0].keys() & served[0])


def _peer_calls(peer: onnxruntime.InferenceSession, call: Arrays) -> dict[str, timing.Call]:
    binding, results = peer.io_binding(), _peer_outputs(peer, call)
    for name, x in call.items():
        binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(x))
    for name, y in results.items():
        binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(y))
    calls: dict[str, timing.Call] = {"plain": partial(peer.run, None, call)}
    with contextlib.suppress(RuntimeError):  # it refuses to bind an output whose shape the file declares wrongly
        peer.run_with_iobinding(binding)
        calls["bound"] = lambda _=results: peer.run_with_iobinding(binding)  # the default keeps the buffers alive
    return calls


def _guessed_shapes(path: Path) -> Mapping[str, tuple[int, ...]]:
    """Lint's sizes, for the inputs that have a dynamic axis after the first."""
    source = open_source(path)
    return {x.name: x.shape for x in source.read().program.inputs if None in source.input_shapes[x.name][1:]}


def _row(path: Path, data: Path | None, scratch: Path) -> list[str]:
    report = icosa.lint(path, policy="integer")
    if not report.ok:
        return [report.findings[0].message]
    artifact, shapes = scratch / "model.icosa", None if data else _guessed_shapes(path)
    start = time.process_time()
    try:
        icosa.compile(path, artifact, policy="integer", data=data, shape=shapes)
    except icosa.RuleError as refusal:
        return ["clean", f"refused: {refusal.report.findings[0].message}"]
    seconds = time.process_time() - start

    session, peer = icosa.load(artifact), _peer(path)
    calls = _calls(path, session, data)
    contestants = {"icosa": partial(session.run, calls[0])} | (_peer_calls(peer, calls[0]) if peer else {})
    times = timing.race(contestants, 1)
    own = times.pop("icosa")
    source_bytes = sum(file.stat().st_size for file in (path, Path(f"{path}.data")) if file.exists())
    return [
        "clean",
        f"{seconds:.1f}",
        "given" if data else "none",
        f"{_error(session, peer, calls):.4f}" if peer else "-",
        f"{artifact.stat().st_size / 1000:,.0f} / {source_bytes / 1000:,.0f}",
        f"{own:,.0f} / " + (f"{min(times.values()):,.0f}" if peer else "-"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, help="where the data files lie")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of the models to run")
    given = parser.parse_args()
    paths = [path for path in sorted(given.folder.glob("*.onnx")) if any(part in path.stem for part in given.only)]
    if not paths:
        parser.error(f"{given.folder} has no such .onnx file")
    timing.use_one_core()
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    for path in paths:
        files = ((given.data or given.folder) / f"{path.stem}.{end}" for end in ("npz", "npy", "csv"))
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ICOSA_CACHE_DIR"] = scratch  # so that the compile builds its machine code
            try:
                cells = _row(path, next(filter(Path.exists, files), None), Path(scratch))
            except icosa.IcosaError as error:
                cells = [f"error: {error}"]
        print(printable(f"| {path.stem} | {' | '.join(cells)} |"), flush=True)


if __name__ == "__main__":
    main()

"""Times contestants side by side: in turn, for several rounds, on one core."""

import os
import statistics
import time
from collections.abc import Callable, Mapping

import onnx
import onnxruntime

ROUNDS = 21


def use_one_core() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def ort_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def race(contestants: Mapping[str, Callable[[], object]], units: int) -> dict[str, float]:
    """Median microseconds a unit, where one call does `units` of work."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(ROUNDS + 1):
        for name, work in contestants.items():
            start = time.perf_counter()
            work()
            times[name].append((time.perf_counter() - start) / units * 1e6)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def report(title: str, times: Mapping[str, float]) -> None:
    fastest_peer = min(time_ for name, time_ in times.items() if not name.startswith("icosa"))
    print(f"\n{title}\n\n| | microseconds | a second | against the fastest peer |\n|---|---|---|---|")
    for name, time_ in times.items():
        print(f"| {name} | {time_:.1f} | {1e6 / time_:,.0f} | {fastest_peer / time_:.2f}x |")

"""Pretrained transformers beside their peers: a decoder against llama.cpp, and an encoder against ONNX Runtime.

    python benchmarks/pretrained.py text.txt --decoders pair.icosa triple.icosa --encoders mini.icosa

The artifacts are compiled beforehand, the decoders with `--data text.txt`. Both tools calibrate on the text's first
quarter, and their KL from the float model is measured on its last tokens. All contestants take turns on the same cores.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import plot
import timing
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from peer_llama import Llama, quantised
from scipy.special import log_softmax

import icosa

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_ONNX = "Xenova/all-MiniLM-L6-v2"
FORMATS = "Q4_0", "Q4_K_M", "Q5_K_M", "Q8_0"
THREADS, CONTEXTS, LENGTHS = (1, 2), (128, 1024), (16, 128)
WINDOW, WINDOWS, PROMPT, DECODED, SENTENCES = 512, 2, 256, 12, 32
type Tokens = list[int]


class Served:
    """An artifact with the methods of `Llama`."""

    def __init__(self, path: Path, threads: int) -> None:
        self._session, self._saved = icosa.load(path, threads=threads), {}

    def rewind(self, held: int) -> None:
        """The first call for a length must find exactly that many tokens read."""
        if not held:
            self._session.reset()
        elif held in self._saved:
            self._session.restore_state(self._saved[held])
        else:
            self._saved[held] = self._session.save_state()

    def read(self, tokens: Tokens, scored: int = 1) -> np.ndarray:
        if scored > 1:
            return self._session.step({"input_ids": np.array(tokens)})["logits"]
        return self._session.step(tokens[0])["logits"] if len(tokens) == 1 else self._session.probabilities(tokens)


type Stream = Served | Llama


def _table(title: str, rows: Mapping[str, Mapping[str, str]]) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row[column] for column in columns)} |", flush=True)


def _divergence(stream: Stream, windows: Sequence[Tokens], expected: Sequence[np.ndarray]) -> dict[str, float]:
    gaps, agreements = [], []
    for window, before in zip(windows, expected, strict=True):
        stream.rewind(0)
        after = log_softmax(stream.read(window, len(window)), 1)
        gaps.extend((np.exp(before) * (before - after)).sum(1, dtype=float))
        agreements.extend(before.argmax(1) == after.argmax(1))
    return {"KL": np.mean(gaps), "error": np.std(gaps) / len(gaps) ** 0.5, "top-1": np.mean(agreements)}


def _timed(stream: Stream, held: int, calls: Iterable[Tokens]) -> float:
    """Microseconds a token, for calls that follow `held` tokens."""
    stream.rewind(held)
    start, count = time.perf_counter(), 0
    for tokens in calls:
        stream.read(tokens)
        count += len(tokens)
    return (time.perf_counter() - start) / count * 1e6


def _speeds(streams: Mapping[str, Sequence[Stream]], tokens: Tokens, rounds: int) -> dict[str, dict[str, float]]:
    """Tokens a second, by the kind of work. A contestant with several streams counts with its fastest."""
    works = {f"at {held}": (held, [[token] for token in tokens[held : held + DECODED]]) for held in CONTEXTS}
    every = {(name, number): x for name, own in streams.items() for number, x in enumerate(own)}
    speeds = {}
    for work, (held, calls) in (works | {"prompt": (0, [tokens[:PROMPT]])}).items():
        for stream in every.values() if held else ():
            stream.rewind(0)
            stream.read(tokens[:held])
        times = timing.medians({key: partial(_timed, x, held, calls) for key, x in every.items()}, rounds)
        speeds[work] = {name: 1e6 / min(t for (own, _), t in times.items() if own == name) for name in streams}
    return speeds


def _first_token(artifact: Path) -> float:
    """Seconds from starting the command, with the machine code in the cache."""
    command = [sys.executable, "-m", "icosa", "run", artifact, "--prompt", "Why is the sky blue?", "--tokens", "1"]
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def decoders(artifacts: Sequence[Path], text: str, options: argparse.Namespace) -> None:
    folder = Path(snapshot_download(options.decoder, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids
    windows = np.reshape(tokens[-WINDOWS * WINDOW :], (WINDOWS, WINDOW)).tolist()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = [model(torch.tensor([window])).logits[0].log_softmax(1).numpy() for window in windows]
    peers = quantised(folder, text[: len(text) // 4], FORMATS, options.work / folder.name)
    files = {path.stem: path for path in artifacts} | peers

    gaps, speeds = {}, {}
    for threads in THREADS:
        with timing.cores(threads):
            streams: dict[str, Sequence[Stream]] = {path.stem: [Served(path, threads)] for path in artifacts}
            streams |= {name: [Llama(path, threads, flash) for flash in (False, True)] for name, path in peers.items()}
            gaps = gaps or {name: _divergence(own[0], windows, expected) for name, own in streams.items()}
            speeds[threads] = _speeds(streams, tokens, options.rounds)

    def row(name: str) -> dict[str, str]:
        gap = gaps[name]
        cells = {"MB": f"{files[name].stat().st_size / 1e6:.0f}", "KL": f"{gap['KL']:.4f} ± {gap['error']:.4f}"}
        rates = {f"{work}, {n}T": f"{x[name]:.0f}" for n, works in speeds.items() for work, x in works.items()}
        return cells | {"top-1": f"{gap['top-1']:.1%}"} | rates

    _table("Tokens/s", {name: row(name) for name in files})
    for peer in peers:
        as_close = [path.stem for path in artifacts if gaps[path.stem]["KL"] <= gaps[peer]["KL"]]
        best = max(as_close, key=speeds[1][f"at {CONTEXTS[0]}"].__getitem__, default=None)
        ratios = (f"{x[best] / x[peer]:.2f}x {work}, {n}T" for n, works in speeds.items() for work, x in works.items())
        print(f"At {peer}'s KL or better: " + (f"{best}, {'; '.join(ratios)}" if best else "no artifact"))
    print(f"First token from a cached artifact: {min(_first_token(artifacts[0]) for _ in range(3)):.2f} s")

    rates = speeds[1][f"at {CONTEXTS[0]}"]
    series = {"icosa": [path.stem for path in artifacts], "llama.cpp": list(peers)}
    points = {tool: [(name, gaps[name]["KL"], rates[name]) for name in names] for tool, names in series.items()}
    title = f"{options.decoder}, one thread, {CONTEXTS[0]} tokens of context"
    options.plot.write_text(plot.scatter(title, points, "KL from the float model, in nats", "tokens/s"), "utf-8")


def _encoder_peer(name: str, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(name, "onnx/model.onnx"), settings)

    def embed(tokens: np.ndarray) -> np.ndarray:
        feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        mean = session.run(None, feeds)[0].mean(1)
        return mean / np.linalg.norm(mean)

    return embed


def encoders(artifacts: Sequence[Path], text: str, options: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    sentences = [x for x in text.replace("\n", " ").split(". ") if x][-SENTENCES:]
    tokens = partial(tokenizer, truncation=True, return_tensors="np")
    peer = _encoder_peer(ENCODER_ONNX, 1)
    expected = np.vstack([peer(tokens(x, max_length=256).input_ids) for x in sentences])
    rows = {}
    for path in artifacts:
        cosines = (icosa.load(path).embed(sentences) * expected).sum(1)
        rows[path.stem] = {"mean cosine": f"{cosines.mean():.4f}", "least": f"{cosines.min():.4f}"}
    rows["ONNX Runtime float32"] = {"mean cosine": "", "least": ""}
    for threads in THREADS:
        with timing.cores(threads):
            sessions = [icosa.load(path, threads=threads) for path in artifacts]
            peer = _encoder_peer(ENCODER_ONNX, threads)
            for length in LENGTHS:
                ids = tokens(text[:4000], max_length=length).input_ids
                calls = [*(partial(session.run, {"input_ids": ids}) for session in sessions), partial(peer, ids)]
                samplers = {name: partial(_after_a_rest, timing.Warm(x)) for name, x in zip(rows, calls, strict=True)}
                for name, microseconds in timing.medians(samplers, options.rounds).items():
                    rows[name][f"{length} tokens, {threads}T"] = f"{microseconds / 1e3:.1f}"
    _table("Milliseconds a text", rows)


def _after_a_rest(sample: timing.Sampler) -> float:
    """ONNX Runtime's threads spin for a while after a call, on the cores that the next contestant needs."""
    time.sleep(0.2)
    return sample()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--decoders", type=Path, nargs="+", help="artifacts of the decoder")
    parser.add_argument("--encoders", type=Path, nargs="+", help=f"artifacts of {ENCODER}")
    parser.add_argument("--decoder", default=DECODER, help="its name on the hub")
    parser.add_argument("--work", type=Path, default=timing.BUILD / "gguf", help="keeps llama.cpp's files")
    parser.add_argument("--plot", type=Path, default=timing.BUILD / "pretrained.svg")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")
    if options.decoders:
        decoders(options.decoders, text, options)
    if options.encoders:
        encoders(options.encoders, text, options)


if __name__ == "__main__":
    main()

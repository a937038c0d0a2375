"""The verb `run`: generates text, reads texts with an encoder, or runs a model on a file of arrays."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError, printable
from icosa.ir.types import Array
from icosa.reports.formatting import counted
from icosa.serving import arrays, data_files
from icosa.serving.session import Session

USAGE = "give either --prompt, or both --input and --output"


def _generate(session: Session, prompt: str, options: Mapping[str, Any]) -> None:
    """Prints the text as it comes. The time that printing takes is not counted."""
    stream = session.stream(prompt, **options)
    seconds, start = 0.0, time.perf_counter()
    pending = "" if options.get("chat") else prompt
    for text in stream:
        seconds += time.perf_counter() - start
        print(printable(pending + text, keep="\n\t"), end="", flush=True)
        pending, start = "", time.perf_counter()
    seconds += time.perf_counter() - start
    print(printable(pending, keep="\n\t"), flush=True)

    progress = stream.progress
    if progress.made:
        seconds -= progress.reading_seconds
        speed = f"{counted(progress.made, 'token')} in {seconds:.3f} s: {progress.made / seconds:,.0f} tokens/s"
        if session.interface.longest:
            speed += f", after a prompt of {len(progress.prompt):,} in {progress.reading_seconds:.3f} s"
        print(speed, file=sys.stderr)


def _described(session: Session, text: str, results: Mapping[str, Array]) -> dict[str, Any]:
    """One text's outputs for JSON, with a classifier's label. Floats have the fewest digits that identify them."""
    facts: dict[str, Any] = {"text": text}
    labels, scores = session.text.conventions.labels, results.get("logits")
    if scores is not None and scores.shape[-1] == len(labels) > 1:
        chosen = scores.argmax(-1)
        facts["label"] = [labels[x] for x in chosen] if chosen.ndim else labels[chosen]
    for name, values in results.items():
        facts[name] = (values.astype(str).astype(float) if values.dtype.kind == "f" else values).tolist()
    return facts


def _json_lines(session: Session, texts: list[str]) -> Iterator[str]:
    """Each text is served alone, so that an output for each token has that text's own length."""
    for text in texts:
        results = {name: rows[0] for name, rows in session.run(text).items()}
        yield json.dumps(_described(session, text, results))


def run(
    session: Session,
    prompt: str | None,
    input_: Path | None,
    output: Path | None,
    raw: bool,
    generating: Mapping[str, Any],
) -> None:
    """Takes one of `prompt` and `input_`. `generating` holds the given options that only generation has."""
    is_encoder = session.interface.encoder
    if prompt is not None and not is_encoder:
        if output or raw:
            raise IcosaError(USAGE)
        _generate(session, prompt, generating)
        return
    if generating:
        option = next(iter(generating)).replace("_", "-")
        raise IcosaError(f"--{option} is for generating text, from a language model with --prompt")

    inputs: list[str] | dict[str, Array]
    if input_ is None:
        inputs = [prompt or ""]
    elif is_encoder and input_.suffix.lower() != ".npz":
        inputs = files.read_text(input_).removesuffix("\n").split("\n")
    else:
        inputs = data_files.read_inputs(input_, session.interface)
    if output:
        arrays.write_npz(output, session.run(inputs, raw))
    elif isinstance(inputs, list) and not raw:
        for line in _json_lines(session, inputs):
            print(line)
    else:
        raise IcosaError("--raw needs --output" if isinstance(inputs, list) else USAGE)

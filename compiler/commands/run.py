"""The verb `run`: generates text, reads texts with an encoder, or runs a model on a file of arrays."""

import json
import sys
import time
import warnings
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
_SHOWN = "\n\t\xa0\u200c\u200d\u202f\u3000"  # the spaces and joiners of ordinary text, which Python calls unprintable


def _print_stream(stream: Iterator[str], prompt: str) -> float:
    """Prints the prompt, and then the text as it comes. Gives the seconds that were not spent printing."""
    seconds, pending, start = 0.0, prompt, time.perf_counter()
    for text in stream:
        seconds += time.perf_counter() - start
        print(printable(pending + text, _SHOWN), end="", flush=True)
        pending, start = "", time.perf_counter()
    seconds += time.perf_counter() - start
    print(printable(pending, _SHOWN), flush=True)
    return seconds


def _generate(session: Session, prompt: str, options: Mapping[str, Any]) -> None:
    stream = session.stream(prompt, **options)
    with warnings.catch_warnings(record=True) as held:  # they would break into the text's line
        seconds = _print_stream(stream, "" if options.get("chat") else prompt)
    for warning in held:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)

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


def _lines(path: Path) -> list[str]:
    if not (content := files.read_text(path)):
        raise IcosaError(f"{path} is empty: give an encoder one text on each line")
    return content.removesuffix("\n").split("\n")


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

    if input_ and (not is_encoder or data_files.holds_arrays(input_)):
        if not output:
            raise IcosaError(USAGE)
        inputs = data_files.read_inputs(input_, session.interface, session.manifest)
        arrays.write_npz(output, session.run(inputs, raw))
        return
    texts = _lines(input_) if input_ else [prompt or ""]
    if output:
        arrays.write_npz(output, session.run(texts, raw))
    elif raw:
        raise IcosaError("--raw writes arrays, so it needs --output")
    else:
        for text in texts:  # each is served alone, so that an output for each token has that text's own length
            results = {name: rows[0] for name, rows in session.run(text).items()}
            print(json.dumps(_described(session, text, results)))

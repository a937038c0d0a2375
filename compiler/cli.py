"""The command line. Exit 0: clean. 1: a rule or a bar failed. 2: bad input or usage.

Each verb imports what it needs, so that `icosa run` starts quickly.
"""

import gc
import io
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import icosa
from icosa.ir.errors import IcosaError, printable

if TYPE_CHECKING:
    from icosa.progress import Listener
    from icosa.reports.report import Report

_SETTINGS: dict[str, Any] = {"no_args_is_help": True, "add_completion": False, "rich_markup_mode": None}
app = typer.Typer(
    help="Compile a trained float model to an integer program with no float and no multiply.",
    pretty_exceptions_enable=False,
    **_SETTINGS,
)
sheet_app = typer.Typer(help="Work with sheets, which register an experiment (D37).", **_SETTINGS)
app.add_typer(sheet_app, name="sheet")


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


class LintFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    SARIF = "sarif"


class ParityFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    HTML = "html"


Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .pt2 or .ir file, a checkpoint folder, or hf:NAME.")]
ArtifactPath = Annotated[Path, Argument(metavar="ARTIFACT", help="A file written by `icosa compile`.")]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Factory = Annotated[str | None, Option(help="module:function that builds the model for a weights file. It is run.")]
Trust = Annotated[bool, Option("--trust", help="Load a .pt2 file, which can run code that it holds.")]
Shapes = Annotated[list[str] | None, Option(metavar="NAME=1,576", help="Fix an input's dynamic axes.")]
States = Annotated[
    list[str] | None, Option(metavar="INPUT=OUTPUT", help="Declare state: that output is the input's next value.")
]
MaxLength = Annotated[
    int | None, Option(min=1, help="The longest sequence or cache. By default the model's own, up to 2,048.")
]
Force = Annotated[bool, Option("--force", help="Replace a file that is not this command's own kind of output.")]
PolicyName = Annotated[str, Option(help="lawful, lawful-multiply, integer, or a policy file.")]
SheetPath = Annotated[Path | None, Option(help="The sheet that registers this model.")]
Strict = Annotated[bool, Option("--strict", help="Make warnings errors, and refuse an unmeasured artifact.")]
Waivers = Annotated[
    list[str] | None, Option(metavar="RULE:REASON", help="Accept a rule's findings. The reason is recorded.")
]
Style = Annotated[Format, Option("--format", case_sensitive=False)]
Backend = Annotated[str, Option(help="cpu, cuda or reference.")]
Threads = Annotated[int, Option(help="CPU threads. They share out a batch, or one stream's wide maps.")]
CpuPath = Annotated[str | None, Option(help="A CPU path other than the fastest, such as x86-64-v3.")]
_ARRAYS = "An .npz keyed by input name, an .npy, a folder of .npy files, or CSV."
_DATA = Option(help=f"Held-out rows, with optional labels. {_ARRAYS} For a text model, UTF-8 text.")
_TARGETS = "x86-64-v4, x86-64-v3, x86-64, aarch64, rv32i, or a GPU such as sm_90."
_COLOURS = {"error[": "bold red", "warning[": "bold yellow", "waived[": "bold cyan"}


@contextmanager
def _working(doing: str) -> Iterator[Listener]:
    from icosa.status import showing_progress

    with showing_progress() as show:
        show(doing)
        yield show


def _assignments(option: str, given: list[str] | None) -> dict[str, str]:
    """Reads the `NAME=VALUE` pairs of an option that may be repeated."""
    pairs: dict[str, str] = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        if not name:
            raise IcosaError(f"{option} takes NAME=VALUE, not {text!r}")
        if pairs.setdefault(name, value) != value:
            raise IcosaError(f"{option} is given twice for {name}")
    return pairs


def _hints(shape: list[str] | None, state: list[str] | None, max_length: int | None) -> dict[str, Any]:
    """The keywords for what the user says of a model."""
    shapes = {}
    for name, sizes in _assignments("--shape", shape).items():
        try:
            shapes[name] = tuple(map(int, sizes.split(","))) if sizes else ()
        except ValueError:
            raise IcosaError(f"--shape takes whole numbers with commas between them, not {sizes!r}") from None
    return {"shape": shapes, "state": _assignments("--state", state), "max_length": max_length}


def _show(report: Report, style: str = "text") -> None:
    if style == "html":
        print(report.to_html().encode("ascii", "xmlcharrefreplace").decode())  # type: ignore[attr-defined]
    elif style != "text":
        print(json.dumps(report.to_json() if style == "json" else report.to_sarif(), indent=2))
    else:
        from rich.console import Console

        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        for line in str(report).splitlines():
            console.print(line, style=next((x for start, x in _COLOURS.items() if line.startswith(start)), None))
    if not report.ok:
        raise typer.Exit(1)


@app.command(epilog="Example: icosa lint model.onnx --select D23,D25")
def lint(
    model: Model,
    policy: PolicyName = "lawful",
    select: Annotated[str | None, Option(help="Only these decisions or rules, separated by commas.")] = None,
    sheet: SheetPath = None,
    strict: Strict = False,
    waive: Waivers = None,
    style: Annotated[LintFormat, Option("--format", case_sensitive=False)] = LintFormat.TEXT,
    factory: Factory = None,
    trust: Trust = False,
    shape: Shapes = None,
    state: States = None,
    max_length: MaxLength = None,
) -> None:
    """Report every rule that a model breaks."""
    options: dict[str, Any] = {"policy": policy, "sheet": sheet, "strict": strict, "factory": factory}
    options |= _hints(shape, state, max_length)
    with _working("linting"):
        report = icosa.lint(model, select=select or (), waive=waive or (), trust=trust, **options)
    _show(report, style)


@app.command("compile", epilog="Example: icosa compile model.onnx -o model.icosa --data rows.npz --sheet sheet.toml")
def compile_(
    model: Model,
    output: Output,
    data: Annotated[Path | None, _DATA] = None,
    sheet: SheetPath = None,
    policy: PolicyName = "lawful",
    strict: Strict = False,
    waive: Waivers = None,
    calibration: Annotated[
        str | None, Option(help="Data to fit the snap to: a file, none, or split (a quarter of --data).")
    ] = None,
    fresh: Annotated[Path | None, Option(help="Data never used in tuning, to measure a second gap on.")] = None,
    tokenizer: Annotated[Path | None, Option(help="A tokenizer.json to embed. By default, the model's own.")] = None,
    precision: Annotated[
        str, Option(help="pair, triple, full, or auto: for each map, the fewest bytes that meet the bar.")
    ] = "auto",
    snap: Annotated[str, Option(help="How weights are quantised: nearest, greedy or single.")] = "nearest",
    mantissa_bits: Annotated[int, Option(help="Mantissa bits in a block's scale: 2, or for comparison 0 or 1.")] = 2,
    activations: Annotated[str, Option(help="integer, or icosian to snap the maps' inputs too.")] = "integer",
    style: Style = Format.TEXT,
    factory: Factory = None,
    trust: Trust = False,
    shape: Shapes = None,
    state: States = None,
    max_length: MaxLength = None,
    force: Force = False,
    backend: Backend = "cpu",
) -> None:
    """Compile a model to one artifact.

    It checks the rules, lowers to integers and measures the export gap.
    """
    from icosa.reports.report import RuleError

    options: dict[str, Any] = {"data": data, "sheet": sheet, "policy": policy, "strict": strict, "snap": snap}
    options |= {"calibration": calibration, "fresh": fresh, "mantissa_bits": mantissa_bits, "activations": activations}
    options |= {"tokenizer": tokenizer, "backend": backend, "trust": trust, "force": force}
    options |= {"precision": precision} | _hints(shape, state, max_length)
    report: Report
    try:
        with _working("starting") as show:
            report = icosa.compile(model, output, waive=waive or (), factory=factory, progress=show, **options)
    except RuleError as error:
        report = error.report
    print(printable(f"wrote {output}" if report.ok else f"refused: {output} was not written"), file=sys.stderr)
    _show(report, style)


@app.command(epilog="Example: icosa ir model.onnx --after lower")
def ir(
    model: Annotated[Path, Argument(metavar="MODEL|ARTIFACT")],
    after: Annotated[str | None, Option(help="import, simplify, recognise (the default), lower or schedule.")] = None,
    target: Annotated[str | None, Option(help="The target whose schedule to print. By default, this CPU.")] = None,
    factory: Factory = None,
    trust: Trust = False,
    shape: Shapes = None,
    state: States = None,
    max_length: MaxLength = None,
) -> None:
    """Print a model's IR, or an artifact's served program."""
    hints = _hints(shape, state, max_length)
    with _working("importing"):
        text = icosa.show_ir(model, after=after, target=target, factory=factory, trust=trust, **hints)
    sys.stdout.write(text)


@app.command(epilog='Example: icosa run model.icosa --prompt "def " --tokens 200 --seed 1')
def run(
    artifact: ArtifactPath,
    prompt: Annotated[
        str | None, Option(help="Text for a language model to continue, or for an encoder to read.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Make the prompt a user's message, in the model's template.")] = False,
    tokens: Annotated[
        int | None, Option(min=0, help="The most tokens to generate. By default 200, and for a chat no limit.")
    ] = None,
    seed: Annotated[
        int | None, Option(help="Sample with this seed. With no sampling option, decoding is greedy.")
    ] = None,
    temperature: Annotated[float | None, Option(help="Sample at this temperature. 0 is greedy.")] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample among the fewest tokens that have this probability.")] = None,
    ignore_end: Annotated[bool, Option("--ignore-end", help="Go on past the model's end token.")] = False,
    input_: Annotated[Path | None, Option("--input", help=f"{_ARRAYS} For an encoder, a text on each line.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The .npz to write, keyed by output name.")] = None,
    raw: Annotated[bool, Option("--raw", help="Write the served integers and their exponents.")] = False,
    backend: Backend = "cpu",
    threads: Threads = 1,
    target: CpuPath = None,
    force: Force = False,
) -> None:
    """Generate text from an artifact, or run it on texts or arrays."""
    from concurrent.futures import ThreadPoolExecutor

    from icosa.commands import outputs
    from icosa.ir.artifact.container import Artifact

    with ThreadPoolExecutor(1) as pool:  # the file's checksum is taken while the runtime is imported
        opened = pool.submit(Artifact.open, artifact)
        from icosa.commands import run as running

    if (prompt is None) == (input_ is None):
        raise IcosaError(running.USAGE)
    if output:
        outputs.check_place(output, [artifact, input_])
        outputs.check_kind(output, outputs.RESULTS, force)
    options: dict[str, Any] = {"tokens": tokens, "seed": seed, "temperature": temperature, "top_k": top_k}
    options |= {"top_p": top_p, "chat": chat or None, "ignore_end": ignore_end or None}
    given = {name: value for name, value in options.items() if value is not None}
    running.run(icosa.Session(opened.result(), backend, threads, target), prompt, input_, output, raw, given)


@app.command(epilog="Example: icosa parity model.icosa model.onnx --data rows.npz")
def parity(
    artifact: ArtifactPath,
    model: Model,
    data: Annotated[Path, _DATA],
    style: Annotated[ParityFormat, Option("--format", case_sensitive=False)] = ParityFormat.TEXT,
    factory: Factory = None,
    trust: Trust = False,
    shape: Shapes = None,
    state: States = None,
    max_length: MaxLength = None,
    backend: Backend = "cpu",
) -> None:
    """Split the export gap by cause and by layer."""
    hints = _hints(shape, state, max_length)
    with _working("running the three models"):
        report = icosa.parity(artifact, model, data=data, factory=factory, trust=trust, backend=backend, **hints)
    _show(report, style)


@app.command(epilog="Example: icosa inspect model.icosa --format json")
def inspect(artifact: ArtifactPath, style: Style = Format.TEXT) -> None:
    """Verify an artifact and print what it records."""
    from icosa.reports.compile_report import manifest_text

    manifest = icosa.inspect(artifact)
    print(json.dumps(manifest, indent=2) if style == Format.JSON else manifest_text(manifest))


@app.command(epilog="Example: icosa audit model.icosa --target sm_90")
def audit(
    artifact: Annotated[Path, Argument(metavar="ARTIFACT|EXPORT", help="An artifact, or a file exported from one.")],
    target: Annotated[str | None, Option(help=_TARGETS)] = None,
    style: Style = Format.TEXT,
) -> None:
    """Prove that the machine code has no float or multiply."""
    with _working("building and disassembling"):
        report = icosa.audit(artifact, target)
    _show(report, style)


@app.command(epilog="Example: icosa export model.icosa --to object --target rv32i -o model.o")
def export(
    artifact: ArtifactPath,
    to: Annotated[str, Option(help="onnx, object (with a C header beside it), ptx or cubin.")],
    output: Output,
    target: Annotated[str | None, Option(help=_TARGETS)] = None,
    name: Annotated[
        str | None, Option(help="What an object's C names start with. By default, the output's stem.")
    ] = None,
    style: Style = Format.TEXT,
    force: Force = False,
) -> None:
    """Write the integer program in a form that runs without Python."""
    with _working("exporting"):
        report = icosa.export(artifact, output, to=to, target=target, name=name, force=force)
    _show(report, style)


@app.command(epilog="Example: icosa bench model.icosa --streams 64 --threads 2")
def bench(
    artifact: ArtifactPath,
    backend: Backend = "cpu",
    threads: Threads = 1,
    target: CpuPath = None,
    streams: Annotated[int, Option(help="Independent streams, served together.")] = 1,
    seconds: Annotated[float, Option(help="About how long to measure for.")] = 2,
    style: Style = Format.TEXT,
) -> None:
    """Time an artifact: speed, latency and bytes read."""
    with _working("timing"):
        report = icosa.bench(
            artifact, backend=backend, threads=threads, target=target, streams=streams, seconds=seconds
        )
    _show(report, style)


@app.command(epilog="Example: icosa codebook checkpoint --tensor 3.quaternion --svg axes.svg")
def codebook(
    rows: Annotated[Path, Argument(metavar="ROWS", help="An .npy file of rows [V, D], or a checkpoint.")],
    tensor: Annotated[str | None, Option(help="The checkpoint's tensor. Its last axis is D.")] = None,
    dim: Annotated[int | None, Option(help="Cut the last axis into rows of this many channels.")] = None,
    sample_agg: Annotated[
        str | None, Option(help="Joins the images of [images, patches, V, D]: mean, median, first or cat.")
    ] = None,
    patch_agg: Annotated[str | None, Option(help="Joins their patches: mean, median, first or cat.")] = None,
    patch_idx: Annotated[int | None, Option(help="Read only this patch.")] = None,
    threshold: Annotated[float, Option(help="The cosine below which two rows are opposite.")] = -0.9,
    mutual: Annotated[bool, Option("--mutual", help="Pair only rows that nominate each other.")] = False,
    seed: Annotated[int, Option(min=0, help="The seed of the random rows that stand for chance.")] = 0,
    compare: Annotated[Path | None, Option(help="An .npy file of another codebook's axes, to align with.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the axes to this .npy file.")] = None,
    svg: Annotated[Path | None, Option(help="Draw the codebook in this file.")] = None,
    style: Style = Format.TEXT,
    force: Force = False,
) -> None:
    """Measure rows as a projective codebook, against random rows."""
    options: dict[str, Any] = {"tensor": tensor, "dim": dim, "threshold": threshold, "mutual": mutual, "seed": seed}
    options |= {"sample_agg": sample_agg, "patch_agg": patch_agg, "patch_idx": patch_idx}
    with _working("collapsing"):
        report = icosa.codebook(rows, compare=compare, output=output, svg=svg, force=force, **options)
    _show(report, style)


@sheet_app.command("init", epilog="Example: icosa sheet init model.onnx --data rows.npz -o sheet.toml")
def sheet_init(
    model: Model,
    output: Output,
    data: Annotated[Path | None, _DATA] = None,
    factory: Factory = None,
    trust: Trust = False,
    shape: Shapes = None,
    state: States = None,
    max_length: MaxLength = None,
    force: Force = False,
) -> None:
    """Draft a sheet. `compile` accepts it unedited, with the status `candidate`."""
    hints = _hints(shape, state, max_length)
    with _working("hashing the weights"):
        icosa.draft_sheet(model, output, data=data, factory=factory, trust=trust, force=force, **hints)
    print(printable(f"wrote {output}"), file=sys.stderr)


@app.command(epilog="Example: icosa explain dense-contraction")
def explain(
    rule: Annotated[
        str | None, Argument(metavar="RULE", help="A rule, or a decision such as D25. By default, all.")
    ] = None,
) -> None:
    """Say what a rule forbids and how to meet it."""
    from icosa.rules.catalogue import RULES, select_rules

    print("\n\n".join(x.describe() for x in (select_rules([rule]) if rule else RULES.values())))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows would otherwise take the ANSI code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    gc.set_threshold(100_000)  # a graph is very many small objects, and none is garbage
    warnings.showwarning = lambda message, *_, **__: print(printable(f"warning: {message}"), file=sys.stderr)
    try:
        app(prog_name="icosa")
    except (IcosaError, OSError, MemoryError) as error:
        if report := getattr(error, "report", None):
            print(report, file=sys.stderr)
            sys.exit(1)
        print(printable(f"error: {str(error) or 'out of memory'}"), file=sys.stderr)
        sys.exit(2)

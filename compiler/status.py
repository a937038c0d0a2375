"""Shows a command's progress on stderr: as one live line on a terminal, and as a plain line now and then in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from icosa.progress import Listener, reporting

LOG_SECONDS = 5.0  # before a log's first line, and between its lines


@contextmanager
def _live_line(stream: TextIO) -> Iterator[Listener]:
    from rich.console import Console
    from rich.text import Text

    with Console(file=stream).status("starting") as status:
        yield lambda message: status.update(Text(message))


@contextmanager
def _log_lines(stream: TextIO) -> Iterator[Listener]:
    """A thread writes the lines, so that a long step is reported while it runs, and not after it."""
    start, finished, latest = time.monotonic(), threading.Event(), ""

    def listen(message: str) -> None:
        nonlocal latest
        latest = message

    def write_lines() -> None:
        written = ""
        while not finished.wait(LOG_SECONDS):
            if latest != written:
                written = latest
                with suppress(OSError):  # a closed pipe is no reason to disturb the work
                    print(f"[{time.monotonic() - start:.0f} s] {written}", file=stream, flush=True)

    writer = threading.Thread(target=write_lines, daemon=True)
    writer.start()
    try:
        yield listen
    finally:
        finished.set()
        writer.join()


@contextmanager
def showing_progress() -> Iterator[Listener]:
    """Shows every message of progress in this block, and gives the listener that does so."""
    stream = sys.stderr  # PyTorch's exporter is silenced by replacing it for a while
    display = _live_line if stream.isatty() else _log_lines
    with display(stream) as listener, reporting(listener):
        yield listener

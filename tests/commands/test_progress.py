"""Long commands say what they are doing, and short ones stay silent in a log."""

import io
import itertools
import re
import sys
import threading
from types import SimpleNamespace

from icosa import progress, status


class Log(io.StringIO):
    def __init__(self):
        super().__init__()
        self.flushed = threading.Event()

    def flush(self):
        self.flushed.set()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_estimate_follows_the_cost_of_what_is_left(monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 0, 10, 40]).__next__))
    messages = []
    with progress.reporting(messages.append):
        assert list(progress.tracked([1, 3, 36], "snapping", cost=float)) == [1, 3, 36]
    assert messages == ["snapping: 1 of 3", "snapping: 2 of 3, about 6 min left", "snapping: 3 of 3, about 6 min left"]


def test_an_inner_loop_leaves_the_outer_estimate_showing():
    messages = []
    with progress.reporting(messages.append):
        for outer in ("ab", "a"):
            for _ in progress.tracked(outer, "outer"):
                assert list(progress.tracked("c", "inner")) == ["c"]
    assert messages == ["outer: 1 of 2", "outer: 2 of 2", "outer: 1 of 1", "inner: 1 of 1"]


def test_a_quick_command_logs_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := Log())
    with status.showing_progress():
        progress.say("snapping")
    assert not log.getvalue()


def test_a_log_gets_a_plain_line_during_a_long_step(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := Log())
    monkeypatch.setattr(status, "LOG_SECONDS", 0.05)
    with status.showing_progress():
        for message in itertools.chain(map(str, range(1000)), ["building"]):
            progress.say(message)
        while "building" not in log.getvalue():
            assert log.flushed.wait(10)
            log.flushed.clear()
    *earlier, last = log.getvalue().splitlines()
    assert re.fullmatch(r"\[\d+ s\] building", last)
    assert len(earlier) < 10


def test_a_terminal_shows_a_message_as_text(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    with status.showing_progress():
        progress.say("reading [/bold]")
    assert "reading [/bold]" in terminal.getvalue()

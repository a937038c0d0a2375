"""Turns a conversation into a prompt with the model's chat template, which is a stranger's code."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from icosa.ir.errors import IcosaError, first_line
from icosa.serving.text import MISSING_PACKAGE, Conventions

type Conversation = Sequence[Mapping[str, Any]]  # messages, each with a `role` and a `content`

_RENDERER = Path(__file__).with_name("chat_renderer.py")
_SECONDS = 10
_ADDED_CHARACTERS = 1 << 20  # the most that a template may write, beyond a few copies of the messages


def render(conventions: Conventions, conversation: Conversation) -> str:
    """The conversation's text, up to where the assistant's reply starts."""
    if not conventions.chat_template:
        raise IcosaError("this model has no chat template: give it plain text, without --chat")
    if not all(isinstance(message, Mapping) and "role" in message and "content" in message for message in conversation):
        raise IcosaError("a conversation is a list of messages, each a dict with a role and a content")
    if not importlib.util.find_spec("jinja2"):
        raise IcosaError(MISSING_PACKAGE)
    messages = [dict(message) for message in conversation]
    try:
        longest = _ADDED_CHARACTERS + 4 * len(json.dumps(messages))
    except (TypeError, ValueError) as error:
        raise IcosaError(f"a message can hold only what JSON can: {first_line(error)}") from None
    variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    request = {
        "template": conventions.chat_template,
        "variables": conventions.special_tokens | variables,
        "longest": longest,
        "path": list(map(str, sys.path)),
    }
    reply = _ask_renderer(request)
    if "error" in reply:
        raise IcosaError(f"the model's chat template failed: {reply['error']}")
    return reply["text"]


def _ask_renderer(request: dict[str, Any]) -> dict[str, str]:
    command = [sys.executable, "-I", "-S", str(_RENDERER)]
    try:
        done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return {"error": f"it takes more than {_SECONDS} s"}
    return {"error": "it takes too much time or memory"} if done.returncode else json.loads(done.stdout)

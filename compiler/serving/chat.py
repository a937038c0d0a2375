"""Turns a conversation into a prompt with the model's chat template, which is a stranger's code."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from icosa.ir.errors import IcosaError, first_line
from icosa.serving.text import MISSING_PACKAGE, Conventions, Text

type Conversation = Sequence[Mapping[str, Any]]  # messages, each with a `role` and a `content`

_RENDERER = Path(__file__).with_name("chat_renderer.py")
_SECONDS = 10
_ADDED_CHARACTERS = 1 << 20  # the most that a template may write, beyond a few copies of the messages


def _request(conventions: Conventions, conversation: Conversation) -> str:
    if not conventions.chat_template:
        raise IcosaError("this model has no chat template: give it plain text, without --chat")
    if not all(isinstance(message, Mapping) and "role" in message and "content" in message for message in conversation):
        raise IcosaError("a conversation is a list of messages, each a dict with a role and a content")
    messages = [dict(message) for message in conversation]
    try:
        longest = _ADDED_CHARACTERS + 4 * len(json.dumps(messages))
    except (TypeError, ValueError) as error:
        raise IcosaError(f"a message can hold only what JSON can: {first_line(error)}") from None
    variables: dict[str, Any] = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    variables = conventions.special_tokens | variables
    return json.dumps({"template": conventions.chat_template, "variables": variables, "longest": longest})


def render(text: Text, conversation: Conversation) -> str:
    """The conversation's text, up to where the assistant's reply starts."""
    request = _request(text.conventions, conversation)
    if not importlib.util.find_spec("jinja2"):
        raise IcosaError(MISSING_PACKAGE)
    command = [sys.executable, "-I", "-S", str(_RENDERER), *map(str, sys.path)]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True) as renderer:
        try:
            _ = text.tokenizer  # it is needed next, and takes as long to parse as the renderer takes to start
            reply, _ = renderer.communicate(request, _SECONDS)
        except subprocess.TimeoutExpired:
            raise _failure(f"it takes more than {_SECONDS} s") from None
        finally:
            renderer.kill()
    if renderer.returncode:
        raise _failure("it takes too much time or memory")
    if "error" in (outcome := json.loads(reply)):
        raise _failure(outcome["error"])
    return str(outcome["text"])


def _failure(cause: str) -> IcosaError:
    return IcosaError(f"the model's chat template failed: {cause}")

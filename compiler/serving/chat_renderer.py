"""Renders a chat template in Jinja's sandbox, with the functions that transformers gives one.

It runs as a process of its own, and imports nothing of icosa's. The sandbox keeps a template from Python's objects,
but one line of a template can still take any amount of time or memory, and only a process can be held to a limit.
Its arguments are its import path. A JSON request comes on stdin, and a reply with `text` or `error` goes to stdout.
"""

import json
import sys
import time
from contextlib import suppress
from typing import Any

_CPU_SECONDS = 2
_MEMORY_BYTES = 1 << 29


def _limit_this_process() -> None:
    """Sets the limits that this system has. The caller's limit on elapsed time holds everywhere."""
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CPU: _CPU_SECONDS, resource.RLIMIT_CORE: 0, resource.RLIMIT_AS: _MEMORY_BYTES}
        for kind, limit in limits.items():
            with suppress(ValueError, OSError):
                resource.setrlimit(kind, (limit, limit))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> None:
    raise ValueError(message)


def _environment() -> Any:
    from jinja2 import ext, parser, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words for training. Here it only gives its body."""

        tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

        def parse(self, parser: parser.Parser) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    extensions = [Generation, ext.loopcontrols]
    environment = sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    return environment


def _rendered(environment: Any, request: dict[str, Any]) -> str:
    pieces, length = [], 0
    for piece in environment.from_string(request["template"]).generate(request["variables"]):
        pieces.append(piece)
        length += len(piece)
        if length > request["longest"]:
            raise ValueError(f"it writes more than {request['longest']:,} characters")
    return "".join(pieces)


def main() -> None:
    sys.path[:] = sys.argv[1:]
    environment, request = _environment(), json.load(sys.stdin)
    _limit_this_process()
    try:
        reply = {"text": _rendered(environment, request)}
    except MemoryError:
        reply = {"error": "it takes too much memory"}
    except Exception as error:  # a template can raise anything
        reply = {"error": " ".join(str(error)[:300].split()) or type(error).__name__}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()

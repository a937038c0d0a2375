"""The errors that users see, and the escaping that keeps their own text inert in them."""


class IcosaError(Exception):
    """Bad input or usage. The message names the cause."""


class IRError(IcosaError):
    """IR that breaks a type, order or range rule."""


def printable(text: str, keep: str = "") -> str:
    """`text` with every control character, other than those in `keep`, written as an escape."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__

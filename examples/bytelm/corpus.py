"""The text to train on: a file of your own, or the source of Python's standard library split by file.

Run it to write the held-out text:  python corpus.py heldout.txt
"""

import argparse
import sysconfig
import zlib
from pathlib import Path

SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def standard_library() -> tuple[bytes, bytes]:
    """Training and held-out text. A file is held out by the hash of its name, one in twenty."""
    root = Path(sysconfig.get_path("stdlib"))
    parts: tuple[list[bytes], list[bytes]] = ([], [])
    for path in sorted(root.rglob("*.py")):
        name = path.relative_to(root)
        if not SKIPPED & set(name.parts) and not name.name.startswith("_sysconfigdata"):
            held_out = zlib.crc32(name.as_posix().encode()) % 20 == 0
            parts[held_out].append(path.read_text(encoding="utf-8", errors="replace").encode())
    return b"".join(parts[0]), b"".join(parts[1])


def load(path: Path | None) -> tuple[bytes, bytes]:
    """Training and held-out text. Of a file, the last twentieth is held out."""
    if path is None:
        return standard_library()
    text = path.read_text(encoding="utf-8-sig")
    cut = len(text) - len(text) // 20
    return text[:cut].encode(), text[cut:].encode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the held-out text.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: the standard library)")
    arguments = parser.parse_args()
    arguments.output.write_bytes(load(arguments.text)[1])

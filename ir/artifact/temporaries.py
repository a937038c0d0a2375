"""The temporary files that a write goes through, and the clearing of those that a killed writer left behind.

A writer holds a lock on its temporary file, which the system drops when the writer dies. Where there are no such
locks, a file is taken to be abandoned once it is old. Windows also refuses to delete a file that is open.
"""

import os
import re
import secrets
import stat
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

ABANDONED_SECONDS = 600
_NAME = re.compile(r"\.icosa-[0-9a-f]{16}\.tmp")


def _lock(file: BinaryIO) -> bool:
    """Locks a file until it is closed. Gives False without locks, and raises `BlockingIOError` if another holds it."""
    if sys.platform == "win32":
        return False
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except ImportError, OSError:
        return False
    return True


def _delete(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:  # Windows does not delete a read-only file
        path.chmod(stat.S_IREAD | stat.S_IWRITE)
        path.unlink()


def _delete_if_abandoned(path: Path) -> None:
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        return
    with path.open("rb") as file:
        if _lock(file):
            path.unlink()  # under the lock, so that a writer who has yet to take it can tell
            return
    if time.time() - status.st_mtime > ABANDONED_SECONDS:
        _delete(path)


def clear_abandoned(folder: Path) -> None:
    """Deletes the temporary files in `folder` whose writers are dead."""
    with suppress(OSError):
        for path in folder.glob(".icosa-*.tmp"):
            with suppress(OSError):
                if _NAME.fullmatch(path.name):
                    _delete_if_abandoned(path)


class Temporary:
    """A new file beside `target`, which takes its place on `commit`. Leaving the context deletes it otherwise."""

    def __init__(self, target: Path) -> None:
        self._target = target

    def __enter__(self) -> Temporary:
        while True:  # until it is locked, another writer may take a new file for abandoned and delete it
            self._path = self._target.parent / f".icosa-{secrets.token_hex(8)}.tmp"
            self._file = self._path.open("xb")
            with suppress(BlockingIOError):
                self._locked = _lock(self._file)
                if self._path.exists():
                    return self
            self._file.close()

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            _delete(self._path)

    def _inherit_permissions(self) -> None:
        """Takes the target's owner, group and mode, as far as the file system and this user's rights allow."""
        with suppress(OSError):
            status = self._target.stat()
            if sys.platform != "win32":
                with suppress(OSError):
                    os.chown(self._path, -1, status.st_gid)
                    os.chown(self._path, status.st_uid, -1)
            self._path.chmod(stat.S_IMODE(status.st_mode))

    def write(self, pieces: Iterable[bytes | memoryview]) -> None:
        self._inherit_permissions()  # first, so that a private file's content is never open to others
        self._file.writelines(pieces)
        self._file.flush()
        os.fsync(self._file.fileno())

    def commit(self) -> None:
        if not self._locked:
            self._file.close()  # Windows does not rename an open file
        self._path.replace(self._target)

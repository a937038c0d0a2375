"""Built code, with what it takes to start it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Launch(NamedTuple):
    """Of one CUDA kernel. The streams lie along y, or along x if it asks for no `blocks` there."""

    name: str
    blocks: int
    rows: int  # blocks along z
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class Binary:
    code: bytes  # an object file, PTX text or a cubin
    constants: bytes | memoryview
    arena_size: int  # words of working memory
    launches: Sequence[Launch] = ()
    helped: bool = False  # whether other threads can help with one stream

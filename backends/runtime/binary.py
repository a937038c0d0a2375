"""Built code, with what it takes to start it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Launch(NamedTuple):
    """How to launch one CUDA kernel. Streams lie along the grid's y axis, or along x if `blocks` is 0."""

    name: str
    blocks: int  # along x
    rows: int  # blocks along z, one for each tile of a map's rows
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class Binary:
    code: bytes  # an object file, PTX text or a cubin
    constants: bytes | memoryview
    arena_size: int  # words of working memory
    launches: Sequence[Launch] = ()
    helped: bool = False  # whether other threads can help with one stream
    work: int = 0  # the blocks and elements that one step reads

"""Which kernel serves each map op on each family of targets. An op belongs to one weight encoding."""

from collections.abc import Callable

from icosa.backends.kernels.avx2 import Avx2Kernel
from icosa.backends.kernels.avx2_real import RealAvx2Kernel
from icosa.backends.kernels.avx512 import avx512_kernel
from icosa.backends.kernels.block_kernel import cuda_kernel
from icosa.backends.kernels.exact_set import CayleyKernel
from icosa.backends.kernels.maps import MapKernel
from icosa.backends.kernels.neon import NeonKernel
from icosa.backends.kernels.packed import PackedKernel
from icosa.ir.encodings import kernel
from icosa.ir.graph import Node

type MakeKernel = Callable[[Node, int, int], MapKernel]  # given a map, and the `parts` and `rows` of `kernel_for`

PORTABLE = "portable"  # every op has a kernel of this family, which serves the families that have none of their own


def _avx2_kernel(node: Node, parts: int, rows: int) -> MapKernel:
    return (RealAvx2Kernel if node.attributes["components"] == 1 else Avx2Kernel)(node, parts, rows)


_TABLE_KERNELS: dict[str, MakeKernel] = {  # each serves pairs and triples, with either rounding
    PORTABLE: lambda node, *_: PackedKernel(node),
    "avx512": avx512_kernel,
    "avx2": _avx2_kernel,
    "neon": NeonKernel,
    "cuda": lambda node, *_: cuda_kernel(node),
}
KERNELS: dict[str, dict[str, MakeKernel]] = {
    **dict.fromkeys(kernel.PRODUCTS, _TABLE_KERNELS),
    "cayley_map": {PORTABLE: lambda node, *_: CayleyKernel(node)},
}


def kernel_for(node: Node, family: str, parts: int = 1, rows: int | None = None) -> MapKernel:
    """`parts` threads may share each row. A call has at most `rows` rows: by default, the node's own."""
    kernels = KERNELS[node.op]
    return kernels.get(family, kernels[PORTABLE])(node, parts, rows or node.shape[0])

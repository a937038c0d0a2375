"""Which kernel serves each map op on each family of targets. An op belongs to one weight encoding."""

from collections.abc import Callable

from icosa.backends.kernels.block_kernel import cuda_kernel
from icosa.backends.kernels.exact_set import CayleyKernel
from icosa.backends.kernels.maps import MapKernel
from icosa.backends.kernels.neon import NeonKernel
from icosa.backends.kernels.packed import PackedKernel
from icosa.backends.kernels.x86 import Avx2Kernel, avx512_kernel
from icosa.ir.graph import Node

type MakeKernel = Callable[[Node, int], MapKernel]  # given a map, and how many threads share each of its rows

PORTABLE = "portable"  # every op has a kernel of this family, which serves the families that have none of their own

_TABLE_KERNELS: dict[str, MakeKernel] = {  # each serves blocks of any number of terms
    PORTABLE: lambda node, _: PackedKernel(node),
    "avx512": avx512_kernel,
    "avx2": Avx2Kernel,
    "neon": NeonKernel,
    "cuda": lambda node, _: cuda_kernel(node),
}
KERNELS: dict[str, dict[str, MakeKernel]] = {
    "icosian_map": _TABLE_KERNELS,
    "triple_map": _TABLE_KERNELS,
    "cayley_map": {PORTABLE: lambda node, _: CayleyKernel(node)},
}


def kernel_for(node: Node, family: str, parts: int = 1) -> MapKernel:
    kernels = KERNELS[node.op]
    return kernels.get(family, kernels[PORTABLE])(node, parts)

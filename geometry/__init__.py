"""The 120 unit icosians, the alphabet of weights built from them, the snaps onto it, and projective codebooks."""

from icosa.geometry.codebooks.extraction import (
    compute_axis_codebook,
    compute_axis_codebooks,
    encode_axes,
    quantize_axes,
)
from icosa.geometry.codebooks.procrustes import align, similarity
from icosa.geometry.codebooks.projective import collapse, icosian_axes
from icosa.geometry.codebooks.uniformity import (
    deviation,
    pentachoron_cv,
    random_control,
    random_snap_error,
    snap_error,
    statistics,
    uniform_angle,
    utilisation,
)

__all__ = [
    "align",
    "collapse",
    "compute_axis_codebook",
    "compute_axis_codebooks",
    "deviation",
    "encode_axes",
    "icosian_axes",
    "pentachoron_cv",
    "quantize_axes",
    "random_control",
    "random_snap_error",
    "similarity",
    "snap_error",
    "statistics",
    "uniform_angle",
    "utilisation",
]

"""Imports every file of converters, each of which adds its ops to `CONVERTERS`."""

from icosa.frontend import (  # noqa: F401
    onnx_arithmetic,
    onnx_bits,
    onnx_blocks,
    onnx_contraction,
    onnx_contrib,
    onnx_control,
    onnx_division,
    onnx_layout,
    onnx_ml,
    onnx_norms,
    onnx_pooling,
    onnx_quantised,
    onnx_recurrent,
    onnx_resize,
    onnx_sampling,
    onnx_scatter,
    onnx_signal,
    onnx_svm,
    onnx_trees,
)

"""Keeps an exported module's weights beside its ONNX model, so that they are never copied."""

import onnx
import onnx_ir

from icosa.ir.types import Array

_BESIDE_ELEMENTS = 1 << 12  # smaller tensors stay in the model, where shape inference can read them


def detach_weights(model: onnx_ir.Model) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Serialises `model` with its large float32 weights declared as external, and gives those weights by name.

    The arrays share the memory of a module on the CPU. `model` no longer holds them afterwards.
    """
    arrays = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and tensor.dtype == onnx_ir.DataType.FLOAT and tensor.size > _BESIDE_ELEMENTS:
            arrays[name] = tensor.numpy()
            value.const_value = onnx_ir.ExternalTensor(
                "memory", 0, tensor.nbytes, tensor.dtype, shape=onnx_ir.Shape(arrays[name].shape), name=name
            )
    return onnx_ir.to_proto(model), arrays

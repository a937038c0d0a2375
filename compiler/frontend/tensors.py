"""ONNX tensors and their declared types. Large float weights are read only if something needs their values."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import CONST, Node, constant, placeholder
from icosa.ir.types import F32, I32, Array, Shape, Type

INTEGER_INPUT_LIMIT = 1 << 24
_EAGER_ELEMENTS = 1 << 12
NOT_REAL = (TensorProto.UNDEFINED, TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128)
type WeightStore = Path | Mapping[str, Array]  # where a model's external weights lie: a folder, or arrays by name


def type_name(kind: int) -> str:
    """The name of an ONNX element type, such as `float16` or `int8`."""
    name = TensorProto.DataType.Name(kind).lower() if kind in TensorProto.DataType.values() else "undefined"
    return {"float": "float32", "double": "float64"}.get(name, name)


def ir_dtype(kind: int) -> str:
    return I32 if type_name(kind).startswith(("int", "uint", "bool")) else F32


def integer_range(kind: int) -> tuple[int, int]:
    name = type_name(kind)
    bits = 1 if name == "bool" else int(name.removeprefix("u").removeprefix("int"))
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if name.startswith("int") else (0, (1 << bits) - 1)


def numpy_type(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def is_plain(value: onnx.ValueInfoProto) -> bool:
    """Whether it is a tensor of real numbers with a known rank."""
    return value.type.tensor_type.elem_type not in NOT_REAL and value.type.tensor_type.HasField("shape")


def declared_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    """The shape that the file declares, with None for each dynamic size."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def graph_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def input_node(value: onnx.ValueInfoProto, shape: Shape, is_state: bool) -> Node:
    kind = value.type.tensor_type.elem_type
    if ir_dtype(kind) == F32:
        return placeholder(value.name, Type(F32, shape), is_state=is_state)
    low, high = integer_range(kind)
    bounds = max(low, -INTEGER_INPUT_LIMIT), min(high, INTEGER_INPUT_LIMIT)
    return placeholder(value.name, Type(I32, shape), bounds, is_state)


def _stored_values(tensor: TensorProto, store: WeightStore) -> Array:
    if tensor.data_location != TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    if not isinstance(store, Path):
        return store[tensor.name]
    own = TensorProto.FromString(tensor.SerializeToString())  # reading would leave a copy in the model
    return numpy_helper.to_array(own, str(store))


def read_array(tensor: TensorProto, store: WeightStore) -> Array:
    name = tensor.name or "of a Constant node"
    if tensor.data_type in NOT_REAL:
        raise IcosaError(f"the tensor {name} holds {type_name(tensor.data_type)} values, not real numbers")
    try:
        array = constant(_stored_values(tensor, store), dtype=ir_dtype(tensor.data_type)).array
    except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
        raise IcosaError(f"cannot read the weights {name}: {first_line(error)}") from None
    if (tensor.name or array.size > 1) and np.isnan(array).any():
        raise IcosaError(f"the weights {name} contain NaN at {np.argwhere(np.isnan(array))[0].tolist()}")
    return array


def weights_node(tensor: TensorProto, store: WeightStore) -> Node:
    """Imports a tensor as a constant node, which has no data if its external file is missing."""
    type_ = Type(ir_dtype(tensor.data_type), tuple(tensor.dims))
    file = next((entry.value for entry in tensor.external_data if entry.key == "location"), None)
    if file and isinstance(store, Path):
        if tensor.data_location == TensorProto.EXTERNAL and not (store / file).exists():
            return Node(CONST, (), {}, type_, tensor.name)
        files.refuse_pointer(store / file)
    if type_.dtype == F32 and type_.size > _EAGER_ELEMENTS:
        return Node(CONST, (), {}, type_, tensor.name, partial(read_array, tensor, store))
    return constant(read_array(tensor, store), tensor.name)

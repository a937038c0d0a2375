"""Cases for the ops, and the older forms of ops, that ONNX's own node tests lack. ONNX Runtime gives their outputs.

Their sums have few terms, so no weight is rounded, and the outputs must match closely.
"""

import re

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper
from op_cases import Case, run_onnx_runtime

from icosa.frontend.onnx_plain import plain_model

f32, i8, u8, i32, i64 = np.float32, np.int8, np.uint8, np.int32, np.int64
_OPSETS = {"com.microsoft": 1, "ai.onnx.ml": 3, "qonnx.custom_op.general": 1}


def one_node(text, values, opset=21, **attributes):
    """A model of one node, and its inputs. `values` has every operand: those whose names start with x are inputs."""
    node = onnx.parser.parse_node(text)
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    operands = {name: np.asarray(values[name]) for name in node.input if name}
    inputs = {name: x for name, x in operands.items() if name.startswith("x")}
    graph = helper.make_graph(
        [node],
        "g",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in inputs.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output],
        [numpy_helper.from_array(x, name) for name, x in operands.items() if name not in inputs],
    )
    opsets = _OPSETS | {"": opset} | ({"ai.onnx.ml": 5} if node.op_type == "TreeEnsemble" else {})
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=imports), inputs


def text_case(text, values, opset=21, **attributes):
    model, inputs = one_node(text, values, opset, **attributes)
    return Case(text, model, inputs, run_onnx_runtime(model, inputs))


def _values():
    """The operands that the cases below name."""
    rng = np.random.default_rng(0)
    floats = {"x": (2, 3), "x2": (2, 3), "xt": (1, 2, 3), "xs": (1, 2, 3), "xi": (1, 2, 4, 5), "xg": (1, 2, 2, 2)}
    floats |= {"w": (3, 3), "b": (3,), "b2": (3,), "k": (3, 2, 1, 1), "words": (5, 3), "places": (3, 3)}
    integers = {"xq": (2, 3), "xq2": (2, 3), "xqi": (1, 4, 5, 2), "q": (3, 3), "qk": (3, 2, 1, 1)}
    values = {name: rng.standard_normal(shape).astype(f32) for name, shape in floats.items()}
    values |= {name: rng.integers(0, 100, shape).astype(u8) for name, shape in integers.items()}
    values |= {"xn": i64([[4, 0, 7]]), "xtokens": i32([[4, 0, 2]]), "xb": np.array([[1, 0, 1], [0, 0, 1]], bool)}
    values |= {"x16": np.int16([[300, -2, 7]]), "w16": np.int16([[5], [-400], [9]]), "xw": i64([2, 0])}
    values |= {"s": f32(0.0213), "t": f32(0.0571), "z": u8(37), "finest": f32(1 / 256), "zero": u8(0)}
    values |= {"none": f32([]), "twice": f32([1, 1, 2, 1.5]), "sizes": i64([1, 2, 3, 7]), "columns": i64([2, 0])}
    values |= {"nibbles": rng.integers(0, 256, (3, 8)).astype(u8), "scales": f32([[0.1], [0.2], [0.3]])}
    values |= {"blocks": values["nibbles"][:, None], "xone": f32([[0.7], [-1.3]]), "xsteps": f32([[[0.5]], [[-1]]])}
    values |= {"gates": i8([[[9, -70, 40, 25]]]), "gate_scale": f32([0.02]), "gate_zero": i8([0])}
    values |= {"xbox": f32([[0.3, 0.6, 3.1, 2.2]]), "first": i64([0])}
    return values | {"xwhole": values["xb"].astype(f32), "still": np.zeros((1, 1, 4), i8)}


_MICROSOFT = """
    y = Gelu(x)
    y = BiasGelu(x, b)
    y = FastGelu(x, b)
    y = QuickGelu<alpha=1.5>(x)
    y = SkipLayerNormalization(xt, xs, b, b2)
    y = SkipSimplifiedLayerNormalization(xt, xs, b)
    y, mask = EmbedLayerNormalization(xtokens, "", words, places, "", b, b2)
    y = FusedGemm<activation="Relu">(x, w, b)
    y = FusedConv<activation="Sigmoid">(xi, k, b)
    y = FusedMatMul<transB=1, alpha=0.5>(x, w)
    y = TransposeMatMul<transB=1>(x, w)
    y = CDist<metric="euclidean">(x, w)
    y = GridSample<padding_mode="border">(xi, xg)
    y = QuantizeLinear(x, s, z)
    y = DequantizeLinear(xq, s, z)
    y = DynamicQuantizeMatMul(xwhole, q, s, z)
    y = MatMulIntegerToFloat(xq, q, s, t, z, z, b)
    y = MatMulInteger16(x16, w16)
    y = MatMulNBits<K=1, N=3, bits=4, block_size=16>(xone, blocks, scales)
    y = GatherBlockQuantized<bits=4, block_size=16>(nibbles, xw, scales)
    y = QGemm<transB=1>(xq, s, z, q, t, z, "", t, z)
    y = QLinearAdd(xq, s, z, xq2, t, z, t, z)
    y = QLinearMul(xq, s, z, xq2, t, z, t, z)
    y = QLinearConcat<axis=1>(t, z, xq, s, z, xq2, t, zero)
    y = QLinearWhere(xb, xq, s, z, xq2, t, z, t, z)
    y = QLinearConv<channels_last=1>(xqi, s, z, qk, t, z, t, z)
    y = QLinearSigmoid(xq, t, z, finest, zero)
    y = QLinearLeakyRelu<alpha=0.2>(xq, t, z, s, z)
    y = QLinearSoftmax<axis=-1, opset=13>(xq, t, z, finest, zero)
    y = QLinearAveragePool<kernel_shape=[2, 2], channels_last=1>(xqi, t, z, s, z)
    y = QLinearGlobalAveragePool<channels_last=1>(xqi, t, z, s, z)
    y = NhwcMaxPool<kernel_shape=[2, 2], pads=[1, 0, 1, 0]>(xqi)
    y = DynamicQuantizeLSTM<hidden_size=1>(xsteps, gates, still, "", "", "", "", "",
        gate_scale, gate_zero, gate_scale, gate_zero)
"""
_SVM = "support_vectors=[1.0, 0.5, -1.0, 0.0, 2.0, 1.0, -1.0, -1.0, 0.5], kernel_params=[0.3, 0.5, 3.0]"
_SVC = f"{_SVM}, vectors_per_class=[1, 1, 1], classlabels_ints=[5, 3, 9], rho=[0.1, -0.2, 0.3]"
_STUMP = """nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2], nodes_featureids=[1, 0, 0], nodes_values=[0.0, 0.0, 0.0],
    nodes_modes=["BRANCH_LT", "LEAF", "LEAF"], nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0]"""
_LINEAR = "coefficients=[1.0, -2.0, 0.5, 0.3, 1.0, -1.0], intercepts=[0.5, -0.25]"
_ML = f"""
    y = Scaler<offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0]>(x)
    y = Scaler<offset=[1.0], scale=[0.5]>(xn)
    y = Normalizer<norm="L1">(x)
    y = Normalizer<norm="L2">(x)
    y = Normalizer<norm="MAX">(x)
    y = Binarizer<threshold=0.1>(x)
    y = Imputer<imputed_value_int64s=[1, 2, 3], replaced_value_int64=0>(xn)
    y = Imputer<imputed_value_floats=[9.0], replaced_value_float=-1.3>(xone)
    y = OneHotEncoder<cats_int64s=[7, 4, 1]>(xn)
    y = LabelEncoder<keys_int64s=[7, 4], values_floats=[0.5, 1.5], default_float=-3.0>(xn)
    y = LabelEncoder<keys_floats=[0.7], values_int64s=[12]>(xone)
    y = ArrayFeatureExtractor(x, columns)
    y = FeatureVectorizer<inputdimensions=[2, 4]>(x, x2)
    y = LinearRegressor<{_LINEAR}, targets=2>(x)
    y = LinearRegressor<{_LINEAR}, targets=2, post_transform="LOGISTIC">(x)
    y = LinearRegressor<coefficients=[1.0, -2.0, 0.5], intercepts=[0.5], post_transform="LOGISTIC">(x)
    y = LinearRegressor<coefficients=[0.1, -0.1, 0.1], intercepts=[0.25], post_transform="PROBIT">(x)
    y, p = LinearClassifier<{_LINEAR}, classlabels_ints=[4, 8], post_transform="SOFTMAX">(x)
    y, p = LinearClassifier<{_LINEAR}, classlabels_ints=[4, 8], post_transform="SOFTMAX_ZERO">(x)
    y, p = LinearClassifier<coefficients=[1.0, -2.0, 0.5], intercepts=[-0.75], classlabels_ints=[4, 8]>(x)
    y = SVMRegressor<{_SVM}, n_supports=3, coefficients=[1.0, -2.0, 0.5], rho=[0.2], kernel_type="RBF">(x)
    y = SVMRegressor<{_SVM}, n_supports=3, coefficients=[1.0, -2.0, 0.5], rho=[0.2], kernel_type="POLY">(x)
    y = SVMRegressor<{_SVM}, n_supports=3, coefficients=[1.0, -2.0, 0.5], rho=[0.2], one_class=1>(x)
    y = SVMRegressor<n_supports=0, coefficients=[1.0, -2.0, 0.5], rho=[0.2], kernel_params=[0.0, 0.0, 0.0]>(x)
    y, p = SVMClassifier<{_SVC}, coefficients=[1.0, -2.0, 0.5, 0.3, 1.0, -1.0], kernel_type="SIGMOID">(x)
    y = TreeEnsembleRegressor<{_STUMP}, n_targets=1, target_treeids=[0, 0], target_nodeids=[1, 2],
        target_ids=[0, 0], target_weights=[1.5, -2.0]>(x)
    y, p = TreeEnsembleClassifier<{_STUMP}, classlabels_int64s=[4, 8], class_treeids=[0, 0], class_nodeids=[1, 2],
        class_ids=[0, 0], class_weights=[0.2, 0.9]>(x)
"""
_STANDARD = {
    'y = Upsample<mode="linear">(xi, twice)': 9,
    'y = Resize<mode="nearest">(xi, twice)': 10,
    'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(xi, none, none, sizes)': 11,
    'y = Resize<mode="cubic">(xi, none, twice)': 11,
    "y = RoiAlign<sampling_ratio=2, output_height=2>(xi, xbox, first)": 10,
    "y = SimplifiedLayerNormalization(x, b)": 21,
    "y, s2, z2 = DynamicQuantizeLinear(x)": 11,
    "y = Cast<to=6>(x)": 11,
    "y = CastLike(x, columns)": 15,
    "y = IsInf(x)": 11,
    "y = IsNaN(x)": 11,
}


_HALVES = [5.5, 2.5, 1.6, 1.1, -1, -1.1, -1.6, -2.5]
ROUNDINGS = {
    "ROUND": (_HALVES, [6, 2, 2, 1, -1, -1, -2, -2]),
    "CEIL": (_HALVES, [6, 3, 2, 2, -1, -1, -1, -2]),
    "floor": (_HALVES, [5, 2, 1, 1, -1, -2, -2, -3]),
    "UP": (_HALVES, [6, 3, 2, 2, -1, -2, -2, -3]),
    "DOWN": (_HALVES, [5, 2, 1, 1, -1, -1, -1, -2]),
    "HALF_UP": (_HALVES, [6, 3, 2, 1, -1, -1, -2, -3]),
    "HALF_DOWN": (_HALVES, [5, 2, 2, 1, -1, -1, -2, -2]),
}


def quantiser_case(call, x, expected, opset=21):
    """ONNX Runtime cannot run QONNX's ops, so their outputs are given."""
    values = {"x": f32(x), "zero": f32(0), "half": f32(0.5), "one": f32(1), "two": f32(2), "four": f32(4)}
    model, inputs = one_node(f"y = qonnx.custom_op.general.{call}", values, opset)
    about = ((model.graph.node[0].domain, model.graph.node[0].op_type),)
    return Case(call, plain_model(model), inputs, [f32(expected)], about)


def quantiser_cases():
    for mode, values in ROUNDINGS.items():
        yield quantiser_case(f'IntQuant<rounding_mode="{mode}">(x, one, zero, four)', *values)
    wide = [-9, -0.6, 0, 1.3, 9]
    yield quantiser_case("Quant<signed=1, narrow=1>(x, half, zero, four)", wide, [-3.5, -0.5, 0, 1.5, 3.5])
    yield quantiser_case("Quant<signed=0, narrow=0>(x, half, two, four)", wide, [-1, -0.5, 0, 1.5, 6.5])
    yield quantiser_case("Quant<signed=1>(x, half, zero, one)", wide, [-0.5, -0.5, 0.5, 0.5, 0.5])
    yield quantiser_case("BipolarQuant(x, two)", wide, [-2, -2, 2, 2, 2])
    yield quantiser_case("Trunc(x, half, zero, four, two)", wide, [-2.5, -0.5, 0, 0, 2])
    yield quantiser_case("Trunc(x, half, zero, four, two, two)", wide, [-4, -2, 0, 0, 2])


# A sequence is no input or output of a served model, so its ops are tested in a row.
_GRAPHS = [
    """one = Constant<value = int64 {1}>()
    empty = SequenceEmpty()
    lone = SequenceInsert(empty, x)
    columns = SplitToSequence<axis=1>(x)
    first = ConcatFromSequence<axis=0>(lone)
    second = SequenceAt(columns, one)
    pair = SequenceConstruct(second, first)
    y = ConcatFromSequence<axis=1>(pair)
    z = SequenceLength(columns)""",
    """rows = SplitToSequence(x)
    negated = SequenceMap(rows) <body = f (float[1, 3] a) => (float[1, 3] b) { b = Neg(a) }>
    y = ConcatFromSequence<axis=1>(negated)
    z = SequenceLength(negated)""",
    """three = Constant<value = int64 {3}>()
    y, z = Loop(three, "", x) <body = f (int64 n, bool on, float[2, 3] a) => (bool go, float[2, 3] b, float[2, 3] c) {
        go = Identity(on)  b = Add(a, x)  c = Neg(a)
    }>""",
]


def _graph_case(body, x):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g (float[2, 3] x) => (y, z) {{{body}}}')
    about = tuple(dict.fromkeys(("", node.op_type) for node in model.graph.node))
    return Case(body, model, {"x": x}, run_onnx_runtime(model, {"x": x}), about)


def own_cases():
    values = _values()
    for domain, lines in (("com.microsoft", _MICROSOFT), ("ai.onnx.ml", _ML)):
        for line in re.split(r"\n    (?=y\b)", lines)[1:]:
            yield text_case(" ".join(line.split()).replace(" = ", f" = {domain}.", 1), values)
    for line, opset in _STANDARD.items():
        yield text_case(line, values, opset)
    for body in _GRAPHS:
        yield _graph_case(body, values["x"])

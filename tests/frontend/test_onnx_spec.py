"""The corners of the ONNX spec: defaults, optional inputs, old opsets and attributes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_text import TextModel

import icosa

R = np.random.default_rng(3)
f32, i64 = np.float32, np.int64


def normal(*shape):
    return R.normal(size=shape).astype(f32)


def assert_imported_right(model, expected=None, tolerance=1e-5):
    expected = model.expected() if expected is None else expected
    found = model.imported()
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("step", [-2, -1, 1, 3])
@pytest.mark.parametrize("start", [-99, -6, -5, -1, 0, 4, 99])
def test_slice_clamps_its_bounds(tmp_path, start, step):
    for end in (-99, -5, 2, 99):
        bounds = {"a": i64([start]), "b": i64([end]), "axis": i64([0]), "step": i64([step])}
        assert_imported_right(TextModel(tmp_path, "y = Slice(x, a, b, axis, step)", {"x": normal(5)}, **bounds))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_a_negative_pad_crops(tmp_path, mode):
    assert_imported_right(TextModel(tmp_path, f'y = Pad<mode="{mode}">(x, p)', {"x": normal(5)}, p=i64([-1, 2])))


def test_round_keeps_large_odd_numbers(tmp_path):
    x = f32([2**23 + 1, -(2**23) - 1, 0.49999997, 0.5, 1.5, -2.5])
    assert_imported_right(TextModel(tmp_path, "y = Round(x)", {"x": x}), tolerance=0)


def test_one_hot_counts_from_the_end_only_from_opset_11(tmp_path):
    arguments = tmp_path, "y = OneHot(x, depth, values)", {"x": f32([-1, 1.7])}
    weights = {"depth": i64(3), "values": f32([0, 1])}
    assert_imported_right(TextModel(*arguments, opset=11, **weights), f32([[0, 0, 1], [0, 1, 0]]))
    assert_imported_right(TextModel(*arguments, opset=9, **weights), f32([[0, 0, 0], [0, 1, 0]]))


def test_valid_padding_overrides_pads(tmp_path):
    body = 'y = MaxPool<auto_pad="VALID", kernel_shape=[2], pads=[1, 1]>(x)'
    assert_imported_right(TextModel(tmp_path, body, {"x": normal(1, 2, 5)}))


def test_batch_norm_with_statistics_for_each_position(tmp_path):
    weights = {name: abs(normal(3, 3)) for name in "gbmv"}
    body = "y = BatchNormalization<spatial=0>(x, g, b, m, v)"
    assert_imported_right(TextModel(tmp_path, body, {"x": normal(2, 3, 3)}, opset=7, **weights))


# ONNX Runtime has no kernels for these opsets, so each is compared with the spec's formula.
LEGACY = {
    "y = Add<broadcast=1, axis=1>(x, w)": (6, lambda x, w: x + w[:, None]),
    "y = Div<broadcast=1, axis=0>(x, w)": (6, lambda x, w: x / w[:, None, None]),
    "y = Less<broadcast=1, axis=1>(x, w)": (6, lambda x, w: x < w[:, None]),
    "y = Mul<broadcast=1, consumed_inputs=[0, 0]>(x, w)": (1, lambda x, w: x * w),
    "y = PRelu(x, w)": (6, lambda x, w: np.where(x < 0, x * w[:, None], x)),
    "y = Concat(x, x)": (1, lambda x, w: np.concatenate([x, x], 1)),
    'y = Cast<to="INT32">(x)': (1, lambda x, w: np.trunc(x)),
    "y = Pad<paddings=[0, 0, 1, 0, 0, 2]>(x)": (1, lambda x, w: np.pad(x, [(0, 0), (0, 0), (1, 2)])),
    "y = Tile(x, two, two)": (1, lambda x, w: np.tile(x, 2)),
    "y = Dropout<is_test=1, ratio=0.3>(x)": (6, lambda x, w: x),
}


@pytest.mark.parametrize("body", LEGACY)
def test_old_opsets(tmp_path, body):
    (opset, formula), x, w = LEGACY[body], normal(3, 3, 3), normal(3)
    assert_imported_right(TextModel(tmp_path, body, {"x": x}, opset, w=w, two=i64(2)), formula(x, w))


RECURRENT = {
    "RNN": [
        'activations=["ThresholdedRelu"], activation_alpha=[0.4]',
        'activations=["ScaledTanh"], activation_alpha=[1.7], activation_beta=[0.6]',
        'activations=["Affine"], activation_alpha=[0.5], activation_beta=[0.1]',
        'activations=["LeakyRelu"]',
        'activations=["Tanh", "Elu"], activation_alpha=[0.3], direction="bidirectional"',
        "clip=0.5",
    ],
    "GRU": [
        'activations=["HardSigmoid", "LeakyRelu"], activation_alpha=[0.3, 0.1], activation_beta=[0.4]',
        "clip=0.5",
        'clip=0.5, linear_before_reset=1, direction="reverse"',
    ],
    "LSTM": [
        "clip=0.3",
        'clip=0.3, direction="bidirectional"',
        "input_forget=1",
        'activations=["HardSigmoid", "Softsign", "Softplus"]',
    ],
}


def recurrent_model(folder, op, attributes):
    directions, size = 1 + ("bidirectional" in attributes), 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    shapes = {"w": (size, 3), "r": (size, 4), "b": (2 * size,), "h": (2, 4), "c": (2, 4), "p": (12,)}
    weights = {name: normal(directions, *shape) for name, shape in shapes.items()}
    operands = 'x, w, r, b, "", h' + ", c, p" * (op == "LSTM")
    return TextModel(folder, f"y = {op}<hidden_size=4, {attributes}>({operands})", {"x": normal(5, 2, 3)}, **weights)


@pytest.mark.parametrize(("op", "attributes"), [(op, case) for op, cases in RECURRENT.items() for case in cases])
def test_recurrent_attributes(tmp_path, op, attributes):
    assert_imported_right(recurrent_model(tmp_path, op, attributes), tolerance=1e-4)


def test_a_recurrent_threshold_defaults_to_one(tmp_path):
    """That is the spec's default. ONNX Runtime has its own."""
    body = 'y = RNN<hidden_size=1, activations=["ThresholdedRelu"]>(x, w, r)'
    model = TextModel(tmp_path, body, {"x": f32([[[-2], [0.5], [2]]])}, w=f32([[[1]]]), r=f32([[[0]]]))
    assert_imported_right(model, f32([[[[0], [0], [2]]]]))


def test_embed_layer_norm_has_a_tiny_default_epsilon(tmp_path):
    weights = {"words": normal(9, 8) / 1000, "places": normal(4, 8) / 1000, "g": normal(8), "b": normal(8)}
    body = 'y, mask = com.microsoft.EmbedLayerNormalization(x, "", words, places, "", g, b)'
    assert_imported_right(TextModel(tmp_path, body, {"x": np.int32([[3, 8, 0, 1]])}, **weights))


FUSED = [
    'FusedGemm<alpha=2.0, activation="LeakyRelu", activation_alpha=0.2>(m, n, b)',
    'FusedGemm<beta=3.0, activation="HardSigmoid", activation_alpha=0.1, activation_beta=0.4>(m, n, b)',
    'FusedGemm<activation="ThresholdedRelu", activation_alpha=0.3>(m, n)',
    'FusedConv<activation="Clip", activation_params=[-0.5, 0.7]>(image, taps, b)',
    'FusedConv<activation="LeakyRelu", activation_params=[0.3], kernel_shape=[2, 2]>(image, taps)',
    "FusedMatMul<alpha=0.5, transB=1>(m, n)",
    "SkipLayerNormalization(image3, image3, b, b, b)",
    "SkipSimplifiedLayerNormalization<epsilon=0.1>(image3, image3, b, b)",
]


@pytest.mark.parametrize("call", FUSED)
def test_fused_ops(tmp_path, call):
    feeds = {"m": normal(5, 3), "image": normal(1, 2, 4, 4), "image3": normal(1, 2, 3)}
    weights = {"n": normal(3, 3), "b": normal(3), "taps": normal(3, 2, 2, 2)}
    assert_imported_right(TextModel(tmp_path, f"y = com.microsoft.{call}", feeds, **weights))


# Each `{zero}` is an optional zero point.
QUANTISED = [
    "QLinearAdd(x, s, {zero}, x, t, {zero}, s, {zero})",
    "QLinearMul(x, s, {zero}, x, t, {zero}, s, {zero})",
    "QLinearLeakyRelu<alpha=0.3>(x, s, {zero}, t, {zero})",
    "QLinearSigmoid(x, s, {zero}, fine, {zero})",
    "QLinearAveragePool<kernel_shape=[2, 2]>(x, s, {zero}, t, {zero})",
    "QLinearAveragePool<kernel_shape=[2, 2], channels_last=1>(x, s, z, t, {zero})",
    "QLinearGlobalAveragePool<channels_last=1>(x, s, z, t, z)",
    "QLinearSoftmax<opset=11, axis=2>(x, s, z, fine, z)",
    "QLinearSoftmax<opset=11>(x, s, z, fine, z)",
    "QLinearSoftmax<opset=13, axis=2>(x, s, z, fine, z)",
]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("call", QUANTISED)
def test_quantised_ops_keep_their_operands_type(tmp_path, call, dtype):
    """An omitted zero point is 0. ONNX Runtime is given that 0, since some of its kernels cannot do without it."""
    weights = {"s": f32(0.031), "t": f32(0.023), "fine": f32(1 / 256), "z": dtype(3), "zero": dtype(0)}
    feeds = {"x": R.integers(0, 256, (1, 3, 4, 5)).astype(dtype)}

    def model(zero):
        return TextModel(tmp_path, f"y = com.microsoft.{call.format(zero=zero)}", feeds, **weights)

    expected = model("zero").expected()
    np.testing.assert_allclose(model('""').imported(), expected, atol=1, rtol=0)  # a tie may round either way


def test_a_huge_constant_saturates_when_quantised(tmp_path):
    model = TextModel(tmp_path, "y = QuantizeLinear(c, s, z)", {}, c=f32([1e30, -1e30, 2.5]), s=f32(1), z=np.int8(0))
    assert_imported_right(model, np.int8([127, -128, 2]))


def standardised(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


# Each against its formula in float64, since ONNX Runtime's own float32 cancels in some of them.
FAR_FROM_ZERO = {
    "LayerNormalization<axis=1>(x, one)": lambda x: standardised(x, (1, 2)),
    "GroupNormalization<num_groups=2>(x, ones, zeros)": lambda x: standardised(x.reshape(2, 2, -1), 2).reshape(x.shape),
    "InstanceNormalization(x, ones, zeros)": lambda x: standardised(x, 2),
    "MeanVarianceNormalization<axes=[1, 2]>(x)": lambda x: standardised(x, (1, 2), 0),
    "BatchNormalization(x, ones, zeros, centres, nines)": lambda x: (x - 4000) / np.sqrt(9 + 1e-5),
}


@pytest.mark.parametrize("call", FAR_FROM_ZERO)
def test_norms_are_centred_before_they_are_scaled(tmp_path, call):
    x, ones = 4000 + normal(2, 4, 8), np.ones(4, f32)
    weights = {"one": np.ones((4, 8), f32), "ones": ones, "zeros": 0 * ones, "centres": 4000 * ones, "nines": 9 * ones}
    model = TextModel(tmp_path, f"y = {call}", {"x": x}, **weights)
    expected = FAR_FROM_ZERO[call](x.astype(float))
    assert_imported_right(model, expected, tolerance=2e-3)
    np.testing.assert_allclose(model.served(), expected, atol=5e-3)


def test_layer_norm_broadcasts_its_gain(tmp_path):
    body = "y = LayerNormalization(x, g, b)"
    assert_imported_right(TextModel(tmp_path, body, {"x": normal(2, 3, 4)}, g=normal(2, 1, 4), b=normal(2, 1, 4)))


def test_log_softmax_does_not_add_its_peak_back(tmp_path):
    assert_imported_right(TextModel(tmp_path, "y = LogSoftmax(x)", {"x": 1e5 + normal(2, 6)}))


@pytest.mark.parametrize("op", ["Sinh", "Expm1", "Log1p"])
def test_a_tiny_constant_does_not_cancel(tmp_path, op):
    found = TextModel(tmp_path, f"y = {op}(c)", {}, opset=29, c=f32([1e-9, -3e-8])).imported()
    np.testing.assert_allclose(found, [1e-9, -3e-8], rtol=1e-6)


REFUSED = {
    "y = Relu<leak=0.5>(x)": (21, "with leak, which icosa does not read"),
    "y = Add<axis=0, broadcast=1>(x, w)": (7, "with axis, broadcast, which"),
    "y = HardSwish<alpha=0.5>(x)": (21, "with alpha, which"),
    "y = Conv<ceil_mode=1>(x, taps)": (21, "with ceil_mode, which"),
    "y = Dropout<is_test=0>(x)": (6, "training mode"),
    "y, a, b, c, d = BatchNormalization(x, w, w, w, w)": (9, "training mode"),
    "a = Cast<to=22>(x) y = Cast<to=6>(a)": (21, "rounding is not specified"),
    "a = Cast<to=6>(x) y = ReduceLogSumExp(a)": (21, "an integer log-sum-exp"),
    "a = ArgMax(x) b = Gather(words, a) y = StringConcat(b, b)": (21, "a tensor of string values"),
    'a = Constant<value=string{"2.5"}>() b = Cast<to=1>(a) y = Add(x, b)': (21, "a tensor of string values"),
    "y = MaxPool<kernel_shape=[2], dilations=[4], pads=[1, 1]>(x)": (21, "only padding"),
}


@pytest.mark.parametrize("body", REFUSED)
def test_what_is_not_read_is_refused(tmp_path, body):
    opset, cause = REFUSED[body]
    weights = {"w": abs(normal(3)), "taps": normal(3, 3, 2), "words": np.array(["a", "b", "c"], object)}
    model = TextModel(tmp_path, body, {"x": normal(3, 3, 3)}, opset, **weights)
    assert cause in model.refusals()
    with pytest.raises(icosa.IcosaError):
        model.compile()


def test_a_node_with_an_unread_attribute_is_still_judged(tmp_path):
    model = TextModel(tmp_path, "y = Softmax<temperature=2.0>(x)", {"x": normal(1, 4)})
    assert {finding.rule for finding in icosa.lint(model.path).findings} == {"softmax", "no-integer-form"}


def test_every_standard_attribute_is_read_whatever_its_operands(tmp_path):
    """These attributes are read only by a branch that the operands here do not take."""
    body = """a = Gemm<beta=2.0>(x, x) b = Reshape<allowzero=1>(a, shape) c = CumSum<reverse=1>(b, axis)
        d = ReduceSum<noop_with_empty_axes=1>(c, axes) s = SplitToSequence<keepdims=0>(d, axes)
        y = SequenceAt(s, axis)"""
    weights = {"shape": i64([1, 4]), "axis": i64(0), "axes": i64([1])}
    assert_imported_right(TextModel(tmp_path, body, {"x": normal(2, 2)}, **weights))


MALFORMED = {
    "y = Conv<kernel_shape=[3]>(x, taps)": "kernel_shape is",
    'y = Conv<auto_pad="SAME">(x, taps)': "no auto_pad 'SAME'",
    "y = MaxPool<kernel_shape=[4]>(x)": "does not fit",
    'y = Pad<mode="symmetric">(x, pads)': "no mode 'symmetric'",
    "y, z = Split(x, sizes)": "do not add up to 3",
    "y = Flatten<axis=4>(x)": "out of range",
    "y = LpNormalization<p=3>(x)": "must be 1 or 2",
}


@pytest.mark.parametrize("body", MALFORMED)
def test_a_malformed_node_is_named(tmp_path, body):
    weights = {"taps": normal(3, 3, 2), "pads": i64([1] * 6), "sizes": i64([2, 2])}
    with pytest.raises(icosa.IcosaError, match=f"node y: .*{MALFORMED[body]}"):
        icosa.lint(TextModel(tmp_path, body, {"x": normal(3, 3, 3)}, **weights).path)

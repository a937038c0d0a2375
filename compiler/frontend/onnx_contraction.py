"""Converters for sums of products. Every contraction becomes the IR's one batched `matmul`."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError, converts
from icosa.frontend.onnx_layout import pad
from icosa.frontend.onnx_windows import padding, window_indices, windows_of
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import F32


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    node: Node
    labels: list[Hashable]

    def arranged(self, *groups: list[Hashable]) -> Node:
        """Transposes and reshapes the tensor to one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        sizes = [math.prod(self.node.shape[self.labels.index(label)] for label in group) for group in groups]
        return build.reshape(build.transpose(self.node, *order), *sizes)

    def diagonal(self) -> _Term:
        """Takes the diagonal wherever a label is repeated, which leaves one axis for each label."""
        labels = list(dict.fromkeys(self.labels))
        if len(labels) == len(self.labels):
            return self
        index = np.einsum(build.positions(self.node), list(map(labels.index, self.labels)), list(range(len(labels))))
        return _Term(build.select_elements(self.node, index), labels)

    def summed(self, needed: Sequence[Hashable]) -> _Term:
        """Sums out the labels that are not `needed`, and drops unit axes, which only broadcast."""
        node = build.reduce_sum(self.node, [axis for axis, label in enumerate(self.labels) if label not in needed])
        kept = [(label, n) for label, n in zip(self.labels, node.shape, strict=True) if n != 1]
        return _Term(build.reshape(node, *(n for _, n in kept)), [label for label, _ in kept])


def _pair(a: _Term, b: _Term, needed: list[Hashable]) -> _Term:
    a, b = a.summed(a.labels), b.summed(b.labels)
    a, b = a.summed(needed + b.labels), b.summed(needed + a.labels)
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    sizes = dict(zip(a.labels + b.labels, a.node.shape + b.node.shape, strict=True))
    result = make("matmul", a.arranged(batch, rows, inner), b.arranged(batch, inner, columns))
    labels = batch + rows + columns
    return _Term(build.reshape(result, *(sizes[label] for label in labels)), labels)


def _contract(terms: list[_Term], output: list[Hashable]) -> Node:
    """Einstein summation. Constants meet first, so that they fold into one stage of weights."""
    terms = sorted(terms, key=lambda term: term.node.data is None)
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        needed = output + [label for term in terms for label in term.labels]
        result = _pair(other, result, needed) if result.node.data is not None else _pair(result, other, needed)
    result = result.summed(output)
    return result.arranged(*([label] if label in result.labels else [] for label in output))


def matmul(a: Node, b: Node) -> Node:
    left: list[Hashable] = [*range(2 - len(a.shape), 0), "m", "k"][-len(a.shape) :]
    right: list[Hashable] = [*range(2 - len(b.shape), 0), "k", "n"] if len(b.shape) > 1 else ["k"]
    if a.shape[-1] != b.shape[right.index("k")]:
        raise ValueError(f"{a.type} and {b.type} do not fit")
    output: list[Hashable] = [*range(2 - max(len(a.shape), len(b.shape)), 0), *(x for x in "mn" if x in left + right)]
    return _contract([_Term(a, left), _Term(b, right)], output)


@converts("MatMul")
def _matmul_op(call: Call) -> Node:
    return matmul(call[0], call[1])


@converts("Gemm")
def _gemm(call: Call) -> Node:
    def scaled(x: Node, factor: float) -> Node:
        if factor != 1 and x.dtype != F32:
            raise UnsupportedError("integers with an alpha or a beta", reads=[x])
        return x if factor == 1 else x * float(factor)

    alpha, beta = call.get("alpha", 1.0), call.get("beta", 1.0)
    a, b = (
        build.move_axis(call[i], -1, -2) if call.get(flag) else call[i] for i, flag in enumerate(("transA", "transB"))
    )
    y, bias = scaled(matmul(a, b), alpha), call.optional(2)
    return y + scaled(bias, beta) if bias else y


@converts("Einsum")
def _einsum(call: Call) -> Node:
    inputs, arrow, output = call.get("equation").replace(" ", "").replace("...", ".").partition("->")

    def labels(letters: str, rank: int) -> list[Hashable]:
        return [x for letter in letters for x in (range(len(letters) - 1 - rank, 0) if letter == "." else letter)]

    terms = [
        _Term(x, labels(part, len(x.shape))).diagonal()
        for x, part in zip(call.operands, inputs.split(","), strict=True)
    ]
    if not arrow:
        output = "." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    hidden = max(sum(isinstance(label, int) for label in term.labels) for term in terms)
    return _contract(terms, labels(output, len(output) - 1 + hidden))


def _kernel(call: Call) -> Sequence[int]:
    """The kernel size on each spatial axis, from the weights. The `kernel_shape` attribute must agree."""
    kernel = list(call[1].shape[2:])
    given = call.get("kernel_shape", kernel)
    if given != kernel and call[1].op != "opaque":  # the shape of an opaque value may be a guess
        raise ValueError(f"its kernel_shape is {given}, but its weights have {kernel}")
    return kernel


@converts("Conv")
def _conv(call: Call) -> Node:
    x, weights, bias, groups = call[0], call[1], call.optional(2), call.get("group", 1)
    spatial = range(len(x.shape) - 2)
    windows = windows_of(x, window_indices(call, x.shape[2:], _kernel(call)))
    windows = build.reshape(windows, x.shape[0], groups, -1, *windows.shape[2:])
    y = _contract(
        [
            _Term(windows, ["n", "g", "i", *((kind, axis) for axis in spatial for kind in ("out", "tap"))]),
            _Term(build.reshape(weights, groups, -1, *weights.shape[1:]), [*"goi", *(("tap", a) for a in spatial)]),
        ],
        ["n", "g", "o", *(("out", axis) for axis in spatial)],
    )
    y = build.reshape(y, x.shape[0], -1, *y.shape[3:])
    return y + build.reshape(bias, -1, *(1 for _ in spatial)) if bias else y


def _transposed_pads(call: Call, axis: int, full: int, same: int) -> tuple[int, int]:
    """What is cut from each end of an axis of the `full` result. Automatic padding aims at the size `same`."""
    count = len(call[0].shape) - 2
    mode, pads = padding(call, count)
    sizes = call.get("output_shape")
    if not sizes and not mode.startswith("SAME"):
        return pads[axis], pads[axis + count]
    wanted = sizes[axis - count] if sizes else min(same, full)
    excess = max(full - wanted, 0)
    before = excess // 2 if mode == "SAME_UPPER" else excess - excess // 2
    return before, full - wanted - before


@converts("ConvTranspose")
def _conv_transpose(call: Call) -> Node:
    """A convolution, with the taps reversed, of the input spread out with zeros."""
    x, weights, groups = call[0], call[1], call.get("group", 1)
    count = len(_kernel(call))
    strides, dilations = (call.get(name, [1] * count) for name in ("strides", "dilations"))
    extra = call.get("output_padding", [0] * count)
    weights = build.move_axis(build.reshape(weights, groups, -1, *weights.shape[1:]), 1, 2)
    weights = build.reshape(weights, -1, *weights.shape[2:])
    for axis, size in enumerate(x.shape[2:]):
        reach = dilations[axis] * (weights.shape[axis + 2] - 1)
        full = (size - 1) * strides[axis] + 1 + reach + extra[axis]
        before, after = _transposed_pads(call, axis, full, size * strides[axis])
        places = np.arange(before - reach, full - after)
        index = np.where((places % strides[axis] == 0) & (places >= 0), (places // strides[axis]).clip(max=size), size)
        x = build.take(pad(x, axis + 2, 0, 1, constant(0.0)), index, axis + 2)
        weights = build.take(weights, np.arange(weights.shape[axis + 2])[::-1], axis + 2)
    plain = replace(call.with_attributes(group=groups, dilations=dilations), operands=[x, weights, call.optional(2)])
    return _conv(plain)


@converts("DeformConv")
def _deformable_conv(call: Call) -> Node:
    """Imports DeformConv as a plain convolution, for the rules: its offsets move taps, never channels."""
    raise UnsupportedError(reads=[_conv(replace(call, operands=call.operands[:2]))])

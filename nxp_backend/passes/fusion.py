"""Activations and pads that the operator beside them can do by itself."""

import math

import numpy as np

from ..ir import Activation, Node, Op, Padding, Quantization, window
from ..ir.ops import WITH_ACTIVATION
from .editor import Editor, Replacement, rewrite


def clamp_range(activation: Activation, q: Quantization) -> tuple[int, int]:
    """The integers between which an activation holds its output."""
    with np.errstate(over="ignore"):
        steps = [float(np.float32(bound) / np.float32(q.scale)) for bound in activation.bounds]
    low, high = np.clip([math.copysign(np.floor(abs(step) + 0.5), step) + q.zero_point for step in steps], *q.limits)
    return int(low), int(high)


def _asked_range(node: Node) -> tuple[int, int] | None:
    """The range to which a node clamps its first input, if it does nothing else."""
    x, q = node.inputs[0], node.output.quantization
    if q is None or (x.shape, x.quantization) != (node.output.shape, q):
        return None
    if node.op is Op.QUANTIZE:
        return q.limits
    if node.op in (Op.RELU, Op.RELU6):
        return clamp_range(Activation(node.op), q)
    bound = node.inputs[1].data
    if bound is None or bound.min() != bound.max():
        return None
    return (int(bound.min()), q.limits[1]) if node.op is Op.MAXIMUM else (q.limits[0], int(bound.min()))


@rewrite(Op.RELU, Op.RELU6, Op.MAXIMUM, Op.MINIMUM, Op.QUANTIZE)
def fuse_activation(b: Editor, node: Node) -> Replacement:
    """Before: operator -> clamp.  After: the operator with that activation, or as it was if nothing gets clamped."""
    if not (asked := _asked_range(node)):
        return None
    x = node.inputs[0]
    source = b.producer(x, *WITH_ACTIVATION)
    low, high = clamp_range(source["activation"], x.q) if source else x.q.limits
    wanted = max(low, asked[0]), min(high, asked[1])
    if wanted == (low, high):
        return x
    if source and b.is_private(x):
        for activation in Activation:
            if clamp_range(activation, x.q) == wanted:
                return b.like(source, *source.inputs, activation=activation)
    return None


@rewrite(Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.MAX_POOL_2D)
def fuse_pad(b: Editor, node: Node) -> Replacement:
    """Before: x -> PAD -> convolution or max pooling.  After: the operator alone, where SAME padding does the same."""
    pad = b.producer(node.inputs[0], Op.PAD)
    if not pad or any(pad["pads"][0] + pad["pads"][3]):
        return None
    (x,) = pad.inputs
    if pad["value"] != (x.q.limits[0] if node.op is Op.MAX_POOL_2D else x.q.zero_point):
        return None
    for w, (before, _), size, count in zip(window(node), pad["pads"][1:3], x.shape[1:3], node.output.shape[1:3]):
        same = w.same(size)
        if (same.before, same.outputs(size)) != (w.before + before, count):
            return None
    return b.like(node, x, *node.inputs[1:], padding=Padding.SAME)

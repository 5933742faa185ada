"""Activations and pads that the operator beside them can do by itself."""

from ..ir import Activation, Node, Op, Tensor, Window, window
from ..ir.ops import WITH_ACTIVATION
from .editor import Editor, Replacement, rewrite


def _asked_range(node: Node) -> tuple[int, int] | None:
    """The range to which a node clamps its first input, if it does nothing else."""
    x, q = node.inputs[0], node.output.quantization
    if q is None or (x.shape, x.quantization) != (node.output.shape, q):
        return None
    if node.op is Op.QUANTIZE:
        return q.limits
    if node.op in (Op.RELU, Op.RELU6):
        return Activation(node.op).limits(q)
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
    low, high = source["activation"].limits(x.q) if source else x.q.limits
    wanted = max(low, asked[0]), min(high, asked[1])
    if wanted == (low, high):
        return x
    if source and b.is_private(x):
        for activation in Activation:
            if activation.limits(x.q) == wanted:
                return b.like(source, *source.inputs, activation=activation)
    return None


def unpadded(b: Editor, node: Node) -> tuple[Tensor, tuple[Window, ...]]:
    """The input and windows of a convolution or max pooling, with a PAD before it counted as its own padding."""
    x, pad = node.inputs[0], b.producer(node.inputs[0], Op.PAD)
    neutral = x.q.limits[0] if node.op is Op.MAX_POOL_2D else x.q.zero_point
    if not pad or pad["value"] != neutral or any(pad["pads"][0] + pad["pads"][3]):
        return x, window(node)
    sides = zip(window(node), pad["pads"][1:3])
    return pad.inputs[0], tuple(w.padded(w.before + before, w.after + after) for w, (before, after) in sides)


@rewrite(Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.MAX_POOL_2D)
def fuse_pad(b: Editor, node: Node) -> Replacement:
    """Before: x -> PAD -> convolution or max pooling.  After: the operator alone, where SAME padding does the same."""
    x, windows = unpadded(b, node)
    if x is node.inputs[0] or any(w.reaching(size) != w.same(size) for w, size in zip(windows, x.shape[1:3])):
        return None
    return b.like_windowed(node, x, *node.inputs[1:], windows=windows)

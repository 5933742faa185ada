"""Convolutions and poolings in the forms that an NPU runs fastest."""

import numpy as np

from ..ir import Node, Op, Quantization, Window, window
from ..targets.ethos_u import FAST_MEMORY_BYTES, NATIVE_DILATION, NATIVE_STRIDE
from .editor import Editor, Replacement, rewrite
from .fusion import unpadded
from .weights import layer_outputs

_SHORTEST_POOL = 4  # a smaller kernel takes as long
_MOST_CARRIED = 20  # channels; past that, Vela's estimate gains little for the doubled multiply-adds


@rewrite(Op.CONV_2D, Op.DEPTHWISE_CONV_2D, is_tuned=True)
def fold_dilation(b: Editor, conv: Node) -> Replacement:
    """Before: a sequence -> convolution of dilation d.  After: it as rows of d steps -> convolution down the rows."""
    x, weights, *bias = conv.inputs
    batch, height, length, channels = x.shape
    vertical, w = window(conv)
    if height > 1 or vertical.kernel > 1 or w.dilation <= NATIVE_DILATION or w.stride > 1:
        return None
    if length % w.dilation or w.before % w.dilation or w.after % w.dilation:
        return None
    rows = b.reshape(x, (batch, length // w.dilation, w.dilation, channels))
    upright = b.constant(weights.values.swapaxes(1, 2), weights.q)
    windows = [Window(w.kernel, 1, 1, w.before // w.dilation, w.after // w.dilation), Window(1)]
    return b.reshape(b.like_windowed(conv, rows, upright, *bias, windows=windows), conv.output.shape)


@rewrite(Op.CONV_2D, is_tuned=True)
def fold_wide_stride(b: Editor, conv: Node) -> Replacement:
    """Before: x -> CONV_2D that steps s pixels along a row.  After: x with s pixels as one -> CONV_2D that steps 1."""
    _, weights, *bias = conv.inputs
    x, (vertical, w) = unpadded(b, conv)
    batch, height, width, channels = x.shape
    if w.stride <= NATIVE_STRIDE or w.dilation > 1 or w.kernel < w.stride or width % w.stride:
        return None
    # Zeros round the padding and the kernel up to whole strides.
    lead = -w.before % w.stride
    taps = np.pad(weights.values, [(0, 0), (0, 0), (lead, -(lead + w.kernel) % w.stride), (0, 0)])
    deep = b.constant(taps.reshape(*taps.shape[:2], -1, w.stride * channels), weights.q)
    patches = b.reshape(x, (batch, height, width // w.stride, w.stride * channels))
    kernel, before = deep.shape[2], (w.before + lead) // w.stride
    after = conv.output.shape[2] - 1 + kernel - before - patches.shape[2]
    if after < 0:
        return None
    return b.like_windowed(conv, patches, deep, *bias, windows=[vertical, Window(kernel, 1, 1, before, after)])


@rewrite(Op.CONV_2D, is_tuned=True)
def fold_tall_stride(b: Editor, conv: Node) -> Replacement:
    """Before: x -> CONV_2D whose rows of patches do not overlap.  After: each such row as an image of a batch."""
    x, (w, horizontal) = unpadded(b, conv)
    batch, height, *row = x.shape
    if not b.target.uses_vela or w.stride <= NATIVE_STRIDE or w != Window(w.stride, w.stride) or height % w.stride:
        return None
    strips = b.reshape(x, (batch * height // w.stride, w.stride, *row))
    patches = b.like_windowed(conv, strips, *conv.inputs[1:], windows=[Window(w.kernel), horizontal])
    return b.reshape(patches, conv.output.shape)


@rewrite(Op.CONCATENATION, is_tuned=True)
def carry_through_depthwise(b: Editor, node: Node) -> Replacement:
    """Before: CONV_2D -> x, and (x, DEPTHWISE(x)) -> CONCATENATION, for which x must be copied.

    After: CONV_2D that gives x twice -> DEPTHWISE that passes the first half through.
    """
    if len(node.inputs) != 2 or node["axis"] != 3:
        return None
    x, y = node.inputs
    conv, cheap = b.producer(x, Op.CONV_2D), b.private_producer(y, Op.DEPTHWISE_CONV_2D)
    if not conv or not cheap or cheap.inputs[0] is not x or y.shape != x.shape or cheap["stride"] != (1, 1):
        return None
    channels = x.shape[3]
    if len(b.readers(x)) > 2 or b.is_output(x) or channels > _MOST_CARRIED:
        return None
    (low, high), (lowest, highest) = (layer["activation"].limits(x.q) for layer in (conv, cheap))
    rows, columns = window(cheap)
    if low < lowest or high > highest or rows.before % rows.dilation or columns.before % columns.dilation:
        return None
    _, weights, *bias = cheap.inputs
    copy = np.zeros_like(weights.values)
    copy[0, rows.before // rows.dilation, columns.before // columns.dilation] = 1
    scales = [*[1.0] * channels, *np.broadcast_to(weights.q.scales, channels)]
    both = b.constant(np.concatenate([copy, weights.values], 3), Quantization.of(scales, axis=3))
    biases = [b.constant(np.concatenate([np.zeros_like(t.values), t.values])) for t in bias]
    twice = layer_outputs(b, conv, conv.inputs[0], conv.inputs[1], (*range(channels), *range(channels)))
    return b.like(cheap, twice, both, *biases)


@rewrite(Op.MAX_POOL_2D, is_tuned=True)
def pool_before_joining(b: Editor, pool: Node) -> Replacement:
    """Before: parts -> CONCATENATION of channels -> MAX_POOL_2D.  After: each part is pooled as it is made."""
    x, windows = unpadded(b, pool)
    join = b.private_producer(x, Op.CONCATENATION)
    if not join or join["axis"] != 3 or not b.is_private(pool.inputs[0]) or x.nbytes <= FAST_MEMORY_BYTES // 2:
        return None
    return b.concatenate([b.like_windowed(pool, part, windows=windows) for part in join.inputs], 3)


@rewrite(Op.MAX_POOL_2D, is_tuned=True)
def separate_max_pool(b: Editor, pool: Node) -> Replacement:
    """Before: x -> 5x5 MAX_POOL_2D.  After: x -> 5x1 MAX_POOL_2D -> 1x5 MAX_POOL_2D."""
    rows, columns = window(pool)
    if min(rows.kernel, columns.kernel) <= _SHORTEST_POOL or max(pool["stride"]) > 1 or pool.output.shape[2] == 1:
        return None
    tall = b.like_windowed(pool, pool.inputs[0], windows=[rows, Window(1)])
    return b.like_windowed(pool, tall, windows=[Window(1), columns])


@rewrite(Op.CONV_2D)
def hide_pad_from_vela(b: Editor, conv: Node) -> Replacement:
    """Before: x -> PAD -> CONV_2D of a wide stride, on which Vela fails once it has fused the two.

    After: the PAD on rows of bytes, between reshapes.
    """
    x, (rows, columns) = unpadded(b, conv)
    if not b.target.uses_vela or max(conv["stride"]) <= NATIVE_STRIDE or x is conv.inputs[0]:
        return None
    batch, height, width, channels = x.shape
    pads = (0, 0), (0, 0), (rows.before, rows.after), (columns.before * channels, columns.after * channels)
    padded = b.pad(b.reshape(x, (batch, 1, height, width * channels)), pads)
    return b.like(conv, b.reshape(padded, conv.inputs[0].shape), *conv.inputs[1:])

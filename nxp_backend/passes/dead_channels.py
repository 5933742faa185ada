"""Channels that training has killed: they have one value whatever the input, so the layer after need not read them.

Each channel's range follows from the weights alone, so no data is involved and nothing is approximate.
"""

from dataclasses import replace

import numpy as np

from ..ir import Builder, Graph, Node, Op, Tensor, window
from ..ir.ops import DENSE, POOLS, RESIZES, WEIGHTED, WINDOWED, keeps_channels_apart

Range = np.ndarray  # the least and the greatest integer of each channel, as two rows
_INT32 = 2**31 - 1
_MULTIPLIER_ERROR = 1e-6  # relative: a product of scales may be taken in float32


def with_constants_in_biases(graph: Graph) -> Graph:
    """Before: a dense layer that reads constant channels.  After: zero weights for them, and their sum in the bias."""
    ranges: dict[Tensor, Range] = {}
    nodes = []
    for node in graph.nodes:
        x = node.inputs[0]
        if x.dtype == node.output.dtype == np.int8 and x.quantization and x.rank and node.output.rank:
            given = ranges[x] if x in ranges else np.repeat([[-128], [127]], x.shape[-1], 1)
            node = _folded(node, given) if node.op in DENSE else node
            if (found := _range(node, given)) is not None:
                ranges[node.output] = found
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _sees_padding(layer: Node) -> bool:
    return layer.op is Op.TRANSPOSE_CONV or (layer.op in WINDOWED and any(w.before or w.after for w in window(layer)))


def _centred(layer: Node, given: Range) -> Range:
    low, high = given - layer.inputs[0].zero
    return np.array([np.minimum(low, 0), np.maximum(high, 0)] if _sees_padding(layer) else [low, high])


def _folded(layer: Node, given: Range) -> Node:
    (x, weights, *bias), (low, high) = layer.inputs, _centred(layer, given)
    if not (is_constant := low == high).any():
        return layer
    taps = weights.values[..., is_constant].astype(np.int64)
    total = sum((each.values for each in bias), (taps * low[is_constant]).reshape(len(taps), -1).sum(1))
    if np.abs(total).max() > _INT32:
        return layer
    rest = Builder.constant(np.where(is_constant, np.int8(0), weights.values), weights.q)
    return replace(layer, inputs=(x, rest, Builder.constant(total.astype(np.int32))))


def _range(node: Node, given: Range) -> Range | None:
    x, y = node.inputs[0], node.output
    if node.op in WEIGHTED:
        return _layer_range(node, _centred(node, given))
    if x.shape[-1] != y.shape[-1] or not (keeps_channels_apart(node) or node.op is Op.RESHAPE):
        return None
    if node.op is Op.MEAN:
        return np.where((given == x.zero).all(0), y.zero, [[-128], [127]])
    if node.op is Op.PAD:
        return np.array([np.minimum(given[0], node["value"]), np.maximum(given[1], node["value"])])
    if node.op in POOLS:
        return given.clip(*node["activation"].limits(y.q))
    return given if node.op in RESIZES or node.op is Op.RESHAPE else None


def _layer_range(layer: Node, centred: Range) -> Range:
    (x, weights, *bias), q = layer.inputs, layer.output.q
    taps = weights.values.reshape(len(weights.values), -1, weights.shape[-1])
    up, down = (part.sum(1, np.int64) for part in (taps.clip(0, None), taps.clip(None, 0)))
    if layer.op is Op.DEPTHWISE_CONV_2D:
        centred = centred.repeat(weights.shape[3] // x.shape[3], 1)
        sums = centred * up + centred[::-1] * down
    else:
        sums = centred @ up.T + centred[::-1] @ down.T
    sums = sum((each.values for each in bias), sums)
    step = x.q.scale * np.array(weights.q.scales) / q.scale
    # The first of TFLite's two roundings moves a result by less than one step of the sum.
    doubt = (step + _MULTIPLIER_ERROR * (1 + np.abs(sums * step))) * [[-1], [1]]
    overflows = np.abs(sums).max(0) * np.maximum(2 * step, 1) > _INT32
    levels = np.where(overflows, [[-128], [127]], np.floor(sums * step + doubt + 0.5) + q.zero_point)
    return levels.clip(*layer["activation"].limits(q)).astype(np.int64)

"""Sheds per-channel state from layers that treat every channel alike, as a hard sigmoid does.

Before: x[1, 1, 1, 576] -> DEPTHWISE 1x1.
After:  x -> RESHAPE[1, 1, 36, 16] -> DEPTHWISE 1x1 -> RESHAPE[1, 1, 1, 576].
"""

import math
from dataclasses import replace

import numpy as np

from ..ir import Builder, Graph, Node, Op
from ..targets import Target
from .micro import TENSOR_BYTES, state_bytes

_LANES = 16  # channels that keep an NPU's pipelines full


def narrow_uniform_layers(graph: Graph, target: Target) -> Graph:
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in _narrowed(node, target)))


def _narrowed(node: Node, target: Target) -> list[Node]:
    if not _is_uniform(node):
        return [node]
    x, *weights = node.inputs
    batch, height, width, channels = x.shape
    lanes = math.gcd(channels, _LANES)
    b = Builder()
    b.origin = node.origin
    folded = b.reshape(x, (batch, height, width * channels // lanes, lanes))
    result = b.like(node, folded, *(constant.take(-1, range(lanes)) for constant in weights))
    b.append(Node(Op.RESHAPE, (result,), node.output, {"shape": x.shape}, node.origin))
    saves = sum(map(state_bytes, b.nodes)) + 2 * TENSOR_BYTES < state_bytes(node)
    return b.nodes if saves and lanes >= 4 and not any(map(target.refusal, b.nodes)) else [node]


def _is_uniform(node: Node) -> bool:
    if node.op is not Op.DEPTHWISE_CONV_2D or node.activations != node.inputs[:1] or not node.output.quantization:
        return False
    x, weights, *bias = node.inputs
    pointwise = weights.size == x.shape[3] and node.output.shape == x.shape
    values = [weights.q.scales, *(constant.data for constant in (weights, *bias))]
    return pointwise and all(len(np.unique(np.asarray(each))) == 1 for each in values)

"""A rough cost of nodes on an NPU, to choose between equal graphs. The unit is a byte written by a compute operator."""

from collections.abc import Iterable

from ..ir import Node, Op
from ..ir.ops import MOVES, WEIGHTED

OPERATOR_COST = 256  # of starting one
CHANNELS_AT_ONCE = 8  # fewer take just as long
_MULTIPLY_ADDS_PER_BYTE = 64
_COPY_COST = 2


def cost(nodes: Iterable[Node]) -> int:
    return sum(map(_node_cost, nodes))


def _node_cost(node: Node) -> int:
    if node.op is Op.RESHAPE:
        return 1
    channels = node.output.shape[-1] if node.output.rank else 1
    written = node.output.nbytes // channels * (channels + -channels % CHANNELS_AT_ONCE)
    if node.op in MOVES:
        return OPERATOR_COST + _COPY_COST * written
    weights = node.inputs[1].size if node.op in WEIGHTED else 0
    return OPERATOR_COST + written + weights + written * weights // channels // _MULTIPLY_ADDS_PER_BYTE

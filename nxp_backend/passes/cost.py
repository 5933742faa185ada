"""A rough cost of nodes, to choose between equal graphs. The unit is a byte read or written."""

from collections.abc import Iterable

from ..ir import Node, Op
from ..ir.ops import WEIGHTED

OPERATOR_COST = 256  # of starting one
_MULTIPLY_ADDS_PER_BYTE = 32


def cost(nodes: Iterable[Node]) -> int:
    return sum(map(_node_cost, nodes))


def _node_cost(node: Node) -> int:
    out = node.output
    if node.op is Op.RESHAPE:
        return 1
    if node.op is Op.SLICE:
        return OPERATOR_COST + 2 * out.nbytes
    multiply_adds = out.size * node.inputs[1].size // out.shape[-1] if node.op in WEIGHTED else 0
    return OPERATOR_COST + sum(x.nbytes for x in (*node.inputs, out)) + multiply_adds // _MULTIPLY_ADDS_PER_BYTE

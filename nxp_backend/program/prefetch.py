"""The SRAM that weights pass through, on their way from flash to an NPU that cannot read it."""

from collections.abc import Iterable
from dataclasses import replace

from .. import passes
from ..ir import Graph, Node
from ..ir.ops import DENSE
from ..memory.liveness import aligned
from ..memory.tiling.channels import GRAIN, Chain
from ..passes.editor import Stage
from ..passes.slices import split_wide_concatenation
from ..targets import Target

# A layer is never cut finer. Each piece adds about 300 bytes of state, and the call of an operator.
SMALLEST_PIECE = 16 * 1024


def prefetch_bytes(graphs: Iterable[Graph], target: Target) -> int:
    """An estimate: the largest layer's constants. Only the vendor's compiler knows the buffer's true size."""
    return 0 if target.npu_reads_flash else max((_constants(n) for graph in graphs for n in graph.nodes), default=0)


def with_narrow_layers(graph: Graph, most: int, target: Target) -> Graph:
    """Cuts each dense layer with more than `most` bytes of constants into groups of output channels."""
    nodes: list[Node] = []
    for node in graph.nodes:
        units = node.output.shape[-1] // GRAIN if node.op in DENSE and node.activations == node.inputs[:1] else 0
        if units > 1 and _constants(node) > most and not target.refusal(node):
            units_in_a_group = max(most * units // _constants(node), 1)
            nodes += Chain((node,), 0).split(-(-units // units_in_a_group), target)
        else:
            nodes.append(node)
    if len(nodes) == len(graph.nodes):
        return graph
    return passes.apply([Stage([split_wide_concatenation])], replace(graph, nodes=tuple(nodes)), target)


def _constants(node: Node) -> int:
    return sum(aligned(tensor.nbytes) for tensor in node.inputs if tensor.is_constant)

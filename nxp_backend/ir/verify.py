"""Checks that a graph is well formed."""

from ..errors import GraphError
from .accessor import Arena
from .graph import Graph, Node
from .ops import MOVES, output_shape, value_inputs


def verify(graph: Graph) -> None:
    for index, node in enumerate(graph.nodes):
        try:
            verify_node(node)
        except GraphError as error:
            raise GraphError(f"operator {index} ({node.op}) {error}") from None
    verify_order(graph)


def verify_order(graph: Graph) -> None:
    defined = set(graph.inputs)
    for index, node in enumerate(graph.nodes):
        if not defined.issuperset(node.activations):
            raise GraphError(f"operator {index} ({node.name}) reads a tensor before it is written")
        if node.output in defined or node.output.is_constant:
            raise GraphError(f"operator {index} ({node.name}) writes a tensor that already has a value")
        defined.add(node.output)
    if not defined.issuperset(tensor for tensor in graph.outputs if not tensor.is_constant):
        raise GraphError("an output is never written")


def verify_node(node: Node) -> None:
    shape, kind = output_shape(node.op, node.inputs, node.options), (node.output.dtype, node.output.quantization)
    if shape != node.output.shape:
        raise GraphError(f"gives shape {shape}, not {node.output.shape}")
    if node.op in MOVES and any((t.dtype, t.quantization) != kind for t in value_inputs(node.op, node.inputs)):
        raise GraphError("only moves values, yet its input and output are quantized differently")


def verify_bounds(arena: Arena) -> None:
    """Checks that every element of every tensor lies in the arena, aligned to its size."""
    for view in arena.accessors.values():
        steps = (view.offset, *view.strides)
        if min(steps) < 0 or view.end > arena.size or any(step % view.itemsize for step in steps):
            raise GraphError(f"{view} is misaligned or outside the arena of {arena.size} bytes")

"""Proves a memory plan safe from its accessors alone, knowing nothing of how they were chosen."""

from ..errors import GraphError
from ..ir import Accessor, Arena, Graph, Node, Op, Tensor
from ..ir.ops import ELEMENTWISE, results
from .liveness import ALIGNMENT, overlap


def verify_arena(graph: Graph, arena: Arena, contiguous: bool) -> None:
    """Raises `GraphError` unless every tensor keeps its value from when it is written until it is last read.

    An operator that the arena makes free writes nothing, and its output is made of bytes that were live until then.
    So it is enough that no write touches a live tensor.
    """
    boundary = {*graph.inputs, *graph.outputs}
    for tensor in graph.tensors:
        if not tensor.is_constant:
            _check_accessor(tensor, arena, contiguous or tensor in boundary)
    last_read = {tensor: step for step, node in enumerate(graph.nodes) for tensor in node.inputs}
    last_read.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
    live: dict[Tensor, tuple[int, int]] = {}

    def write(place: Accessor, writer: str, spared: Tensor | None = None) -> None:
        start, end = place.offset, place.end
        for tensor, (low, high) in live.items():
            if low < end and start < high and tensor is not spared and overlap(place, arena.accessors[tensor]):
                raise GraphError(f"{writer} overwrites a live tensor of shape {list(tensor.shape)} at offset {low}")

    for index, tensor in enumerate(graph.inputs):
        write(arena.accessors[tensor], f"input {index}")
        live[tensor] = arena.accessors[tensor].offset, arena.accessors[tensor].end
    live = {tensor: span for tensor, span in live.items() if tensor in last_read}
    for step, node in enumerate(graph.nodes):
        output, writer = arena.accessors[node.output], f"operator {step} ({node.op})"
        dying = [tensor for tensor in dict.fromkeys(node.activations) if last_read[tensor] == step]
        if node.op is Op.CONCATENATION:
            for _, place in arena.moves(node):
                write(place, writer)
        elif node.op in ELEMENTWISE:
            write(output, writer, spared=next((t for t in dying if arena.accessors[t] == output), None))
        elif node.op is Op.PAD and dying and _pads_in_place(node, arena):
            write(output, writer, spared=dying[0])
        elif node.op is Op.CALL:
            for result in results(node, graph):
                write(arena.accessors[result], writer)
                live[result] = arena.accessors[result].offset, arena.accessors[result].end
        elif node.op is Op.RESULT:
            del live[node.output]
        elif not arena.is_free(node):
            write(output, writer)
        for tensor in dying:
            del live[tensor]
        if node.output in last_read:
            live[node.output] = output.offset, output.end


def _pads_in_place(node: Node, arena: Arena) -> bool:
    """Whether the input is between the borders already, or so far ahead that no run of it is overwritten unread."""
    source, output = arena.accessors[node.inputs[0]], arena.accessors[node.output]
    inside = output.slice(tuple(before for before, _ in node["pads"]), source.shape)
    run = source.itemsize
    for size, padded in zip(reversed(source.shape), reversed(output.shape)):
        run *= size
        if size != padded:
            break
    return inside == source or (source.is_contiguous and output.is_contiguous and inside.end <= source.end - run)


def _check_accessor(tensor: Tensor, arena: Arena, contiguous: bool) -> None:
    accessor, what = arena.accessors.get(tensor), f"a tensor of shape {list(tensor.shape)}"
    if accessor is None or (accessor.shape, accessor.itemsize) != (tensor.shape, tensor.dtype.itemsize):
        raise GraphError(f"{what} has no accessor that fits it")
    if accessor.offset < 0 or accessor.end > arena.size:
        raise GraphError(f"{what} lies outside the arena")
    if contiguous and (accessor.offset % ALIGNMENT or not accessor.is_contiguous):
        raise GraphError(f"{what} must be contiguous and aligned")
    extent = accessor.itemsize
    for stride, size in sorted(zip(accessor.strides, accessor.shape)):
        if size > 1 and stride < extent:
            raise GraphError(f"{what} overlaps itself")
        extent += (size - 1) * stride

"""A model of TFLite Micro's arena."""

from dataclasses import dataclass

from ..ir import Arena, Graph, Node, Op
from ..ir.ops import REDUCTIONS, WEIGHTED
from .liveness import aligned, lifetimes


@dataclass(frozen=True)
class MicroArena:
    head: int  # tensors and kernel scratch
    tail: int  # the interpreter's own state, and each operator's
    needed: int  # enough to allocate, which takes room of its own for a moment

    @property
    def total(self) -> int:
        return self.head + self.tail


def scratch(node: Node) -> list[int]:
    """The buffers that a reference kernel borrows from the head while it runs."""
    if node.op is Op.TRANSPOSE_CONV:
        return [aligned(node.output.size * 4 * node.output.dtype.itemsize)]
    if node.op in REDUCTIONS:
        return [aligned(node.output.size * 4), 16, 16]
    return []


def state_bytes(node: Node) -> int:
    return 400 + (8 * node.output.shape[-1] if node.op in WEIGHTED else 0)


def micro_arena(graph: Graph, offline: Arena) -> MicroArena:
    spans = [
        (life, offline.accessors[t].offset, aligned(offline.accessors[t].end)) for t, life in lifetimes(graph).items()
    ]
    head = max(high for _, _, high in spans)
    for step, node in enumerate(graph.nodes):
        if sizes := scratch(node):
            taken = [(low, high) for (first, last), low, high in spans if first <= step <= last]
            for size in sorted(sizes, reverse=True):
                offset = 0
                for low, high in sorted(taken):
                    if low - offset >= size:
                        break
                    offset = max(offset, high)
                taken.append((offset, offset + size))
                head = max(head, offset + size)
    tail = 2048 + sum(map(state_bytes, graph.nodes))
    return MicroArena(head, tail, aligned(max(head, 4096 + 100 * len(graph.tensors)) + tail))

"""Orders operators for the lowest peak. Only stretches around the peak change: elsewhere the model's order stands."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate, islice

from ..ir import Accessor, Graph, Node, Op, Tensor
from ..ir.accessor import view_through
from .fusion import overwritable
from .liveness import ALIGNMENT
from .micro import scratch

_REACH = 40  # operators on each side of the peak that may move
_BEAM = 16  # partial orders kept at each step
_CHOICES = 6  # ready operators tried after each


def is_alias(node: Node) -> bool:
    """Whether the output is a contiguous, aligned view of the input."""
    if node.op not in (Op.SLICE, Op.RESHAPE):
        return False
    view = view_through(node, Accessor.dense(0, node.inputs[0].shape, node.output.dtype.itemsize))
    return view is not None and view.is_contiguous and view.offset % ALIGNMENT == 0


def hoist_aliases(graph: Graph, also: Collection[Tensor] = ()) -> Graph:
    """Takes each view as soon as its source exists, so that the bytes which no view covers are free sooner."""
    aliases: dict[Tensor, list[Node]] = defaultdict(list)
    others: list[Node] = []
    for node in graph.nodes:
        (
            aliases[node.inputs[0]]
            if (is_alias(node) and node.activations)
            or (node.op is Op.SLICE and node.output in also)
            or node.op is Op.RESULT
            else others
        ).append(node)
    pending = [*(node for tensor in graph.inputs for node in aliases[tensor]), *others][::-1]
    nodes = []
    while pending:
        nodes.append(pending.pop())
        pending += reversed(aliases[nodes[-1].output])
    return replace(graph, nodes=tuple(nodes))


def reorder(graph: Graph) -> Graph:
    """The same graph object if no better order is found."""
    schedule = min(_Schedule(graph, graph.nodes), _Schedule(graph, _depth_first(graph)), key=_Schedule.peak)
    while schedule.effort > 0 and schedule.lower_peak():
        pass
    return graph if tuple(schedule.nodes) == graph.nodes else replace(graph, nodes=tuple(schedule.nodes))


def _depth_first(graph: Graph) -> list[Node]:
    """Each node as late as can be, with the longest branch first, so that few branches are open at once."""
    depth = dict.fromkeys(graph.inputs, 0)
    for node in graph.nodes:
        depth[node.output] = 1 + max(map(depth.__getitem__, node.activations), default=0)
    order: dict[Node, None] = {}
    pending = [node for node in reversed(graph.nodes) if not graph.users[node.output]]
    while pending:
        sources = [t for t in pending[-1].activations if t in graph.producer and graph.producer[t] not in order]
        if sources:
            pending.append(graph.producer[max(sources, key=depth.__getitem__)])
        else:
            order[pending.pop()] = None
    return list(order)


class _Schedule:
    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        self.graph, self.nodes, self.outputs = graph, list(nodes), set(graph.outputs)
        self.effort = 10_000 + 20 * len(nodes)  # operators that the search may still try
        self.sizes = {tensor: tensor.nbytes for tensor in (*graph.inputs, *(node.output for node in nodes))}
        self.reads = {node: tuple(dict.fromkeys(node.activations)) for node in graph.nodes}
        self.reusable = {node: _reusable(node) for node in graph.nodes}
        self.scratch = {node: sum(scratch(node)) for node in graph.nodes}
        self.during, self.growth = [0] * len(self.nodes), [0] * len(self.nodes)
        self.last_read = {tensor: step for step, node in enumerate(nodes) for tensor in self.reads[node]}
        self._measure(0, len(self.nodes))

    def _run(self, node: Node, dying: Sequence[Tensor]) -> tuple[int, int]:
        """How many more bytes are live while the node runs, and after it, than before."""
        during = growth = self.sizes[node.output]
        for tensor in dying:
            growth -= self.sizes[tensor]
            during -= self.sizes[tensor] * (tensor in self.reusable[node])
        return max(during, 0) + self.scratch[node], growth

    def _dies_before(self, tensor: Tensor, end: int) -> bool:
        return tensor not in self.outputs and self.last_read[tensor] < end

    def _measure(self, start: int, end: int) -> None:
        for step in range(start, end):
            dying = [t for t in self.reads[self.nodes[step]] if self._dies_before(t, step + 1)]
            self.during[step], self.growth[step] = self._run(self.nodes[step], dying)

    def _live(self) -> list[int]:
        """Before each node, and at the end."""
        return list(accumulate(self.growth, initial=sum(tensor.nbytes for tensor in self.graph.inputs)))

    def peak(self) -> int:
        return max(map(int.__add__, self._live(), self.during))

    def lower_peak(self) -> bool:
        live = self._live()
        self.effort -= len(live) // 16
        peak, at = max((live[step] + extra, -step) for step, extra in enumerate(self.during))
        # The stretch ends where little is live, since few branches are open there.
        start = min(range(max(-at - _REACH, 0), max(-at - _REACH // 2, 0) + 1), key=live.__getitem__)
        last = len(self.nodes)
        end = min(range(min(_REACH // 2 - at, last), min(_REACH - at, last) + 1), key=live.__getitem__)
        better = self._search(start, end, live[start], peak)
        if better:
            self.nodes[start:end] = better
            reads = {t: step for step, node in enumerate(better, start) for t in self.reads[node]}
            self.last_read.update((t, step) for t, step in reads.items() if self.last_read[t] < end)
            self._measure(start, end)
        return bool(better)

    def _search(self, start: int, end: int, live: int, peak: int) -> list[Node]:
        """A beam search over the sets of operators already run, as bit masks, for an order that stays below `peak`."""
        nodes = self.nodes[start:end]
        bit = {node.output: 1 << index for index, node in enumerate(nodes)}
        needs = [sum(bit.get(tensor, 0) for tensor in self.reads[node]) for node in nodes]
        readers: dict[Tensor, int] = {}  # of the tensors that die in this stretch
        for node in nodes:
            readers |= {t: readers.get(t, 0) | bit[node.output] for t in self.reads[node] if self._dies_before(t, end)}
        beam: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, live, ())}
        for _ in nodes:
            reached: dict[int, tuple[int, int, tuple[int, ...]]] = {}
            for done, (highest, live, order) in beam.items():
                first = (~done & done + 1).bit_length() - 1
                ready = (i for i in range(first, len(nodes)) if not (done >> i & 1 or needs[i] & ~done))
                for index in islice(ready, _CHOICES):
                    node, after = nodes[index], done | 1 << index
                    self.effort -= 1
                    during, growth = self._run(node, [t for t in self.reads[node] if not readers.get(t, -1) & ~after])
                    state = max(highest, live + during), live + growth, (*order, index)
                    if state[0] < peak and state <= reached.get(after, state):
                        reached[after] = state
            beam = dict(sorted(reached.items(), key=lambda entry: entry[1])[:_BEAM])
        return [nodes[index] for _, _, order in beam.values() for index in order]


def _reusable(node: Node) -> Sequence[Tensor]:
    """The inputs whose bytes the output can take over, if they die here."""
    if node.op is Op.CONCATENATION:
        return node.inputs if math.prod(node.output.shape[: node["axis"]]) == 1 else ()
    return node.inputs if node.op is Op.PAD or is_alias(node) else overwritable(node)

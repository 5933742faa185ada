"""One graph's tensors, fused and placed under one rule."""

from dataclasses import replace
from functools import cached_property

from ..ir import Arena, Graph
from ..targets import Target
from .fusion import Forest, Rule
from .liveness import Block, disjoint, profile
from .micro import MicroArena, micro_arena, scratch
from .placement import place


class Layout:
    """Placement, the slow step, waits until the arena is asked for."""

    def __init__(
        self, graph: Graph, target: Target, rule: Rule = Rule.CONTIGUOUS, peak: int = 0, effort: int = 100_000, apart=()
    ) -> None:
        self.graph, self.forest, self._effort = graph, Forest(graph, target, rule, peak, apart), effort
        self._groups = [list(disjoint(map(self.forest.block, tree))) for tree in self.forest.trees.values()]
        if rule is Rule.CONTIGUOUS:  # leave gaps for TFLite Micro to put its scratch in
            sizes = (sum(scratch(node)) for node in graph.nodes)
            self._groups += [[Block(step, step, 0, size)] for step, size in enumerate(sizes) if size]
        self.live: list[int] = profile((block for group in self._groups for block in group), len(graph.nodes)).tolist()
        self.bound = max(self.live)

    @cached_property
    def arena(self) -> Arena:
        offsets, size = place(self._groups, self.bound, self._effort)
        accessors = dict(self.forest.accessors)
        for tree, offset in zip(self.forest.trees.values(), offsets):
            accessors.update((t, replace(accessors[t], offset=accessors[t].offset + offset)) for t in tree)
        return Arena(size, accessors)

    @cached_property
    def micro(self) -> MicroArena:
        return micro_arena(self.graph, self.arena)

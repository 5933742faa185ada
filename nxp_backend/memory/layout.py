"""One graph's tensors, fused and placed under each rule."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from ..ir import Arena, Graph, Op, Tensor
from ..targets import Target
from .fusion import Addressing, Forest
from .liveness import Block, Lifetime, disjoint, profile
from .micro import MicroArena, micro_arena, scratch
from .placement import Placement, place

TILED_EFFORT = 4000  # of placement, for each operator
_MOST_EFFORT = 1_000_000  # about a third of a second
_POLISH = 6
_SLACK = 1.02  # how far above the bound a placement may be before views are given up for a better one


class Layout:
    """Under the contiguous rule. Placement, the slow step, waits until the arena is asked for."""

    def __init__(self, graph: Graph, target: Target, apart: Collection[Tensor] = (), effort: int = 1000) -> None:
        """The tensors in `apart` get bytes of their own. `effort` is that of placement, for each operator."""
        self.graph, self._target, self._apart = graph, target, apart
        self._effort = min(effort * len(graph.nodes), _MOST_EFFORT)
        self.forest = Forest(graph, target, Addressing.CONTIGUOUS, apart)
        sizes = (sum(scratch(node)) for node in graph.nodes)
        gaps = [[Block(step, step, 0, size)] for step, size in enumerate(sizes) if size]  # for TFLite Micro to fill
        self._groups = _groups(self.forest) + gaps
        self.live = _live(self._groups, graph)
        self.bound = max(self.live)
        self._hint: Placement | None = None

    @cached_property
    def _placement(self) -> Placement:
        return place(self._groups, self.bound, self._effort, self._hint)

    @cached_property
    def arena(self) -> Arena:
        return _arena(self.forest, self._placement)

    @cached_property
    def micro(self) -> MicroArena:
        return micro_arena(self.graph, self.arena)

    def polished(self) -> "Layout":
        """The same views, with much more effort spent on placing them."""
        if self._hint or self.arena.size == self.bound:
            return self
        other = Layout(self.graph, self._target, self._apart)
        other._effort, other._hint = _POLISH * self._effort, self._placement
        return other

    def loosened(self) -> "Layout":
        """This layout, or one with fewer views if their rigid shapes would not pack and so raised the peak."""
        best = self
        for find_apart in (self._tails, lambda: set(self.forest.lifetimes)):
            if best.arena.size > _SLACK * best.bound and (apart := find_apart()):
                other = Layout(self.graph, self._target, apart)
                if other.bound < best.arena.size and other.arena.size < best.arena.size:
                    best = other
        return best

    def _tails(self) -> set[Tensor]:
        """Small slices that outlast the tensor which they are cut from."""
        last = {tensor: lifetime.last for tensor, lifetime in self.forest.lifetimes.items()}
        return {
            node.output
            for node in self.graph.nodes
            if node.op is Op.SLICE and node.activations and 2 * node.output.size <= node.inputs[0].size
            if last[node.output] > last[node.inputs[0]]
            if any(user.op is not Op.SLICE for user in self.graph.users[node.inputs[0]])
        }

    def strided(self) -> tuple[Forest, Arena]:
        """The same graph under the strided rule, in an arena that is no larger."""
        plain: set[Tensor] = set()
        for _ in range(3):
            forest = Forest(self.graph, self._target, Addressing.STRIDED, self._apart, self.bound, plain)
            groups = _groups(forest)
            bound = max(_live(groups, self.graph))
            goal = bound if bound * _SLACK < self.bound else max(bound, self.arena.size)
            if (
                goal == self.arena.size
                and forest.trees == self.forest.trees
                and forest.accessors == self.forest.accessors
            ):
                return forest, self.arena
            hint = Placement(self.arena.size, [self.arena.accessors[root].offset for root in forest.trees])
            placement = place(groups, goal, min(self._effort // 2, _MOST_EFFORT), hint)
            if placement.size <= self.arena.size:
                return forest, _arena(forest, placement)
            crowded = [
                Lifetime(block.first, block.last)
                for group, offset in zip(groups, placement.offsets)
                for block in group
                if offset + block.high > self.arena.size
            ]
            plain |= {t for t, lifetime in forest.lifetimes.items() if any(map(lifetime.meets, crowded))}
        return Forest(
            self.graph, self._target, Addressing.STRIDED, self._apart, self.bound, forest.lifetimes
        ), self.arena


def _groups(forest: Forest) -> list[list[Block]]:
    return [list(disjoint([forest.blocks[tensor] for tensor in tree])) for tree in forest.trees.values()]


def _live(groups: list[list[Block]], graph: Graph) -> list[int]:
    return profile((block for group in groups for block in group), len(graph.nodes)).tolist()


def _arena(forest: Forest, placement: Placement) -> Arena:
    accessors = dict(forest.accessors)
    for tree, offset in zip(forest.trees.values(), placement.offsets):
        accessors.update((t, replace(accessors[t], offset=accessors[t].offset + offset)) for t in tree)
    return Arena(placement.size, accessors)

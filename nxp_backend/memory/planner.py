"""From a graph to its two memory plans."""

from dataclasses import dataclass, replace

from ..errors import BudgetError, OptionError
from ..ir import Arena, Graph
from ..targets import Target
from .fusion import Forest, Fusion, Rule
from .liveness import Block, disjoint, profile
from .micro import MicroArena, micro_arena, scratch
from .placement import place
from .verifier import verify_arena

_EFFORT = 100_000


@dataclass(frozen=True)
class Plan:
    graph: Graph  # in the order chosen, and tiled if it had to be
    offline: Arena
    strided: Arena
    fusions: tuple[Fusion, ...]
    micro: MicroArena
    bound: int  # the most bytes live at once under the offline plan, with kernel scratch

    @property
    def arena_bytes(self) -> int:
        """Enough for TFLite Micro to allocate."""
        return self.micro.needed


def plan(graph: Graph, target: Target, optimize: str = "speed", budget: int | None = None) -> Plan:
    if optimize not in ("speed", "memory"):
        raise OptionError(f'optimize must be "speed" or "memory", not {optimize!r}.')
    contiguous = Forest(graph, target, Rule.CONTIGUOUS)
    offline, bound = _lay_out(contiguous)
    views = Forest(graph, target, Rule.STRIDED, bound)
    strided = offline if views.accessors == contiguous.accessors else _lay_out(views)[0]
    verify_arena(graph, offline, contiguous=True)
    verify_arena(graph, strided, contiguous=False)
    result = Plan(graph, offline, strided, (*contiguous.fusions, *views.fusions), micro_arena(graph, offline), bound)
    if budget is not None and result.arena_bytes > budget:
        raise BudgetError(f"The model needs an arena of {result.arena_bytes:,} bytes, but only {budget:,} are left.")
    return result


def _lay_out(forest: Forest) -> tuple[Arena, int]:
    nodes = forest.graph.nodes
    groups = [list(disjoint(map(forest.block, tree))) for tree in forest.trees.values()]
    if forest.rule is Rule.CONTIGUOUS:
        groups += [[Block(step, step, 0, sum(sizes))] for step, sizes in enumerate(map(scratch, nodes)) if sizes]
    bound = int(profile((block for group in groups for block in group), len(nodes)).max())
    offsets, size = place(groups, bound, _EFFORT)
    accessors = {
        tensor: replace(forest.accessors[tensor], offset=forest.accessors[tensor].offset + offset)
        for tree, offset in zip(forest.trees.values(), offsets)
        for tensor in tree
    }
    return Arena(size, accessors), bound

"""From a graph to its two memory plans."""

from dataclasses import dataclass

from ..errors import BudgetError, require_choice
from ..ir import Arena, Graph, multiply_adds
from ..targets import Target
from .fusion import Fusion
from .layout import TILED_EFFORT, Layout
from .micro import MicroArena
from .order import hoist_aliases, reorder
from .tiling import Tiler
from .uniform import narrow_uniform_layers
from .verifier import verify_arena


@dataclass(frozen=True)
class Plan:
    graph: Graph  # in the order chosen, and tiled if it had to be
    offline: Arena
    strided: Arena
    fusions: tuple[Fusion, ...]
    micro: MicroArena
    bound: int  # the most bytes live at once under the offline plan, with kernel scratch
    extra_work: float  # the multiply-adds that tiling added, as a share of the model's own

    @property
    def arena_bytes(self) -> int:
        """Enough for TFLite Micro to allocate."""
        return self.micro.needed


def plan(
    graph: Graph, target: Target, optimize: str = "speed", budget: int | None = None, is_thorough: bool = False
) -> Plan:
    """`optimize="speed"` tiles only as far as `budget`, the most bytes that TFLite Micro's arena may take, demands."""
    require_choice("optimize", optimize, "speed", "memory")
    layout = _untiled(graph, target)
    if optimize == "memory" or (budget is not None and layout.micro.needed > budget):
        tiler = Tiler(_untiled(narrow_uniform_layers(graph, target), target), target, is_thorough)
        layout = tiler.fastest(budget) if optimize == "speed" and budget is not None else tiler.smallest(budget)
    if budget is not None and layout.micro.needed > budget:
        raise BudgetError(_over_budget(layout, budget))
    return _finished(layout, graph)


def plan_as_given(graph: Graph, target: Target) -> Plan:
    """With its operators in their order, and placed as carefully as a tiled graph is. It may be one already."""
    return _finished(Layout(graph, target, effort=TILED_EFFORT).polished(), graph)


def _finished(layout: Layout, graph: Graph) -> Plan:
    views, strided = layout.strided()
    verify_arena(layout.graph, layout.arena, contiguous=True)
    verify_arena(layout.graph, strided, contiguous=False)
    before, after = (sum(map(multiply_adds, g.nodes)) for g in (graph, layout.graph))
    fusions = (*layout.forest.fusions, *views.fusions)
    return Plan(
        layout.graph, layout.arena, strided, fusions, layout.micro, layout.bound, after / before - 1 if before else 0
    )


def _untiled(graph: Graph, target: Target) -> Layout:
    given = Layout(hoist_aliases(graph), target)
    reordered = reorder(given.graph)
    if reordered is given.graph:
        return given.loosened()
    # The search for an order only estimates what views save.
    return min(given, Layout(hoist_aliases(reordered), target), key=lambda layout: layout.bound).loosened()


def _over_budget(layout: Layout, budget: int) -> str:
    graph, micro, step = layout.graph, layout.micro, layout.live.index(layout.bound)
    live = [tensor for tensor, (first, last) in layout.forest.lifetimes.items() if first <= step <= last]
    live.sort(key=lambda tensor: -tensor.nbytes)
    lines = [
        f"The smallest arena reached is {micro.needed:,} bytes, but only {budget:,} are available. "
        f"Tensors take {micro.head:,} bytes of it, and TFLite Micro's state {micro.tail:,}. "
        f"Live at the peak, in {graph.nodes[step].op}:"
    ]
    for tensor in live[:8]:
        node = graph.producer.get(tensor)
        source = f"from {str(node.origin) or node.op}" if node else f"model input {tensor.name}".strip()
        lines.append(f"  {tensor.nbytes:>11,} bytes  {list(tensor.shape)}  {source}")
    if live[8:]:
        lines.append(f"  and {len(live[8:])} smaller tensors")
    return "\n".join(lines)

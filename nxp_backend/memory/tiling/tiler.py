"""Trades memory against work: picks the limit on live bytes, and checks the search's estimates on real layouts."""

from collections.abc import Iterable, Iterator

from ...errors import UnsupportedError
from ...ir import Graph
from ...targets import Target
from ..layout import Layout
from ..micro import tail_bytes
from ..order import hoist_aliases
from .search import Search, Tiling
from .stage import multiply_adds

_EXTRA_WORK = 0.1  # the most that the smallest arena may cost, in multiply-adds and in file size
_SMALL_FILE = 56 * 1024  # a file may grow by this much in any case, or double if that is less
_OPERATOR_FILE_BYTES = 112
_FINALISTS = 4
_EFFORT = 8000


def file_bytes(graph: Graph) -> int:
    """An estimate."""
    constants = [tensor for tensor in graph.tensors if tensor.is_constant]
    scales = sum(len(tensor.q.scales) for tensor in constants if tensor.quantization)
    tables = _OPERATOR_FILE_BYTES * len(graph.nodes) + 100 * len(constants)
    return sum(tensor.nbytes for tensor in constants) + 8 * scales + tables


class Tiler:
    def __init__(self, untiled: Layout, target: Target) -> None:
        self._untiled, self._target = untiled, target
        self._search = Search(untiled.graph, target, untiled.live)
        self._work = max(sum(map(multiply_adds, untiled.graph.nodes)), 1)
        self._tail = tail_bytes(untiled.graph)
        size = file_bytes(untiled.graph)
        self._file_limit = size + max(_EXTRA_WORK * size, min(size, _SMALL_FILE))
        self._spare_operators = (self._file_limit - size) / _OPERATOR_FILE_BYTES

    def smallest(self, budget: int | None) -> Layout:
        """The smallest arena that costs little work and flash. Only a budget that this misses lifts those limits."""
        best = self._untiled
        for frugal in (True, False):
            distinct = {t.cost: t for t in sorted(self._descend(frugal), key=lambda tiling: -tiling.limit)}
            finalists = sorted(distinct.values(), key=lambda tiling: tiling.limit + tiling.cost.state)
            for layout in self._realize(finalists[:_FINALISTS]):
                if not (frugal and self._is_costly(layout.graph)):
                    best = self._smaller(best, layout)
            if budget is None or best.micro.needed <= budget:
                break
        return best

    def fastest(self, budget: int) -> Layout:
        """The least tiling that fits, or else the smallest arena."""
        limit = min(budget - self._tail, self._untiled.bound - 1)
        while tilings := self._tilings(limit):
            fitting = [tiling for tiling in tilings if limit + tiling.cost.state + self._tail <= budget]
            excess = 0
            for layout in self._realize(sorted(fitting, key=lambda tiling: tiling.cost.multiply_adds)[:1]):
                if (excess := layout.micro.needed - budget) <= 0:
                    return layout
            state = min(tiling.cost.state for tiling in tilings)
            limit = min(limit - max(limit // 50, excess // 2, 16), budget - self._tail - state)
        return self.smallest(budget)

    def _tilings(self, limit: int) -> list[Tiling]:
        """From the cheapest in state to the cheapest in multiply-adds."""
        tilings = []
        for weight in (0.02, 0.5, 2, 20):  # the share of the limit that doubling the work is worth
            tiling = self._search.best(limit, weight * limit / self._work)
            if tiling is None:
                break
            tilings.append(tiling)
            if not tiling.cost.multiply_adds:
                break
        return tilings

    def _descend(self, frugal: bool) -> Iterator[Tiling]:
        """Lowers the limit in large steps while that pays, and then tries small steps around the best."""

        def cheapest(limit: int) -> Tiling | None:
            allowed = (t for t in self._tilings(limit) if self._is_allowed(t, frugal))
            return next(allowed, None)

        limit = centre = total = self._untiled.bound
        while (limit := int(limit * 0.8)) and (tiling := cheapest(limit)) and limit + tiling.cost.state < 1.1 * total:
            yield tiling
            total, centre = min((total, centre), (limit + tiling.cost.state, limit))
        yield from filter(
            None, (cheapest(int(centre * 0.97**step)) for step in range(-5 * (centre < total), 8) if step)
        )

    def _is_allowed(self, tiling: Tiling, frugal: bool) -> bool:
        if not frugal:
            return tiling.cost.multiply_adds <= self._work
        return tiling.cost.multiply_adds <= _EXTRA_WORK * self._work and tiling.cost.operators <= self._spare_operators

    def _is_costly(self, graph: Graph) -> bool:
        work = sum(map(multiply_adds, graph.nodes))
        return work > (1 + _EXTRA_WORK) * self._work or file_bytes(graph) > self._file_limit

    def _realize(self, tilings: Iterable[Tiling]) -> Iterator[Layout]:
        for tiling in tilings:
            try:
                graph, halos = self._search.apply(tiling)
                yield Layout(hoist_aliases(graph, halos), self._target, halos, _EFFORT)
            except UnsupportedError:  # a limit of the target that only some band sizes break
                continue

    @staticmethod
    def _smaller(best: Layout, layout: Layout) -> Layout:
        if layout.bound + tail_bytes(layout.graph) >= best.micro.needed:
            return best
        return min(best, layout, key=lambda candidate: candidate.micro.needed)

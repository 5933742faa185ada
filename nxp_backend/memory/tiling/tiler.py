"""Trades memory against work: picks the limit on live bytes, and checks the search's estimates on real layouts."""

from collections.abc import Iterator
from itertools import groupby, islice

from ...errors import UnsupportedError
from ...ir import Graph, multiply_adds
from ...targets import Target
from ..layout import TILED_EFFORT, Layout
from ..micro import tail_bytes
from ..order import hoist_aliases
from .search import Search, Tiling
from .stage import Cost

_EXTRA = 0.1  # the most that the smallest arena may cost, in multiply-adds and in file size
_SMALL_FILE = 56 * 1024  # a file may grow by this much in any case, or double if that is less
_OPERATOR_FILE_BYTES = 112
_WEIGHTS = (0.02, 0.5, 2, 20)  # how many times the limit it is worth in state, not to double the work
_FINALISTS = 5  # tilings laid out for real


def file_bytes(graph: Graph) -> int:
    """An estimate."""
    constants = [tensor for tensor in graph.tensors if tensor.is_constant]
    scales = sum(len(tensor.q.scales) for tensor in constants if tensor.quantization)
    tables = _OPERATOR_FILE_BYTES * len(graph.nodes) + 100 * len(constants)
    return sum(tensor.nbytes for tensor in constants) + 8 * scales + tables


class Tiler:
    def __init__(self, untiled: Layout, target: Target, is_thorough: bool = False) -> None:
        self._untiled, self._target = untiled, target
        self._search = Search(untiled.graph, target, untiled.live, is_thorough)
        self._work = max(sum(map(multiply_adds, untiled.graph.nodes)), 1)
        self._tail = tail_bytes(untiled.graph)
        self._file = file_bytes(untiled.graph)
        self._spare_file = max(_EXTRA * self._file, min(self._file, _SMALL_FILE))
        self._layouts: dict[Cost, Layout | None] = {}

    def smallest(self, budget: int | None) -> Layout:
        """The smallest arena that costs little work and flash. Only a budget that this misses lifts those limits."""
        best = self._untiled
        for frugal in (True, False):
            tilings = sorted(self._descend(frugal), key=lambda tiling: tiling.peak + tiling.cost.state)
            distinct = (next(alike) for _, alike in groupby(tilings, key=lambda tiling: tiling.cost))
            for layout in filter(None, map(self._realize, islice(distinct, _FINALISTS))):
                promising = layout.bound + tail_bytes(layout.graph) < best.micro.needed
                if promising and (not frugal or self._is_frugal(layout.graph)):
                    best = min(best, layout, key=lambda candidate: candidate.micro.needed)
            best = best.polished()
            if budget is None or best.micro.needed <= budget:
                break
        return best

    def fastest(self, budget: int) -> Layout:
        """The least tiling that fits, or else the smallest arena."""
        if self._untiled.micro.needed <= budget:
            return self._untiled
        available = budget - self._tail
        for weight in (_WEIGHTS[-1], _WEIGHTS[1]):
            limit, attempts = min(available, self._untiled.bound - 1), 3
            while attempts and (tiling := self._tiling(limit, weight)):
                excess = 0
                if tiling.peak + tiling.cost.state <= available and (layout := self._realize(tiling)):
                    if (excess := layout.micro.needed - budget) <= 0:
                        return layout
                    attempts -= 1
                wanted = max(available - tiling.cost.state, limit - limit // 16)  # a lower limit may need less state
                limit = min(min(tiling.peak, limit) - max(excess, 1), wanted)
        return self.smallest(budget)

    def _tiling(self, limit: int, weight: float) -> Tiling | None:
        return self._search.best(limit, weight * limit / self._work)

    def _cheapest(self, limit: int, frugal: bool) -> Tiling | None:
        """The tiling with the least state, of those whose work is allowed."""
        for weight in _WEIGHTS:
            tiling = self._tiling(limit, weight)
            if not tiling or (frugal and tiling.cost.operators * _OPERATOR_FILE_BYTES > self._spare_file):
                break
            if tiling.cost.multiply_adds <= (_EXTRA if frugal else 1) * self._work:
                return tiling
        return None

    def _descend(self, frugal: bool) -> Iterator[Tiling]:
        """Lowers the limit in large steps while that pays, and then tries small steps around the best."""
        limit = centre = total = self._untiled.bound
        while tiling := self._cheapest(limit := int(limit * 0.8), frugal):
            if tiling.peak + tiling.cost.state > 1.1 * total:
                break
            yield tiling
            total, centre = min((total, centre), (tiling.peak + tiling.cost.state, limit))
        limit = min(int(centre * 1.2), self._untiled.bound - 1)
        while limit > 0.8 * centre and (tiling := self._cheapest(limit, frugal)):
            yield tiling
            limit = min(tiling.peak - 1, int(limit * 0.985))

    def _is_frugal(self, graph: Graph) -> bool:
        work = sum(map(multiply_adds, graph.nodes))
        return work <= (1 + _EXTRA) * self._work and file_bytes(graph) <= self._file + self._spare_file

    def _realize(self, tiling: Tiling) -> Layout | None:
        if tiling.cost not in self._layouts:
            try:
                graph, halos = self._search.apply(tiling)
                self._layouts[tiling.cost] = Layout(hoist_aliases(graph, halos), self._target, halos, TILED_EFFORT)
            except UnsupportedError:  # a limit of the target that only some sizes of band break
                self._layouts[tiling.cost] = None
        return self._layouts[tiling.cost]

"""Chooses the stages and their bands that keep the live bytes within a limit at the lowest cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from ...errors import UnsupportedError
from ...ir import Builder, Graph, Node, Tensor
from ...ir.builder import needed_for
from ...targets import Target
from ..layout import Layout
from ..liveness import Block, aligned, lifetimes, profile
from ..micro import TENSOR_BYTES, state_bytes
from .channels import Chain, find_chains
from .rows import RowMap, row_map, with_explicit_padding
from .stage import Cost, Stage

_KEEP = (math.inf, 3, 1)  # the halo heights from which rows are kept rather than computed again
_SHRINK = (1, 2, 3, 5)  # how many times smaller than a stage's widest layer the channel groups aim to be
_LONGEST = 16  # segments in a stage
_FEW_NODES = (
    64  # A thorough search then lets a stage end anywhere. That saves up to 3% of the arena, in twice the time.
)
_PATIENCE = 3  # how many longer stages are tried after the last one that helped


@dataclass(frozen=True)
class _Piece:
    """Nodes `start` to `stop` of the graph, as `nodes` if they are only split by channel, or else as a stage."""

    start: int
    stop: int
    cost: Cost
    available: int = 0  # the limit, less the bytes that stay live throughout without being read
    nodes: tuple[Node, ...] = ()
    peak: int = 0  # of `nodes`
    stage: Stage | None = None


@dataclass(frozen=True)
class Tiling:
    cost: Cost
    pieces: tuple[_Piece, ...] = ()
    peak: int = 0  # an estimate of the most bytes live at once


class Search:
    def __init__(self, graph: Graph, target: Target, live: Sequence[int], is_thorough: bool = False) -> None:
        """`live` has the bytes in use during each node when nothing is tiled."""
        self.graph, self.target, self.live, self._is_thorough = graph, target, live, is_thorough
        self.lifetimes = lifetimes(graph)
        self.lifetimes |= {t: self.lifetimes[t]._replace(last=len(graph.nodes)) for t in graph.outputs}
        spans = (Block(first + 1, last, 0, aligned(t.nbytes)) for t, (first, last) in self.lifetimes.items())
        self.between = profile(spans, len(graph.nodes) + 1).tolist()  # bytes live just before each node
        self._state = list(accumulate(map(state_bytes, graph.nodes), initial=0))
        self.chains = {chain.start: chain for chain in find_chains(graph)}
        # Per search, so that nothing outlives it.
        self._maps, self._split = cache(self._row_maps), cache(self._split_chain)
        self._ways, self._options = cache(self._list_ways), cache(self._list_options)
        self.joints = self._find_joints()

    def best(self, limit: int, price: float) -> Tiling | None:
        """`price` is the bytes of state that one multiply-add is worth."""

        def worth(cost: Cost) -> float:
            return cost.state + price * cost.multiply_adds

        best: dict[int, Tiling] = {0: Tiling(Cost())}
        for index, (previous, stop) in enumerate(pairwise(self.joints), 1):
            if previous in best and max(self.live[previous:stop]) <= limit:
                best[stop] = best[previous]
            patience = _PATIENCE
            for start in reversed(self.joints[max(index - _LONGEST, 0) : index]):
                if not patience or start not in best or not self._is_worth_trying(start, stop, limit):
                    continue
                floor = worth(best[start].cost)
                # Two bands are the least, and repeat each operator once.
                if stop in best and floor + self._least_state(start, stop) >= worth(best[stop].cost):
                    continue
                patience -= 1
                for piece in self._options(start, stop, limit):
                    if stop not in best or floor + worth(piece.cost) < worth(best[stop].cost):
                        best[stop] = Tiling(best[start].cost + piece.cost, (*best[start].pieces, piece))
                        patience = _PATIENCE
        tiling = best.get(len(self.graph.nodes))
        return tiling and replace(tiling, peak=self._peak(tiling, limit))

    def _peak(self, tiling: Tiling, limit: int) -> int:
        live = list(self.live)
        for piece in tiling.pieces:
            peak = piece.stage.peak(piece.stage.even_cuts(piece.available)) if piece.stage else piece.peak
            live[piece.start : piece.stop] = [limit - piece.available + peak] * (piece.stop - piece.start)
        return max(live)

    def apply(self, tiling: Tiling) -> tuple[Graph, set[Tensor]]:
        """The tiled graph, and its kept halos."""
        halos: set[Tensor] = set()
        nodes: list[Node] = []
        written_downward: set[Tensor] = set()
        at = 0
        for piece in tiling.pieces:
            nodes += [*self.graph.nodes[at : piece.start], *piece.nodes]
            at = piece.stop
            if not (stage := piece.stage):
                continue
            # A stage leaves its output at the end of the arena where it began to write. If the next one reads that
            # from its other end, the free bytes stay in one run between the shrinking input and the growing output.
            if max(stage.inputs, key=lambda tensor: tensor.nbytes, default=None) in written_downward:
                turned = stage.reversed()
                if turned.is_sound and turned.cuts(piece.available, len(stage.even_cuts(piece.available)) - 1):
                    stage = turned
            if not stage.upward:
                written_downward.update(stage.outputs)
            emitted, kept_rows = stage.emit(stage.even_cuts(piece.available), self.target)
            nodes += emitted
            halos |= kept_rows
        return replace(self.graph, nodes=needed_for(self.graph.outputs, [*nodes, *self.graph.nodes[at:]])), halos

    def _find_joints(self) -> list[int]:
        """Where a stage may begin or end: where little is live, and at either end of what can be tiled."""
        nodes, between = self.graph.nodes, self.between
        if self._is_thorough and len(nodes) <= _FEW_NODES:
            return list(range(len(nodes) + 1))
        axes = [maps[0].axis if (maps := self._maps(node)) else None for node in nodes]
        joints = {0, len(nodes)}
        for at in range(1, len(nodes)):
            if axes[at - 1] != axes[at] or between[at - 1] >= between[at] < between[at + 1]:
                joints.add(at)
        for chain in self.chains.values():
            if any(axis is None for axis in axes[chain.start : chain.start + len(chain.nodes)]):
                joints |= {chain.start, chain.start + len(chain.nodes)}
        return sorted(joints)

    def _is_worth_trying(self, start: int, stop: int, limit: int) -> bool:
        return max(self.between[start], self.between[stop]) <= limit < max(self.live[start:stop])

    def _least_state(self, start: int, stop: int) -> int:
        chain = self.chains.get(start)
        return 0 if chain and start + len(chain.nodes) >= stop - 2 else self._state[stop] - self._state[start]

    def _row_maps(self, node: Node) -> tuple[RowMap, ...]:
        """Empty unless the node can run in bands, and the target can run those."""
        maps = [row_map(part) for part in with_explicit_padding(node)]
        found = tuple(m for m in maps if m and m.axis == (maps[-1] or m).axis)
        return found if len(found) == len(maps) and all(map(self._runs_a_band, found)) else ()

    def _runs_a_band(self, m: RowMap) -> bool:
        b = Builder(self.target.refusal)
        stop = int(m.stop(np.array((m.rows_out + 1) // 2)))
        first, end = int(m.first_read(np.array(0))), int(m.end_read(np.array(stop)))
        try:
            inputs = [
                b.narrow(t, m.axis, first, end - first) if m.is_banded(i) else t for i, t in enumerate(m.node.inputs)
            ]
            b.concatenate([m.emit(b, inputs, 0, stop)] * 2, m.axis)
        except UnsupportedError:
            return False
        return True

    def _split_chain(self, chain: Chain, groups: int) -> tuple[Node, ...]:
        try:
            return tuple(chain.split(groups, self.target))
        except UnsupportedError:
            return chain.nodes

    def _variants(self, start: int, stop: int) -> Iterator[tuple[Node, ...]]:
        """The nodes as they are, and with their widest layers split into ever more groups of channels."""
        nodes = self.graph.nodes
        chains = [c for at in range(start, stop) if (c := self.chains.get(at)) and at + len(c.nodes) <= stop]
        widest = max((chain.footprint(1) for chain in chains), default=0)
        choices = [
            tuple(
                min(math.ceil(chain.footprint(1) * shrink / widest - 0.2) or 1, chain.most_groups) for chain in chains
            )
            for shrink in _SHRINK
        ]
        for choice in dict.fromkeys(choices):
            variant = list(nodes[start:stop])
            for chain, groups in reversed(list(zip(chains, choice))):
                if groups > 1:
                    variant[chain.start - start : chain.start - start + len(chain.nodes)] = self._split(chain, groups)
            yield tuple(variant)

    def _lasting(self, start: int, stop: int) -> set[Tensor]:
        touched = (t for node in self.graph.nodes[start:stop] for t in (*node.activations, node.output))
        return {tensor for tensor in touched if self.lifetimes[tensor].last >= stop}

    def _list_ways(self, start: int, stop: int) -> list[_Piece]:
        """Every way to run the nodes, whatever the limit. A stage's cost is still without its bands."""
        lasting, original = self._lasting(start, stop), self.graph.nodes[start:stop]
        ways = []
        for nodes in self._variants(start, stop):
            cost = Cost.of(original, -1) + Cost(TENSOR_BYTES * (_constants(nodes) - _constants(original)))
            if nodes != original:
                peak = Layout(_as_graph(nodes, lasting), self.target).bound
                ways.append(_Piece(start, stop, cost + Cost.of(nodes), nodes=nodes, peak=peak))
            maps = [m for node in nodes for m in self._maps(node)]
            if all(map(self._maps, nodes)) and len({m.axis for m in maps}) == 1:
                stages = {frozenset(stage.kept): stage for stage in (Stage(maps, lasting, keep) for keep in _KEEP)}
                ways += [_Piece(start, stop, cost, stage=stage) for stage in stages.values() if stage.is_sound]
        return ways

    def _list_options(self, start: int, stop: int, limit: int) -> list[_Piece]:
        """The ways that fit, with their full cost."""
        read = {t for node in self.graph.nodes[start:stop] for t in node.activations if self.lifetimes[t].first < start}
        available = limit - self.between[start] + sum(aligned(tensor.nbytes) for tensor in read)
        options = []
        for way in self._ways(start, stop):
            if way.stage and (cuts := way.stage.cuts(available)) and len(cuts) > 2:
                options.append(replace(way, cost=way.cost + way.stage.cost(cuts), available=available))
            elif way.nodes and way.peak <= available:
                options.append(replace(way, available=available))
        return options


def _constants(nodes: Sequence[Node]) -> int:
    return len({tensor for node in nodes for tensor in node.inputs if tensor.is_constant})


def _as_graph(nodes: tuple[Node, ...], lasting: set[Tensor]) -> Graph:
    produced = {node.output for node in nodes}
    inputs = tuple(dict.fromkeys(t for node in nodes for t in node.activations if t not in produced))
    return Graph(inputs, nodes, tuple(lasting))

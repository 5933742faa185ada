"""Channel slices, concatenations and shuffles, seen as maps of indices and folded into the layers around them.

A dense layer can read its input channels in any order, and can write any of its output channels in any order.
Between such layers lies a region of operators that move channels or treat each on its own. One walk against the flow
finds which channels every reader wants; one walk with it builds just those. A shuffle is then never carried out.
"""

import bisect
import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import UnsupportedError
from ..ir import Node, Op, Quantization, Tensor, Window
from ..ir.ops import BINARY, DENSE, has_unquantized_values, keeps_channels_apart
from .cost import CHANNELS_AT_ONCE, cost
from .editor import Editor, Replacement, rewrite
from .weights import Channels, layer_outputs, row_order

# Channels that take more slices than this are gathered by a convolution.
_MOST_SLICES = 8

# Divides the channels that are wanted of a computed tensor among the copies of its operator.
Grouping = Callable[[list[Channels]], list[Channels]]


@dataclass(frozen=True, eq=False)
class _Step:
    """An operator of a region. Its output's channel i comes from channel `picks[i]` of its `sources`.

    Without `picks` it comes from channel i. A concatenation of channels counts through its sources end to end.
    """

    nodes: tuple[Node, ...]
    sources: tuple[Tensor, ...]
    picks: Channels | None = None

    @property
    def node(self) -> Node:
        return self.nodes[-1]

    @property
    def joins(self) -> bool:
        return self.node.op is Op.CONCATENATION and self.node["axis"] == self.node.output.rank - 1

    def untangled(self, channels: Channels) -> Channels:
        """Channels of a concatenation: as they are, or part by part if they hop between the parts too often."""
        if len(_runs(self.sources, channels)) <= max(_MOST_SLICES, len(self.sources)):
            return channels
        return tuple(sorted(channels))


def _all_channels(x: Tensor) -> Channels:
    return tuple(range(x.shape[-1]))


def _step(b: Editor, node: Node) -> _Step | None:
    x, last = node.inputs[0], node.inputs[0].rank - 1
    if not node.output.rank or node.output.quantization is None or has_unquantized_values(node):
        return None
    width = node.output.shape[-1]
    if node.op is Op.CONCATENATION:
        return _Step((node,), node.inputs)
    if node.op in BINARY:
        return _Step((node,), tuple(operand for operand in node.inputs if operand.shape[-1:] == (width,)))
    if node.op is Op.SLICE:
        begin, step = node["begin"][-1], node["step"][-1]
        return _Step((node,), (x,), None if x.shape[-1] == width else tuple(range(begin, begin + width * step, step)))
    if node.op is Op.GATHER:
        indices = node.inputs[1]
        if not picks_in_range(node) or indices.rank != 1 or node["axis"] != last:
            return None
        return _Step((node,), (x,), tuple(indices.values.tolist()))
    if x.shape[-1:] != (width,):
        return _shuffle(b, node)
    alone = (
        keeps_channels_apart(node) or node.op is Op.RESHAPE or (node.op is Op.TRANSPOSE and node["perm"][-1] == last)
    )
    return _Step((node,), (x,)) if alone else None


def picks_in_range(gather: Node) -> bool:
    indices = gather.inputs[1].data
    return indices is not None and indices.min() >= 0 and indices.max() < gather.inputs[0].shape[gather["axis"]]


def _shuffle(b: Editor, merge: Node) -> _Step | None:
    transpose = merge.op is Op.RESHAPE and b.private_producer(merge.inputs[0], Op.TRANSPOSE)
    split = transpose and b.private_producer(transpose.inputs[0], Op.RESHAPE)
    if not transpose or not split or split.inputs[0].shape[-1:] != merge.output.shape[-1:]:
        return None
    picks = row_order(transpose, merge.output.shape[-1])
    return _Step((split, transpose, merge), split.inputs, picks) if picks else None


def _step_from(b: Editor, reader: Node) -> _Step | None:
    """The step that begins with `reader`."""
    last = reader
    for op in (Op.RESHAPE, Op.TRANSPOSE):
        if last.op is not op or not b.is_private(last.output):
            return _step(b, reader)
        (last,) = b.readers(last.output)
    return _shuffle(b, last) or _step(b, reader)


class _Region:
    """Steps that are joined by their channels, the tensors between them, and the dense layers on their edges."""

    def __init__(self, b: Editor, seed: Tensor) -> None:
        self.steps: dict[Node, _Step] = {}
        self.tensors = {seed}
        self.kept: list[Tensor] = []  # what other operators read, or the graph gives out
        layers, waiting = [], [seed]
        for tensor in waiting:
            producer = b.producer(tensor)
            steps = [_step(b, producer) if producer else None]
            layers += [producer] if producer and producer.op in DENSE else []
            is_kept = b.is_output(tensor)
            for reader in b.readers(tensor):
                if reader.op in DENSE:
                    layers.append(reader)
                elif (step := _step_from(b, reader)) and tensor in step.sources:
                    steps.append(step)
                else:
                    is_kept = True
            self.kept += [tensor] * is_kept
            for step in steps:
                if step and self.steps.setdefault(step.node, step) is step:
                    fresh = [x for x in dict.fromkeys((step.node.output, *step.sources)) if x not in self.tensors]
                    self.tensors.update(fresh)
                    waiting += [x for x in fresh if not x.is_constant]
        self.nodes = b.in_order([*layers, *(node for step in self.steps.values() for node in step.nodes)])
        self.members = [node for node in self.nodes if node in self.steps or node.op in DENSE]
        self.kept += [node.output for node in self.members if node.output not in self.tensors]
        self._places: dict[Tensor, np.ndarray] = {}
        for step in filter(None, map(self.steps.get, self.members)):
            self._places[step.node.output] = self._places_after(step)

    def cheapest_order(self, x: Tensor) -> Channels:
        """The channels of `x` in the order in which they were computed."""
        return tuple(np.argsort(self._place(x), kind="stable").tolist())

    def _place(self, x: Tensor) -> np.ndarray:
        return self._places[x] if x in self._places else np.arange(x.shape[-1])

    def _places_after(self, step: _Step) -> np.ndarray:
        if step.joins:
            ranks = [np.argsort(self.cheapest_order(part)) for part in step.sources]
            return np.concatenate([rank + start for rank, start in zip(ranks, _starts(step.sources))])
        places = self._place(next((x for x in step.sources if not x.is_constant), step.sources[0]))
        return places[list(step.picks)] if step.picks else places


class _Rebuild:
    """A region built again, so that each reader finds the channels that it wants."""

    def __init__(self, b: Editor, region: _Region, grouping: Grouping, prunes: bool) -> None:
        """If it `prunes`, a layer does not want the channels for which all its weights are zero."""
        self.b, self.region, self._prunes = b, region, prunes
        # For each tensor, the groups of its channels that exist, each as the pieces that hold it end to end.
        self._built: dict[Tensor, dict[Channels, list[Tensor]]] = {}
        self._joined: dict[tuple[Tensor, ...], Tensor] = {}
        self._cuts: dict[tuple[Tensor, Channels], list[Tensor]] = {}
        first = len(b.nodes)
        groups = self._plan(grouping)
        for node in region.members:
            b.origin = node.origin
            self._built[node.output] = {group: self._build(node, group) for group in groups[node.output]}
        self.changes = {x: self._get(x, _all_channels(x)) for x in region.kept if x in self._built}
        self.cost = cost(b.nodes[first:])

    def _plan(self, grouping: Grouping) -> dict[Tensor, list[Channels]]:
        wanted: dict[Tensor, dict[Channels, None]] = defaultdict(dict)
        for x in self.region.kept:
            wanted[x][_all_channels(x)] = None
        groups = {}
        for node in reversed(self.region.members):
            step, wishes = self.region.steps.get(node), list(wanted[node.output])
            if step and step.joins:
                groups[node.output] = list(dict.fromkeys(map(step.untangled, wishes)))
            else:
                groups[node.output] = wishes if step and step.picks else grouping(wishes) if wishes else []
            for group in groups[node.output]:
                for x, channels in self._needs(node, group):
                    wanted[x][channels] = None
        return groups

    def _needs(self, node: Node, group: Channels) -> list[tuple[Tensor, Channels]]:
        step = self.region.steps.get(node)
        if not step:
            x, order = node.inputs[0], self.region.cheapest_order(node.inputs[0])
            unread = _unread(self.b, node) if self._prunes and x in self.region.tensors else set()
            return [(x, tuple(channel for channel in order if channel not in unread))]
        if step.joins:
            return _runs(step.sources, group)
        return [(x, tuple(step.picks[channel] for channel in group) if step.picks else group) for x in step.sources]

    def _build(self, node: Node, group: Channels) -> list[Tensor]:
        b, step, needs = self.b, self.region.steps.get(node), self._needs(node, group)
        shape = (*node.output.shape[:-1], len(group))
        if step and (step.joins or (step.picks and step.sources[0].shape[:-1] == shape[:-1])):
            return [piece for need in needs for piece in self._pieces(*need)]
        given = {x: self._get(x, channels) for x, channels in needs}
        x, *others = (given.get(x, x) for x in (step.nodes[0] if step else node).inputs)
        if not step:
            return [layer_outputs(b, node, x, b.once(Tensor.take, others[0], -1, needs[0][1]), group)]
        if node.op is Op.DEPTHWISE_CONV_2D:
            return [layer_outputs(b, node, x, others[0], group)]
        if node.op is Op.RESHAPE:
            return [b.reshape(x, shape)]
        if node.op is Op.SLICE:
            return [b.slice(x, (*node["begin"][:-1], 0), shape, (*node["step"][:-1], 1))]
        return [b.like(node, x, *others)]

    def _get(self, x: Tensor, channels: Channels) -> Tensor:
        return self._join(self._pieces(x, channels))

    def _join(self, pieces: Sequence[Tensor]) -> Tensor:
        if (key := tuple(pieces)) not in self._joined:
            self._joined[key] = self.b.concatenate(pieces, pieces[0].rank - 1)
        return self._joined[key]

    def _pieces(self, x: Tensor, channels: Channels) -> list[Tensor]:
        if x.is_constant:
            return [x.take(-1, channels)]
        built = self._built.get(x) or {_all_channels(x): [x]}
        if channels in built:
            return built[channels]
        if (x, channels) not in self._cuts:
            wanted = set(channels)
            holders = [group for group in built if wanted.issubset(group)]
            groups = [min(holders, key=len)] if holders else [group for group in built if not wanted.isdisjoint(group)]
            place = {channel: index for index, channel in enumerate(itertools.chain(*groups))}
            pieces = [piece for group in groups for piece in built[group]]
            self._cuts[x, channels] = self._cut(pieces, [place[channel] for channel in channels])
        return self._cuts[x, channels]

    def _cut(self, pieces: list[Tensor], places: list[int]) -> list[Tensor]:
        """The channels at `places` among those of the pieces laid end to end."""
        spans = [(piece, span) for piece, channels in _runs(pieces, places) for span in spans_of(channels)]
        if len(spans) <= max(_MOST_SLICES, len(pieces)):
            with contextlib.suppress(UnsupportedError):  # not every target has a stride along the channels
                return [self.b.narrow(piece, piece.rank - 1, span.start, len(span), span.step) for piece, span in spans]
        return [copy_channels(self.b, self._join(pieces), places)]


def _runs(parts: Sequence[Tensor], channels: Iterable[int]) -> list[tuple[Tensor, Channels]]:
    """Channels of parts that are laid end to end, as runs of the channels of one part."""
    starts = _starts(parts)
    runs = itertools.groupby(channels, functools.partial(bisect.bisect, starts))
    return [(parts[after - 1], tuple([channel - starts[after - 1] for channel in run])) for after, run in runs]


def _starts(parts: Sequence[Tensor]) -> list[int]:
    return [0, *itertools.accumulate(part.shape[-1] for part in parts[:-1])]


def spans_of(channels: Channels) -> list[range]:
    """The channels as one strided range if that will do, or else as ranges of neighbours."""
    if len(channels) > 2 and (step := channels[1] - channels[0]) > 1:
        span = range(channels[0], channels[-1] + 1, step)
        if tuple(span) == channels:
            return [span]
    spans: list[range] = []
    for channel in channels:
        spans.append(range(spans.pop().start if spans and spans[-1].stop == channel else channel, channel + 1))
    return spans


def copy_channels(b: Editor, x: Tensor, channels: Sequence[int]) -> Tensor:
    """A convolution whose weights are ones and zeros at a scale of 1, which copies exactly."""
    weights = np.zeros((len(channels), 1, 1, x.shape[-1]), np.int8)
    weights[np.arange(len(channels)), 0, 0, channels] = 1
    image = x if x.rank == 4 else b.reshape(x, (1, x.size // x.shape[-1], 1, x.shape[-1]))
    copy = b.windowed(Op.CONV_2D, image, b.constant(weights, Quantization.of(1)), windows=[Window(1)] * 2)
    return b.reshape(copy, (*x.shape[:-1], len(channels)))


def _together(wishes: list[Channels]) -> list[Channels]:
    """One operator, whose output is in an order that slices can serve."""
    return [tuple(dict.fromkeys(itertools.chain(*sorted(wishes, key=lambda wish: (-len(wish), wish)))))]


def _apart(wishes: list[Channels]) -> list[Channels]:
    """An operator for each set of channels that have the same readers."""
    if len(wishes) == 1:
        return _together(wishes)
    readers = defaultdict(list)
    for index, wish in enumerate(wishes):
        for channel in wish:
            readers[channel].append(index)
    groups = defaultdict(list)
    for channel in _together(wishes)[0]:
        groups[tuple(readers[channel])].append(channel)
    return list(map(tuple, groups.values()))


GROUPINGS = (_together, _apart)


@rewrite(Op.SLICE, Op.GATHER, Op.RESHAPE)
def fold_channel_moves(b: Editor, node: Node) -> Replacement:
    """Before: layers -> slices and shuffles of channels -> layers.  After: layers with their weights rearranged."""
    step = None if node.output in b.settled else _step(b, node)
    return _rebuilt(b, node.output, prunes=False) if step and step.picks else None


@rewrite(*DENSE)
def drop_unread_channels(b: Editor, layer: Node) -> Replacement:
    """Before: layers -> a layer with only zeros for some of their channels.  After: all without those channels."""
    return _rebuilt(b, layer.inputs[0], prunes=True) if _unread(b, layer) else None


def _unread(b: Editor, layer: Node) -> set[int]:
    """A layer that reads nothing keeps some. So does one for Vela, which is slower on a part of a group."""
    weights, group = layer.inputs[1].values, CHANNELS_AT_ONCE if b.target.uses_vela else 1
    unread = np.flatnonzero(~weights.reshape(-1, weights.shape[-1]).any(0)).tolist()
    read = weights.shape[-1] - len(unread)
    return set(unread[-read % group if read else group :])


def _rebuilt(b: Editor, seed: Tensor, prunes: bool) -> Replacement:
    region = _Region(b, seed)
    b.settled.update(region.tensors)
    if (nodes := (frozenset(region.nodes), prunes)) in b.weighed:
        return None
    b.weighed.add(nodes)
    rebuilds = []
    for grouping in GROUPINGS:
        with contextlib.suppress(UnsupportedError):
            rebuilds.append(_Rebuild(b, region, grouping, prunes))
    best = min(rebuilds, key=lambda rebuild: rebuild.cost, default=None)
    return best.changes if best and best.cost < cost(region.nodes) else None

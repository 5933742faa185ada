"""When tensors hold a value, and how many bytes that takes at each step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..ir import Accessor, Arena, Graph, Op, Tensor

ALIGNMENT = 16


class Lifetime(NamedTuple):
    """The indices of the operators that write a tensor and that last read it. Model inputs are written at -1."""

    first: int
    last: int

    def meets(self, other: "Lifetime") -> bool:
        return self.first <= other.last and other.first <= self.last


class Block(NamedTuple):
    """The bytes from `low` up to `high`, held from operator `first` through operator `last`."""

    first: int
    last: int
    low: int
    high: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lifetimes(graph: Graph) -> dict[Tensor, Lifetime]:
    """Of every tensor but the constants, as TFLite Micro counts them. Model outputs last to the end."""
    first = dict.fromkeys(graph.inputs, -1)
    last = dict(first)
    for step, node in enumerate(graph.nodes):
        first[node.output], last[node.output] = first[node.inputs[0]] if node.op is Op.RESULT else step, step
        for tensor in node.inputs:
            last[tensor] = step
    last.update(dict.fromkeys(graph.outputs, len(graph.nodes) - 1))
    return {tensor: Lifetime(step, last[tensor]) for tensor, step in first.items()}


def block(accessor: Accessor, lifetime: Lifetime) -> Block:
    """A strided view holds the gaps between its elements too."""
    return Block(*lifetime, accessor.offset - accessor.offset % ALIGNMENT, aligned(accessor.end))


def disjoint(blocks: Sequence[Block]) -> Iterator[Block]:
    """The same bytes at the same times, with none counted twice."""
    if len(blocks) == 1:
        yield blocks[0]
        return
    starts, ends = defaultdict(list), defaultdict(list)
    for first, last, low, high in blocks:
        starts[first].append((low, high))
        ends[last + 1].append((low, high))
    live: list[tuple[int, int]] = []
    since: dict[tuple[int, int], int] = {}
    for step in sorted(starts.keys() | ends.keys()):
        live += starts[step]
        for span in ends[step]:
            live.remove(span)
        now = {span: since.pop(span, step) for span in _merged(live)}
        yield from (Block(first, step - 1, *span) for span, first in since.items())
        since = now


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    union: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if not union or low > union[-1][1]:
            union.append((low, high))
        elif high > union[-1][1]:
            union[-1] = union[-1][0], high
    return union


def profile(blocks: Iterable[Block], steps: int) -> np.ndarray:
    """The bytes that the blocks add up to at each operator."""
    change = np.zeros(steps + 1, np.int64)
    for first, last, low, high in blocks:
        change[max(first, 0)] += high - low
        change[last + 1] -= high - low
    return change[:-1].cumsum()


def live_bytes(graph: Graph, arena: Arena) -> list[int]:
    """The bytes of tensors in use during each operator. No placement of these views needs less than the largest."""
    blocks = [block(arena.accessors[tensor], lifetime) for tensor, lifetime in lifetimes(graph).items()]
    return profile(disjoint(blocks), len(graph.nodes)).tolist()


def overlap(a: Accessor, b: Accessor) -> bool:
    """Whether two views have a byte in common, exactly: interleaved views do not."""
    if a.offset >= b.end or b.offset >= a.end:
        return False
    if a.offset == b.offset or (a.is_contiguous and b.is_contiguous):
        return True
    space = np.empty(max(a.end, b.end), np.uint8)
    first, second = (as_strided(space[v.offset :], (*v.shape, v.itemsize), (*v.strides, 1)) for v in (a, b))
    return np.shares_memory(first, second)

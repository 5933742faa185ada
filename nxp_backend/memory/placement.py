"""Gives offsets to rigid groups of blocks, so that no two blocks share bytes at the same time."""

from collections import defaultdict
from collections.abc import Sequence

from .liveness import Block, merged

# For each group: (other, low, high) forbids it the offsets strictly between other's + low and other's + high.
_Conflicts = list[list[tuple[int, int, int]]]


def place(groups: Sequence[Sequence[Block]], bound: int, effort: int) -> tuple[list[int], int]:
    """The offsets, and the size that they need. `bound` is the most bytes live at once, which no placement beats.

    Each round packs the groups in order of priority, against the bottom or against the bound. Groups that did not
    fit go earlier in the next round. `effort` limits the conflicts examined in all rounds together.
    """
    conflicts = _conflicts(groups)
    sizes = [max(block.high for block in group) for group in groups]
    priority = list(map(float, sizes))
    rounds = min(max(2, 100_000 * effort // (len(groups) + sum(map(len, conflicts)))), 4 * len(groups))
    best: tuple[int, list[int]] | None = None
    for attempt in range(rounds):
        order = sorted(range(len(groups)), key=lambda group: -priority[group])
        offsets = _pack(order, sizes, conflicts, bound if attempt % 2 else 0)
        ends = [offset + size for offset, size in zip(offsets, sizes)]
        if best is None or max(ends) < best[0]:
            best = max(ends), offsets
        if best[0] <= bound * 1.002:
            break
        for group, end in enumerate(ends):
            if end > bound:
                priority[group] *= 1.3
    assert best is not None
    return best[1], best[0]


def _conflicts(groups: Sequence[Sequence[Block]]) -> _Conflicts:
    spans = defaultdict(list)
    live: list[tuple[int, int, int, int]] = []
    for (first, last, low, high), group in sorted((b, group) for group, blocks in enumerate(groups) for b in blocks):
        live = [entry for entry in live if entry[0] >= first]
        for _, other_low, other_high, other in live:
            # One byte in from each end, so that spans which only touch leave the offset between them free.
            if other < group:
                spans[group, other].append((other_low - high + 1, other_high - low - 1))
            elif other > group:
                spans[other, group].append((low - other_high + 1, high - other_low - 1))
        live.append((last, low, high, group))
    conflicts: _Conflicts = [[] for _ in groups]
    for (group, other), forbidden in spans.items():
        for low, high in merged(forbidden):
            conflicts[group].append((other, low - 1, high + 1))
            conflicts[other].append((group, -high - 1, 1 - low))
    return conflicts


def _pack(order: list[int], sizes: list[int], conflicts: _Conflicts, ceiling: int) -> list[int]:
    """Each group goes as low as it can, or else flush with `ceiling` if it cannot be flush with the bottom."""
    offsets = [-1] * len(sizes)
    for group in order:
        forbidden = sorted(
            [(at + low, at + high) for other, low, high in conflicts[group] if (at := offsets[other]) >= 0]
        )
        offset = 0
        for low, high in forbidden:
            if low >= offset:
                break
            if high > offset:
                offset = high
        top = ceiling - sizes[group]
        if 0 < offset < top and not any(low < top < high for low, high in forbidden):
            offset = top
        offsets[group] = offset
    return offsets

"""Gives offsets to rigid groups of blocks, so that no two blocks share bytes at the same time.

Under a given ceiling, each group goes where it touches its neighbours or the arena's ends for the most steps. Groups
that stick out are then taken out with some of their neighbours and put back in another order, for as long as the
effort lasts. If that fails, the ceiling rises.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence

from .liveness import Block, aligned

_UNPLACED = -1
_CEILINGS = 5


def place(groups: Sequence[Sequence[Block]], bound: int, effort: int) -> tuple[list[int], int]:
    """The offsets, and the size that they need. `bound` is the most bytes live at once, which no placement beats.

    `effort` is the number of conflicts to examine, at most and about: the result never depends on the clock.
    """
    packer = _Packer(groups)
    size, offsets = packer.pack(bound, effort // 3)
    unreached = bound
    for _ in range(_CEILINGS - 1):
        if size <= unreached * 1.004:
            break
        ceiling = aligned((2 * unreached + size) // 3)
        size, offsets = min((size, offsets), packer.pack(ceiling, effort // 6))
        unreached = ceiling if size > ceiling else unreached
    return offsets, size


class _Packer:
    def __init__(self, groups: Sequence[Sequence[Block]]) -> None:
        self.sizes = [max(block.high for block in group) for group in groups]
        self.births = [min(block.first for block in group) for group in groups]
        self.areas = [sum(_steps(block) * (block.high - block.low) for block in group) for group in groups]
        self.floor_steps = [sum(_steps(block) for block in group if block.low == 0) for group in groups]
        self.ceiling_steps = [
            sum(_steps(b) for b in group if b.high == size) for group, size in zip(groups, self.sizes)
        ]
        self.conflicts = _conflicts(groups)
        self.random = random.Random(0)
        self.work = 0
        self.offsets: list[int] = []

    def pack(self, ceiling: int, effort: int) -> tuple[int, list[int]]:
        """The smallest size reached, which may be above the ceiling, with its offsets."""
        everything = range(len(self.sizes))
        limit = self.work + min(effort, 2000 * len(everything))
        starts = []
        for key in (self.areas, self.sizes):
            self.offsets = [_UNPLACED] * len(everything)
            self._insert(sorted(everything, key=key.__getitem__, reverse=True), ceiling)
            starts.append((self._excess(everything, ceiling), self.offsets))
            if not starts[-1][0]:
                break
        self.offsets = min(starts)[1]
        best = min((self._size(offsets), offsets[:]) for _, offsets in starts)
        while best[0] > ceiling and self.work < limit:
            if self._repair(ceiling) and (size := self._size(self.offsets)) < best[0]:
                best = size, self.offsets[:]
        return best

    def _size(self, offsets: list[int]) -> int:
        return max(map(int.__add__, offsets, self.sizes))

    def _excess(self, groups: Iterable[int], ceiling: int) -> int:
        return sum(max(self.offsets[group] + self.sizes[group] - ceiling, 0) ** 2 for group in groups)

    def _repair(self, ceiling: int) -> bool:
        """Tries one change, and keeps it unless more sticks out."""
        rng, offsets = self.random, self.offsets
        culprit = rng.choice([group for group, size in enumerate(self.sizes) if offsets[group] + size > ceiling])
        self.work += len(offsets) // 8
        taken, wanted = [culprit], rng.choice((3, 6, 12, 24))
        for _ in range(3 * wanted):
            neighbour = rng.choice(self.conflicts[rng.choice(taken)])[0]
            if neighbour not in taken and len(taken) < wanted:
                taken.append(neighbour)
        before, excess = [offsets[group] for group in taken], self._excess(taken, ceiling)
        for group in taken:
            offsets[group] = _UNPLACED
        key = rng.choice((self.areas, self.sizes))
        self._insert(
            sorted(taken, key=lambda group: -key[group] * rng.uniform(0.3, 1)), ceiling, noise=rng.choice((0, 0.2))
        )
        if self._excess(taken, ceiling) <= excess:
            return True
        for group, offset in zip(taken, before):
            offsets[group] = offset
        return False

    def _insert(self, groups: Iterable[int], ceiling: int, noise: float = 0) -> None:
        offsets = self.offsets
        for group in groups:
            conflicts = self.conflicts[group]
            self.work += 8 + len(conflicts)
            forbidden = [
                (at + low, at + high, under, over)
                for other, low, high, under, over in conflicts
                if (at := offsets[other]) >= 0
            ]
            forbidden.sort()
            top = ceiling - self.sizes[group]
            offset, contact = 0, self.floor_steps[group]
            options = []
            for low, high, under, over in forbidden:
                if offset <= low and offset <= top:
                    end, end_contact = (low, under) if low < top else (top, self.ceiling_steps[group])
                    if end == offset:
                        options.append((contact + end_contact, 0, -offset))
                    else:
                        options += [(contact, offset - end, -offset), (end_contact, offset - end, -end)]
                if high > offset:
                    offset, contact = high, over
                elif high == offset:
                    contact += over
            if offset <= top:
                options += [(contact, offset - top, -offset), (self.ceiling_steps[group], offset - top, -top)]
            if not options:
                offsets[group] = _lowest(forbidden)
            else:
                offsets[group] = -(
                    self.random.choice(options) if noise and self.random.random() < noise else max(options)
                )[2]


def _lowest(forbidden: list[tuple[int, int, int, int]]) -> int:
    offset = 0
    for low, high, _, _ in forbidden:
        if low >= offset:
            break
        offset = max(offset, high)
    return offset


def _steps(block: Block) -> int:
    return block.last - block.first + 1


def _conflicts(groups: Sequence[Sequence[Block]]) -> list[list[tuple[int, int, int, int, int]]]:
    """For each group, entries (other, low, high, under, over).

    The group's offset must not be strictly between the other's plus `low` and the other's plus `high`. At the first
    it touches the other for `under` steps, and at the second for `over`.
    """
    spans = defaultdict(list)
    live: list[tuple[int, int, int, int]] = []
    for (first, last, low, high), group in sorted((b, group) for group, blocks in enumerate(groups) for b in blocks):
        live = [entry for entry in live if entry[0] >= first]
        for other_last, other_low, other_high, other in live:
            steps = min(last, other_last) - first + 1
            if other < group:
                spans[group, other].append((other_low - high, other_high - low, steps))
            elif other > group:
                spans[other, group].append((low - other_high, high - other_low, steps))
        live.append((last, low, high, group))
    conflicts: list[list[tuple[int, int, int, int, int]]] = [[] for _ in groups]
    for (group, other), forbidden in spans.items():
        runs: list[list[int]] = []
        for low, high, steps in sorted(forbidden):
            if not runs or low >= runs[-1][1]:
                runs.append([low, high, 0, 0])
            run = runs[-1]
            if high > run[1]:
                run[1], run[3] = high, 0
            run[2] += steps * (low == run[0])
            run[3] += steps * (high == run[1])
        for low, high, under, over in runs:
            conflicts[group].append((other, low, high, under, over))
            conflicts[other].append((group, -high, -low, over, under))
    return conflicts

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
F0=8;F1=16;F2=12;DIV=4;SHARES=(1.04,1.1,1.2,1.3);POW=1
REACH=(1,4,10,25)
LONGEST=(5,15,60,200)
JIT=0.4
FIRST=0.3
NOISE=(0,0,0.1)


def place(groups: Sequence[Sequence[Block]], bound: int, effort: int) -> tuple[list[int], int]:
    """The offsets, and the size that they need. `bound` is the most bytes live at once, which no placement beats.

    `effort` is the number of conflicts to examine, at most and about: the result never depends on the clock.
    """
    packer = _Packer(groups)
    effort = min(effort, 20_000 * len(groups))
    size, offsets = packer.repair(packer.construct(bound), bound, effort // F0)
    for share in SHARES:
        ceiling = aligned(int(bound * share))
        if ceiling < size and packer.work < effort // 2:
            size, offsets = min((size, offsets), packer.repair(packer.construct(ceiling), ceiling, effort // F1))
    step = (size - bound) // DIV
    while size > bound * 1.002 and packer.work < effort:
        ceiling = max(size - aligned(step + 1), bound)
        reached = packer.repair(packer.squeeze(offsets, size, ceiling), ceiling, effort // F2)
        if reached[0] > ceiling:
            step = max(step // 2, (size - bound) // 10)
        size, offsets = min((size, offsets), reached)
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
        self.deaths = [max(block.last for block in group) for group in groups]
        self.conflicts = _conflicts(groups)
        # Orders of insertion. Lasting groups come first in the last two, and the rest follow in time or against it.
        lasting = [len(group) > 2 or death - birth > 4 for group, birth, death in zip(groups, self.births, self.deaths)]
        self.ranks = [
            [-area if first else birth for area, first, birth in zip(self.areas, lasting, self.births)],
            [-size for size in self.sizes],
            [-area for area in self.areas],
            [-area if first else 10**9 - death for area, first, death in zip(self.areas, lasting, self.deaths)],
        ]
        self.random = random.Random(0)
        self.work = 0
        self.offsets: list[int] = []

    def construct(self, ceiling: int) -> list[int]:
        everything = range(len(self.sizes))
        starts = []
        for rank in self.ranks:
            self.offsets = [_UNPLACED] * len(everything)
            self._insert(sorted(everything, key=rank.__getitem__), ceiling)
            starts.append((self._excess(everything, ceiling), self.offsets))
            if not starts[-1][0]:
                break
        return min(starts)[1]

    def squeeze(self, offsets: list[int], size: int, ceiling: int) -> list[int]:
        """Lowers the upper groups with the ceiling, and finds new places for the smaller of any two that collide."""
        seam = size * self.random.uniform(0.3, 0.7)
        return self.settle([at - (size - ceiling) * (at + own / 2 > seam or at + own > ceiling) for at, own in zip(offsets, self.sizes)], ceiling)

    def settle(self, wishes: list[int], ceiling: int) -> list[int]:
        offsets = self.offsets = [_UNPLACED] * len(wishes)
        homeless = []
        for group in sorted(range(len(wishes)), key=self.ranks[2].__getitem__):
            wish, conflicts = wishes[group], self.conflicts[group]
            self.work += len(conflicts) // 2
            if wish < 0 or any(0 <= offsets[other] and low < wish - offsets[other] < high for other, low, high, _, _ in conflicts):
                homeless.append(group)
            else:
                offsets[group] = wish
        self._insert(homeless, ceiling)
        return offsets

    def repair(self, offsets: list[int], ceiling: int, effort: int) -> tuple[int, list[int]]:
        """The smallest size reached, which may be above the ceiling, with its offsets."""
        self.offsets, limit = offsets, self.work + effort
        best = self._size(offsets), offsets[:]
        while best[0] > ceiling and self.work < limit:
            if self._repair(ceiling) and (size := self._size(offsets)) < best[0]:
                best = size, offsets[:]
        return best

    def _size(self, offsets: list[int]) -> int:
        return max(map(int.__add__, offsets, self.sizes))

    def _excess(self, groups: Iterable[int], ceiling: int) -> int:
        return sum(max(self.offsets[group] + self.sizes[group] - ceiling, 0) ** POW for group in groups)

    def _repair(self, ceiling: int) -> bool:
        """Tries one change, and keeps it unless more sticks out."""
        rng, offsets = self.random, self.offsets
        culprit = rng.choice([group for group, size in enumerate(self.sizes) if offsets[group] + size > ceiling])
        self.work += len(offsets) // 8
        reach, step = rng.choice(REACH), rng.randint(self.births[culprit], self.deaths[culprit])
        first, last = step - rng.randint(0, reach), step + rng.randint(0, reach)
        longest = rng.choice(LONGEST)
        taken = [g for g, (birth, death) in enumerate(zip(self.births, self.deaths)) if g == culprit or (birth <= last and first <= death and death - birth <= longest * rng.random())]
        before, excess = [offsets[group] for group in taken], self._excess(taken, ceiling)
        for group in taken:
            offsets[group] = _UNPLACED
        rank = rng.choice(self.ranks)
        taken_order = sorted(taken, key=lambda group: rank[group] * (rng.uniform(JIT, 1) if rank[group] < 0 else 1))
        if rng.random() < FIRST:
            taken_order.remove(culprit)
            taken_order.insert(0, culprit)
        self._insert(taken_order, ceiling, noise=rng.choice(NOISE))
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

"""Gives offsets to rigid groups of blocks, so that no two blocks share bytes at the same time.

Under a ceiling, each group goes where it touches its neighbours or the arena's ends for the most steps. That alone
reaches the bound for most models. Where a group sticks out, the groups around it are taken out and put back in
another order; and if the bound stays out of reach, the ceiling comes down to it in steps from one that works.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .liveness import Block, aligned

_UNPLACED = -1
_FAR = 1 << 60
_LOOSER_CEILINGS = (1.04, 1.1, 1.2, 1.3)
_CLOSE_ENOUGH = 1.002


class Placement(NamedTuple):
    size: int
    offsets: list[int]


def place(groups: Sequence[Sequence[Block]], goal: int, effort: int, hint: Placement | None = None) -> Placement:
    """Stops at size `goal`, or after about `effort` conflicts have been examined: the clock never matters.

    `hint` is a placement of similar groups, to start from.
    """
    packer = _Packer(groups)
    best = packer.repair(packer.construct(goal), goal, 0)
    if hint and best.size > hint.size:
        best = min(best, packer.repair(packer.settle(hint.offsets, hint.size), hint.size, effort // 4))
    for share in (1, *_LOOSER_CEILINGS):
        ceiling = aligned(int(goal * share))
        if ceiling < best.size and packer.work < effort // (8 if hint else 2):
            best = min(best, packer.repair(packer.construct(ceiling), ceiling, effort // (8 if share == 1 else 16)))
    step = (best.size - goal) // 4
    while best.size > goal * _CLOSE_ENOUGH and packer.work < effort:
        ceiling = max(best.size - aligned(step + 1), goal)
        best = min(best, packer.repair(packer.squeeze(best, ceiling), ceiling, effort // 12))
        if best.size > ceiling:
            step = max(step // 2, (best.size - goal) // 10)
    return best


class _Packer:
    def __init__(self, groups: Sequence[Sequence[Block]]) -> None:
        self.groups, self.conflicts = range(len(groups)), _conflicts(groups)
        self.sizes = [max(block.high for block in group) for group in groups]
        self.spans = [(min(block.first for block in group), max(block.last for block in group)) for group in groups]
        self.areas = [sum(_steps(block) * (block.high - block.low) for block in group) for group in groups]
        self.floor_steps = [sum(_steps(block) for block in group if block.low == 0) for group in groups]
        self.ceiling_steps = [sum(_steps(b) for b in group if b.high == top) for group, top in zip(groups, self.sizes)]
        # Orders of insertion. In the first and last, lasting groups lead and the rest follow with or against time.
        lasting = [len(group) > 2 or last - first > 4 for group, (first, last) in zip(groups, self.spans)]
        end = max(last for _, last in self.spans)
        self.ranks = [
            [-area if leads else first + 1 for area, leads, (first, _) in zip(self.areas, lasting, self.spans)],
            [-size for size in self.sizes],
            [-area for area in self.areas],
            [-area if leads else end - last for area, leads, (_, last) in zip(self.areas, lasting, self.spans)],
        ]
        self.random = random.Random(0)
        self.work = 0

    def construct(self, ceiling: int) -> list[int]:
        tries = []
        for rank in self.ranks:
            offsets = [_UNPLACED] * len(rank)
            self._insert(offsets, sorted(self.groups, key=rank.__getitem__), ceiling)
            tries.append((self._excess(offsets, self.groups, ceiling), offsets))
            if not tries[-1][0]:
                break
        return min(tries)[1]

    def squeeze(self, placement: Placement, ceiling: int) -> list[int]:
        """Lowers the upper groups with the ceiling."""
        seam, drop = placement.size * self.random.uniform(0.3, 0.7), placement.size - ceiling
        pairs = zip(placement.offsets, self.sizes)
        return self.settle([at - drop * (at + size / 2 > seam or at + size > ceiling) for at, size in pairs], ceiling)

    def settle(self, wishes: list[int], ceiling: int) -> list[int]:
        """Grants the offsets wished for, and finds another for the smaller of any two groups that collide."""
        offsets, homeless = [_UNPLACED] * len(wishes), []
        for group in sorted(self.groups, key=self.areas.__getitem__, reverse=True):
            wish, conflicts = wishes[group], self.conflicts[group]
            self.work += 1 + len(conflicts) // 2
            if wish < 0 or any(offsets[o] >= 0 and low < wish - offsets[o] < high for o, low, high, _, _ in conflicts):
                homeless.append(group)
            else:
                offsets[group] = wish
        self._insert(offsets, homeless, ceiling)
        return offsets

    def repair(self, offsets: list[int], ceiling: int, effort: int) -> Placement:
        """The smallest placement reached, which may still be above the ceiling."""
        best, limit = Placement(self._size(offsets), offsets[:]), self.work + effort
        while best.size > ceiling and self.work < limit:
            if self._reshuffle(offsets, ceiling) and (size := self._size(offsets)) < best.size:
                best = Placement(size, offsets[:])
        return best

    def _size(self, offsets: list[int]) -> int:
        return max(map(int.__add__, offsets, self.sizes))

    def _excess(self, offsets: list[int], groups: Iterable[int], ceiling: int) -> int:
        return sum(max(offsets[group] + self.sizes[group] - ceiling, 0) for group in groups)

    def _reshuffle(self, offsets: list[int], ceiling: int) -> bool:
        """Places anew some of the groups that are live near one that sticks out. Undoes that if more sticks out."""
        rng = self.random
        self.work += len(offsets) // 3
        culprit = rng.choice([group for group, size in enumerate(self.sizes) if offsets[group] + size > ceiling])
        step, reach, longest = (
            rng.randint(*self.spans[culprit]),
            rng.choice((1, 4, 10, 25)),
            rng.choice((5, 15, 60, 200)),
        )
        start, stop = step - rng.randint(0, reach), step + rng.randint(0, reach)
        taken = [
            group
            for group, (first, last) in enumerate(self.spans)
            if (first <= stop and start <= last and last - first <= longest * rng.random()) or group == culprit
        ]
        rank = rng.choice(self.ranks)
        taken.sort(key=lambda group: rank[group] * (rng.uniform(0.4, 1) if rank[group] < 0 else 1))
        if rng.random() < 0.3:
            taken.sort(key=culprit.__ne__)
        before, excess = [offsets[group] for group in taken], self._excess(offsets, taken, ceiling)
        for group in taken:
            offsets[group] = _UNPLACED
        self._insert(offsets, taken, ceiling, whim=rng.choice((0, 0, 0.1)))
        if self._excess(offsets, taken, ceiling) <= excess:
            return True
        for group, offset in zip(taken, before):
            offsets[group] = offset
        return False

    def _insert(self, offsets: list[int], groups: Iterable[int], ceiling: int, whim: float = 0) -> None:
        """Each group takes an end of a gap: the best, or with chance `whim` any. With no gap, it goes lowest."""
        for group in groups:
            conflicts, top = self.conflicts[group], ceiling - self.sizes[group]
            self.work += 8 + len(conflicts)
            forbidden = [
                (at + low, at + high, under, over)
                for other, low, high, under, over in conflicts
                if (at := offsets[other]) >= 0
            ]
            forbidden.sort()
            options = []  # (steps of contact, -gap, -offset)
            offset, contact = 0, self.floor_steps[group]
            for low, high, under, over in [*forbidden, (_FAR, _FAR, 0, 0)]:
                if offset <= low:
                    if offset > top:
                        break
                    end, end_contact = (low, under) if low < top else (top, self.ceiling_steps[group])
                    if end == offset:
                        options.append((contact + end_contact, 0, -offset))
                    else:
                        options += (contact, offset - end, -offset), (end_contact, offset - end, -end)
                if high > offset:
                    offset, contact = high, over
                elif high == offset:
                    contact += over
            if options:
                offset = -(self.random.choice(options) if whim and self.random.random() < whim else max(options))[2]
            offsets[group] = offset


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

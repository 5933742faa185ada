"""Which equalization scale each channel of each tensor has, and which of those depend on an extra operator."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from ...fx.nodes import aten, example
from ...fx.runner import call
from ..scheme import Scheme

PINNED = 0


@dataclass(frozen=True, eq=False)
class Channels:
    """`numbers` says which equalization scale each element of a tensor has, and broadcasts against it."""

    numbers: dict[Node, torch.Tensor]
    count: int
    # Clamps such as ReLU6, whose top stays where it is. Scaling by 1 or more makes it part of the clipping to int8.
    ceilings: dict[Node, float]
    # The hardswish or sigmoid of each `x * gate(x)`. Scaling passes it only if one more operator undoes that for it.
    gates: list[Node]
    # Each product with one factor for each channel, and its two operands. One more operator, on the factors alone,
    # gives the product equalization scales of its own.
    excitations: dict[Node, tuple[Node, Node]]
    # What it takes to get them through a norm, at one more operator each: a statistic over the channels reads a copy
    # without them, or with others that suit its squares, and the mean is multiplied by them before it is subtracted.
    statistics: list[Node]
    spreads: dict[Node, Node]  # each sum, and its operand that is the same for all channels
    # Averages of whole images. A depthwise convolution in the place of one gives it equalization scales of its own.
    averages: list[Node]

    def of(self, node: Node) -> torch.Tensor:
        return self.numbers.get(node, torch.tensor(PINNED)).flatten()

    def tied(self, ties: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> "Channels":
        """With each pair of numbers made one."""
        pairs = [torch.stack(torch.broadcast_tensors(*tie)).reshape(2, -1) for tie in ties]
        leaders, (left, right) = torch.arange(self.count), torch.cat([torch.full((2, 1), PINNED), *pairs], 1)
        while ((ends := leaders[torch.stack([left, right])])[0] != ends[1]).any():
            leaders = leaders.scatter_reduce(0, ends.amax(0), ends.amin(0), "amin")
            while (leaders != leaders[leaders]).any():
                leaders = leaders[leaders]
        return replace(self, numbers={node: leaders[each] for node, each in self.numbers.items()})


def clamp_bounds(node: Node) -> tuple[float, float]:
    low, high = call(node, lambda _: torch.tensor([-math.inf, math.inf])).tolist()
    return low, high


def rectified_sum(tensor: Node, scheme: Scheme) -> Node | None:
    """The sum that alone reads `tensor`, if a ReLU alone reads that. The tensor need go no lower than makes it zero."""
    total = next(iter(tensor.users), tensor)
    if (
        len(tensor.users) != 1
        or total.target is not aten.add.Tensor
        or total.kwargs
        or example(total).shape != example(tensor).shape
    ):
        return None
    is_fused = total in scheme.operands and total not in scheme.group_of
    is_rectified = is_fused and clamp_bounds(next(iter(total.users)))[0] == 0
    return total if is_rectified and len(total.all_input_nodes) == 2 else None

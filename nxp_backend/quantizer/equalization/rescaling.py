"""Works out the extra operators that give an operand the equalization scales that its reader needs."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from ...fx.nodes import first_input
from ...ir import Quantization, covering
from ..encodings import held_by
from ..recipe import Recipe, Rescaling
from .channels import PINNED, Channels
from .profile import Profile

_HEADROOM = 1.15


def rescalings(
    plain: Recipe, channels: Channels, measured: Profile, gains: torch.Tensor
) -> Iterator[tuple[Node, Rescaling]]:
    """By reader. `plain` has the ranges before equalization."""

    def has_gains(node: Node) -> bool:
        return bool((channels.of(node) != PINNED).any())

    def gains_of(node: Node) -> torch.Tensor:
        return gains[channels.numbers.get(node, PINNED)]

    def holding(operand: Node, times: float) -> Quantization:
        low, high = (end * times * _HEADROOM for end in held_by(plain.encoding(operand)))
        return covering(low, high)

    for product, (x, factors) in channels.excitations.items():
        if (channels.of(product) != channels.of(x)).any() or has_gains(factors):
            ratios = (gains_of(product) / gains_of(x)).float()
            low, high = (measured.reach[factors] * ratios.flatten()).amax(1).tolist()
            yield product, Rescaling(factors, ratios / gains_of(factors).float(), covering(-low, high))
    for statistic in channels.statistics:
        x = first_input(statistic)
        if has_gains(statistic):  # it is a square
            top = float((measured.reach[statistic][1] * gains_of(statistic).flatten()).max().sqrt())
            yield statistic, Rescaling(x, (gains_of(statistic).sqrt() / gains_of(x)).float(), covering(-top, top))
        elif has_gains(x):
            yield statistic, Rescaling(x, 1 / gains_of(x).float(), holding(x, 1))
    for total, operand in channels.spreads.items():
        if has_gains(total):
            yield total, Rescaling(operand, gains_of(total).float(), holding(operand, float(gains_of(total).max())))

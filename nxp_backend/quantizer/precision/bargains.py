"""Puts the noisiest tensors of a transformer in int16, where that adds next to nothing to its time.

The Ethos-U multiplies two activations a hundred times as slowly as it applies weights. So attention takes most of the
time, and the other operators' widths hardly show.
"""

from typing import NamedTuple

from torch.fx import Node

from ...converters.driver import weights_of
from ...targets import Target
from ..layers import multiply_adds
from ..recipe import Recipe
from ..scheme import QuantizationGroup
from ..subsets import Subset
from .int16 import Surroundings, can_mix, rounding_losses, with_int16
from .repairs import on_npu, total_cycles

_LEAST_ATTENTION = 0.01  # of the multiply-adds; that is about half of the time
_MOST_CYCLES = 0.15  # of those estimated for all the operators, with attention as quick as the rest
_LEAST_LOSS = 0.004  # of all the noise, for a tensor to be worth its two conversions


class Bargain(NamedTuple):
    recipe: Recipe
    operators: list[Node]
    cycles: int


def find_bargain(recipe: Recipe, samples: Subset, target: Target, int8_io: bool) -> Bargain | None:
    """Takes the tensors that save the most noise for each cycle. An operator in int16 takes about twice as long."""
    work = {node: multiply_adds(node) for node in recipe.scheme.operators}
    if not can_mix(target) or sum(work[n] for n in work if not weights_of(n)) <= _LEAST_ATTENTION * sum(work.values()):
        return None
    around, losses = Surroundings(recipe, target, int8_io), rounding_losses(recipe, samples)
    noise, budget = sum(losses.values()), _MOST_CYCLES * total_cycles(recipe, target)
    candidates = [group for group, loss in losses.items() if loss > _LEAST_LOSS * noise and around.allows(group)]
    candidates = [g for g in candidates if all(weights_of(node) or not work[node] for node in around.operators[g])]
    chosen, operators, cycles = set[QuantizationGroup](), set[Node](), 0

    def price(group: QuantizationGroup) -> int:
        return on_npu(list(around.operators[group] - operators), target)

    while candidates := [group for group in candidates if group not in chosen and cycles + price(group) <= budget]:
        best = min(candidates, key=lambda group: price(group) / losses[group])
        cycles += price(best)
        chosen.add(best)
        operators |= around.operators[best]
    return Bargain(with_int16(recipe, chosen, around), sorted(operators), cycles) if chosen else None

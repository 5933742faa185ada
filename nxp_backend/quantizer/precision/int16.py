"""Puts the tensors that lose the most in int16, where the target has that for every operator around them."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from torch.fx import Node

from ...converters.driver import converter_of, refusal, rule_of, weights_of
from ...converters.registry import Kind
from ...converters.tables import WIDE_UNIT_INTERVAL
from ...errors import OptionError, spelled
from ...fx.nodes import aten, example, first_input, is_getitem, origin
from ...ir import Activation, Op, Quantization, covering
from ...progress import track
from ...targets import Target
from ..encodings import held_by
from ..equalization.channels import clamp_bounds
from ..gradients import probe
from ..recipe import Recipe
from ..scheme import QuantizationGroup
from ..subsets import Subset
from ..work import affordable
from .notes import bits_of, is_fixed

_PROBED_SAMPLES = 16
# It stops once this share of the activations' noise is left, or this share of the tensors is in int16.
_LOSS_LEFT, _MOST_TENSORS = 0.1, 0.2
_LEAST_GAIN = 0.01  # of the loss that is left


def can_mix(target: Target) -> bool:
    """Whether the NPU converts between the widths. Otherwise only a whole stretch of operators can be in int16."""
    return bool(target.operators[Op.QUANTIZE].int16)


def mixed(recipe: Recipe, samples: Subset, target: Target, int8_io: bool) -> Recipe:
    around = Surroundings(recipe, target, int8_io)
    losses = rounding_losses(recipe, samples)
    left = total = sum(losses.values())
    chosen: set[QuantizationGroup] = set()
    for group in sorted(losses, key=lambda group: -losses[group]):
        is_enough = left <= _LOSS_LEFT * total or len(chosen) >= max(_MOST_TENSORS * len(losses), 5)
        if is_enough or losses[group] < _LEAST_GAIN * left:
            break
        if group not in chosen and all(map(around.allows, together := around.together_with(group))):
            chosen |= together
            left = sum(loss for each, loss in losses.items() if each not in chosen)
    if not chosen and total:
        warnings.warn(
            f"{spelled('activations', 'mixed')} left every tensor in int8: {target.name} lacks int16 for the "
            "operators around the sensitive ones.",
            stacklevel=2,
        )
    return with_int16(recipe, chosen, around)


def as_noted(recipe: Recipe, target: Target, int8_io: bool = False) -> Recipe:
    """With int16 around each node that the user or the search gave it."""
    noted = [node for node in recipe.scheme.operators if bits_of(node) == 16]
    if not noted:
        return recipe
    around = Surroundings(recipe, target, int8_io)
    fixed = list(filter(is_fixed, noted))
    for nodes in [[node] for node in fixed if weights_of(node)] or [fixed]:
        if nodes and not around.widenable(nodes):
            at_boundary = f", or {spelled('io', 'int8')} holds them to int8" * int8_io
            raise OptionError(
                f"precision asks for int16 in {origin(nodes[0])}, and {target.name} lacks int16 for that operator or "
                f'those beside it{at_boundary}. Ask for "float" instead.'
            )
    return with_int16(recipe, around.widenable(noted), around)


def with_int16(recipe: Recipe, chosen: set[QuantizationGroup], around: "Surroundings") -> Recipe:
    operators = {node for group in chosen for node in around.operators[group]}
    # Between two int16 operators, int8 would only cost two conversions.
    chosen |= {s for s in recipe.scheme.groups if around.operators[s] <= operators and around.allows(s)}
    return replace(
        recipe,
        encodings={s: _widened(s, encoding) if s in chosen else encoding for s, encoding in recipe.encodings.items()},
        split_gates=recipe.split_gates | {node for node in operators if node.target is aten.hardswish.default},
    )


def _widened(group: QuantizationGroup, narrow: Quantization) -> Quantization:
    """One of the eight new bits goes to headroom for unseen data."""
    if narrow.bits == 16:
        return narrow
    low, high = held_by(narrow)
    return WIDE_UNIT_INTERVAL if group.fixed else covering(2 * low, 2 * high, bits=16)


def rounding_losses(recipe: Recipe, samples: Subset) -> dict[QuantizationGroup, float]:
    losses, samples = (
        dict.fromkeys(recipe.scheme.groups, 0.0),
        samples.spread(affordable(recipe.module, _PROBED_SAMPLES)),
    )
    for values, gradients in track(probe(recipe.module, samples), "Choosing int16 tensors", len(samples)):
        for tensor, group in recipe.scheme.group_of.items():
            if tensor in values:
                losses[group] += recipe.rounding_loss(tensor, values[tensor], gradients[tensor])
    return losses


class Surroundings:
    """The operators that read or write each scale's tensors."""

    def __init__(self, recipe: Recipe, target: Target, int8_io: bool = False) -> None:
        self.recipe, self.target, self.int8_io = recipe, target, int8_io
        self.operators, self.groups = (
            defaultdict[QuantizationGroup, set[Node]](set),
            defaultdict[Node, set[QuantizationGroup]](set),
        )
        self._runs = cache(self._runs_in_int16)
        scheme = recipe.scheme
        for node in scheme.operators:
            source = first_input(node)
            fused = [source, node] if source in scheme.operands and source not in scheme.group_of else [node]
            tensors = [tensor for member in fused for tensor in (*scheme.operands[member], member)]
            for group in (scheme.group_of[tensor] for tensor in tensors if tensor in scheme.group_of):
                self.operators[group].update(fused)
                for member in fused:
                    self.groups[member].add(group)

    def together_with(self, group: QuantizationGroup) -> set[QuantizationGroup]:
        found, pending = {group}, [] if can_mix(self.target) else [group]
        while pending:
            beside = {other for node in self.operators[pending.pop()] for other in self.groups[node]} - found
            found |= beside
            pending += beside
        return found

    def widenable(self, nodes: Iterable[Node]) -> set[QuantizationGroup]:
        return {group for node in nodes for group in self.groups[node] if self.allows(group)}

    def allows(self, group: QuantizationGroup) -> bool:
        at_boundary = any(n.op == "placeholder" or any(u.op == "output" for u in n.users) for n in group.tensors)
        return not (self.int8_io and at_boundary) and all(map(self._runs, self.operators[group]))

    def _runs_in_int16(self, node: Node) -> bool:
        constants, found = self.recipe.constants, converter_of(node)
        if found is None or bits_of(node) == 8:
            return False
        if (
            rule_of(node).kind is Kind.CLAMPS
            and first_input(node) not in self.recipe.scheme.group_of
            and clamp_bounds(node) in [kind.bounds for kind in Activation]
        ):
            return True  # it runs inside the operator before
        if node.target is aten.hardswish.default:  # as a gate and a product
            return can_mix(self.target) and example(node).dim() in (3, 4)
        if (found.lower is None and not is_getitem(node)) or rule_of(node).fixed_output:
            return rule_of(node).int16 and can_mix(self.target)
        return not refusal(node, self.target, constants, WIDE_UNIT_INTERVAL, WIDE_UNIT_INTERVAL)

"""Chooses equalization scales and ranges, and spends operators or flash where the predicted noise says it pays."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import Node

from ...converters.driver import refusal, rule_of
from ...fx.nodes import example, first_input
from ...ir import Quantization, covering
from ...targets import Target
from ..calibration import Calibration
from ..encodings import nearest
from ..layers import Layer
from ..recipe import Recipe
from ..scheme import plan
from ..subsets import Subset
from .alignment import aligned
from .blocks import ties_for_tables
from .channels import PINNED, Channels
from .headroom import for_rare_inputs, with_headroom
from .noise import NEGLIGIBLE_NOISE, NoiseModel
from .profile import profile
from .propagation import trace_channels
from .rescaling import rescalings

_LEAST_SHARE = 0.005  # of all the noise
_LEAST_CUT = 0.6  # of the noise that a change touches
_BYTES_PER_SCALE = 20  # in the file and in TFLite Micro's arena
_BYTES_PER_AVERAGED_VALUE = 10  # a weight of 1, and a convolution's cycles in place of a pooling's


def equalized(recipe: Recipe, fit: Subset, target: Target, calibration: Calibration) -> Recipe:
    constants, layers = recipe.constants, recipe.layers
    channels = trace_channels(recipe.scheme, constants, layers)
    measured = profile(recipe, channels, calibration, fit)
    costs = _CostBenefit(NoiseModel(recipe.scheme, constants, layers, channels, measured), layers)
    channels = channels.tied(costs.declined_operators())
    averages = (n for n in recipe.scheme.operators if rule_of(n).averages and n not in channels.averages)
    paying = filter(costs.own_scale_pays, averages)
    rescaling = {node for node in paying if not refusal(node, target, constants, wanted=Quantization.of(1 / 1024))}
    scheme = plan(recipe.module, target, constants, rescaling)
    finer = {layer.weight: int(layer.is_transposed) for layer in layers if costs.channel_scales_pay(layer)}
    scheme = replace(scheme, weights=scheme.weights | finer)
    widened = with_headroom(
        NoiseModel(scheme, constants, layers, channels, measured), costs.gains, len(calibration.data)
    )
    model = NoiseModel(scheme, constants, layers, channels, widened)
    best = model.best_gains()
    if target.uses_vela and (ties := [*ties_for_tables(model, layers, best, costs.total / costs.activation_bytes)]):
        channels = channels.tied(ties)
        model = NoiseModel(scheme, constants, layers, channels, widened)
        best = model.best_gains()
    spans = model.ranges(best) | dict(for_rare_inputs(model, best, recipe, calibration))
    encodings = {group: group.fixed or covering(*span, group.symmetric) for group, span in spans.items()}
    best = aligned(calibration, model, best, encodings, fit)
    gains = {node: best[numbers].float() for node, numbers in channels.numbers.items() if (numbers != PINNED).any()}
    weights = dict(recipe.weights)
    for layer in layers:
        weight = layer.ungrouped(layer.grouped(constants[layer.weight]) * layer.weight_gains(gains))
        weights[layer.weight] = nearest(weight, scheme.weights[layer.weight])
    return replace(
        recipe,
        scheme=scheme,
        encodings=encodings,
        weights=weights,
        gains=gains,
        split_gates=frozenset(gate for gate in channels.gates if first_input(gate) in gains),
        convolved_averages=frozenset(
            n for n in channels.averages if (channels.of(n) != channels.of(first_input(n))).any()
        ),
        rescalings=dict(rescalings(recipe, channels, measured, best)),
    )


class _ExtraOperators(NamedTuple):
    """Extra operators that set some equalization scales free."""

    numbers: torch.Tensor
    otherwise: torch.Tensor  # what those are tied to without them
    worked_on: Sequence[Node]
    rounded_again: Sequence[Node] = ()  # they add about as much noise as these tensors have


def _extra_operators(channels: Channels) -> Iterator[_ExtraOperators]:
    pinned = torch.tensor(PINNED)
    yield from (_ExtraOperators(channels.of(first_input(gate)), pinned, [gate]) for gate in channels.gates)
    for node, (x, factors) in channels.excitations.items():
        numbers = torch.stack(torch.broadcast_tensors(*map(channels.of, (node, factors, x))))
        yield _ExtraOperators(numbers[:2].flatten(), torch.cat([numbers[2], numbers[1] * PINNED]), [factors])
    for node in channels.averages:
        x = first_input(node)  # it is read, and so are as many weights
        own, given = torch.broadcast_tensors(channels.of(node), channels.of(x))
        yield _ExtraOperators(own, given, [x, x])
    streams = defaultdict(list)  # all the norms of a residual stream stand or fall together
    for node in (*channels.statistics, *channels.spreads):
        x = next(source for source in node.all_input_nodes if source is not channels.spreads.get(node))
        streams[tuple(channels.of(x).tolist()) if x in channels.numbers else node].append((node, x))
    for pairs in streams.values():
        numbers = torch.cat([channels.of(node) for pair in pairs for node in pair]).unique()
        yield _ExtraOperators(
            numbers, pinned, [x for _, x in pairs], [x for node, x in pairs if node in channels.spreads]
        )


class _CostBenefit:
    """A change pays if it removes most of the noise that it touches, and a larger share of all noise than it costs."""

    def __init__(self, model: NoiseModel, layers: Sequence[Layer]) -> None:
        self.model, self.gains = model, model.best_gains()
        self.total = model.total(self.gains)
        self.activation_bytes = sum(example(node).numel() for node in model.profile.reach)
        self.all_bytes = self.activation_bytes + sum(example(layer.weight).numel() for layer in layers)

    def declined_operators(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The ties between equalization scales that come from doing without each extra operator that does not pay."""
        for extra in _extra_operators(self.model.channels):
            tied = self.gains.index_put((extra.numbers,), self.gains[extra.otherwise])
            before, after = self.model.activation_noise(tied), self.model.activation_noise(self.gains)
            again = [self.model.groups.index(self.model.scheme.group_of[node]) for node in extra.rounded_again]
            touched, cost = before != after, sum(example(n).numel() for n in extra.worked_on) / self.activation_bytes
            left = after[touched].sum() + after[again].sum()
            if not self._pays(float(before[touched].sum()), float(left), cost, is_made=True):
                self.gains = tied
                yield extra.numbers, extra.otherwise

    def own_scale_pays(self, average: Node) -> bool:
        profile, gains = self.model.profile, self.gains[self.model.channels.of(average)]
        low, high = self.model.ranges(self.gains)[self.model.scheme.group_of[average]]
        own = float((profile.reach[average] * gains).amax(1).sum())
        weight = float((profile.sensitivity[average] / gains**2).sum()) / (12 * 255**2)
        cost = _BYTES_PER_AVERAGED_VALUE * example(first_input(average)).numel() / self.all_bytes
        return own < (high - low) / 2 and self._pays(weight * (high - low) ** 2, weight * own**2, cost)

    def channel_scales_pay(self, layer: Layer) -> bool:
        if self.model.scheme.weights[layer.weight] is not None:
            return False
        before, after = (self.model.weight_noise(layer, self.gains, each) for each in (False, True))
        memory = _BYTES_PER_SCALE * example(layer.bias).numel() / self.activation_bytes
        # Finer weights compress worse, and so take longer to fetch: by a bit each in MobileNetV2's last layer.
        return self._pays(before, after, memory + example(layer.weight).numel() / self.all_bytes)

    def _pays(self, before: float, after: float, cost: float, is_made: bool = False) -> bool:
        """`is_made` if the model's total already has the change in it."""
        saved = before - after
        left = self.total if is_made else self.total - saved
        return left + saved > NEGLIGIBLE_NOISE and saved > max(_LEAST_CUT * before, left * max(_LEAST_SHARE, cost))

"""For each channel of each tensor: how far its values may reach, and how much an error in it matters."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...converters.driver import rule_of
from ...converters.registry import Kind
from ...fx.nodes import example, first_input
from ...fx.runner import Runner
from ...progress import track
from ..calibration import Calibration
from ..gradients import Values, probe
from ..layers import Layer
from ..ranges import Range
from ..recipe import Recipe
from ..subsets import Subset
from ..work import affordable
from .channels import Channels, clamp_bounds, rectified_sum

# Headroom for unseen data, at most, as a factor on the whole tensor.
_MOST_HEADROOM = 1.25
# A channel that never fired in calibration is still taken to fire this often, and this far across its input's spread.
_LEAST_ACTIVITY = 0.02  # worth 3 dB on Silero's voice detector, whose stream starts with silence
_LEAST_REACH = 0.1
_ENOUGH_VALUES = 32  # with fewer, a channel is taken to be more like the widest one
_AVERAGE_HEADROOM = 1.5  # a channel that fires all over one image has an average far beyond those that were seen
_PROBED_SAMPLES = 32


@dataclass(frozen=True, eq=False)
class Profile:
    """Noise is relative to the power of the outputs."""

    reach: dict[Node, torch.Tensor]  # [2, channel]: how far below zero, and how far above
    sensitivity: dict[Node, torch.Tensor]  # the noise from errors of unit power in each channel
    input_variance: dict[Layer, torch.Tensor]
    output_sensitivity: dict[Layer, torch.Tensor]
    most: dict[Node, torch.Tensor]  # [2, 1]: beyond this, a tensor cannot go or does not matter


def profile(recipe: Recipe, channels: Channels, calibration: Calibration, fit: Subset) -> Profile:
    """The reach covers all the calibration data. The rest is from `fit` alone."""
    scheme, factors = recipe.scheme, {operands[1] for operands in channels.excitations.values()}
    tensors = [n for n in scheme.group_of if n not in recipe.constants and (n in factors or not scheme.only_moves(n))]
    reach, most = _reach(recipe, tensors, channels, calibration)
    sensitivity = {node: torch.zeros(reach[node].shape[1]) for node in tensors}
    means, squares, outputs = ({layer: torch.zeros(()) for layer in recipe.layers} for _ in range(3))
    samples = fit.spread(affordable(recipe.module, _PROBED_SAMPLES))
    probed = probe(recipe.module, samples)
    for values, gradients in track(probed, "Finding what is sensitive", len(samples)):
        for node in filter(scheme.rounds, tensors):
            gradient, is_active = gradients[node], (values[node] != 0).float()  # zero is always exact
            weighted = gradient.square() * is_active.clamp(min=_LEAST_ACTIVITY)
            sensitivity[node] += by_channel(torch.sum, weighted, channels.numbers.get(node)) / len(samples)
        for layer in recipe.layers:
            x, gradient = values[layer.source], gradients[layer.node]
            means[layer] = means[layer] + layer.channel_means(x) / len(samples)
            squares[layer] = squares[layer] + layer.channel_means(x.square()) / len(samples)
            places = gradient.numel() / gradient.shape[layer.axis]
            outputs[layer] = outputs[layer] + layer.channel_means(gradient.square()) * places / len(samples)
    variances = {layer: (squares[layer] - means[layer].square()).clamp(min=0) for layer in squares}
    for node in filter(recipe.constants.__contains__, scheme.group_of):
        value = recipe.constants[node]
        reach[node] = most[node] = _sides(value, value, channels.numbers.get(node)).clamp(min=0)
        sensitivity[node] = torch.zeros(reach[node].shape[1])
    return Profile(reach, sensitivity, variances, outputs, most)


def by_channel(reduce: Callable[..., torch.Tensor], value: torch.Tensor, numbers: torch.Tensor | None) -> torch.Tensor:
    axes = [axis for axis in range(value.dim()) if numbers is None or numbers.shape[axis] == 1]
    return (reduce(value, axes) if axes else value).flatten()


def _reach(recipe: Recipe, tensors: list[Node], channels: Channels, calibration: Calibration) -> tuple[Values, Values]:
    """How far each channel may reach, and how far each tensor can."""
    clamps = {node for node in tensors if node in recipe.scheme.operands and rule_of(node).kind is Kind.CLAMPS}
    extremes, watched = {node: _Extremes() for node in tensors}, defaultdict(list)
    for node in tensors:  # what a clamp hides says how near a silent channel came to firing
        watched[first_input(node) if node in clamps else node].append(node)

    summands = {node for node in tensors if node not in clamps and rectified_sum(node, recipe.scheme)}
    waiting: Values = {}

    def note(source: Node, value: Any) -> Any:
        for node in watched.get(source, ()):
            if node in summands:
                waiting[node] = value
            else:
                extremes[node].add(value, value, channels.numbers.get(node))
        for node in filter(summands.__contains__, source.all_input_nodes):
            own = waiting.pop(node)
            extremes[node].add(own - value.clamp(max=0), own, channels.numbers.get(node))
        return value

    runner = Runner(recipe.module)
    for sample in track(calibration.data, "Measuring channels"):
        runner(sample, note)
    reach, most = {}, {}
    for node, seen in extremes.items():
        headroom = calibration.headroom(node)
        if node.op == "placeholder":  # an input often has hard limits, as pixels do
            likely = limit = seen.largest * headroom
        else:  # a tensor that kept to one side of zero, such as a variance, may have to
            is_open = (seen.largest.amax(1, keepdim=True) > 0) | (node in clamps)
            likely, limit = seen.extrapolated(example(node).numel(), headroom), torch.where(is_open, torch.inf, 0)
        if node in channels.averages:
            likely = likely * _AVERAGE_HEADROOM
        bounds = [clamp_bounds(node), recipe.bounds[node]] if node in clamps else [recipe.bounds[node]]
        reach[node], most[node] = _within(likely, bounds), _within(limit, bounds)
    return reach, most


def _sides(lows: torch.Tensor, highs: torch.Tensor, numbers: torch.Tensor | None) -> torch.Tensor:
    return torch.stack([-by_channel(torch.amin, lows, numbers), by_channel(torch.amax, highs, numbers)])


def _within(sides: torch.Tensor, bounds: list[Range]) -> torch.Tensor:
    signs = torch.tensor([[-1], [1]])
    for low, high in bounds:
        sides = (sides * signs).clamp(low, high) * signs
    return sides.clamp(min=0).float()


class _Extremes:
    """Running statistics of each sample's extremes."""

    def __init__(self) -> None:
        self.count = 0
        self.largest = torch.tensor(-torch.inf, dtype=torch.float64)
        self.sum = self.squares = torch.zeros((), dtype=torch.float64)

    def add(self, lows: torch.Tensor, highs: torch.Tensor, numbers: torch.Tensor | None) -> None:
        sides = _sides(lows, highs, numbers).double()
        self.count += 1
        self.largest, self.sum, self.squares = self.largest.maximum(sides), self.sum + sides, self.squares + sides**2

    def extrapolated(self, size: int, headroom: torch.Tensor) -> torch.Tensor:
        """The more values each extreme was taken from, and the more samples, the less is left to surprise."""
        mean = self.sum / self.count
        deviation = (self.squares / self.count - mean**2).clamp(min=0).sqrt()
        places, widest = size / mean.shape[1], self.largest.amax(1, keepdim=True)
        deviations = (2 + 2 * places**-0.25) * (1 + 4 / self.count)
        likely = (mean + deviations * deviation).maximum(_LEAST_REACH * self.largest.sum(0))
        likely = likely.maximum(widest * max(1 - self.count * places / _ENOUGH_VALUES, 0))
        return likely.minimum(headroom.clamp(min=_MOST_HEADROOM) * widest).maximum(self.largest)

"""Widens ranges for data that calibration did not show, as far as the noise that this adds is worth it.

What clips on unseen data is seldom the whole tensor. It is a quiet channel that wakes up, and goes about as far as its
neighbours did. But late in a network, a rare image takes a few channels several times as far as any went before.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from ...converters.driver import rule_of
from ...fx.nodes import example, is_getitem
from ..calibration import Calibration
from ..ranges import Range, function_of
from ..recipe import Recipe
from ..scheme import QuantizationGroup
from .noise import NoiseModel
from .profile import Profile

# The most noise to spend, as a multiple of the rest, with so many samples or fewer.
_BUDGET, _FEW_SAMPLES = 2.0, 64
# A quiet channel may go this part of the way to the widest one, in an image of so many places.
_AWAKE, _FEW_PLACES = 0.62, 14 * 14
_MOST_WIDENING = 1.2  # of a tensor whose channels cannot be told apart
# For rare inputs, the most noise that one tensor spends. EfficientNet-B0 gains 0.8 dB in its 7x7 images, and as much
# again in a block that one photograph in thirty wakes. MobileNetV3-Small loses 0.2 dB, and 0.7 with twice as much.
_MOST_SPENT, _SMALL_IMAGE = 6e-5, 7 * 7
_MOST_FOR_IMAGES, _MOST_FOR_SLEEPERS = 2, 16  # times the range


def _budget(noise: torch.Tensor, samples: int) -> float:
    return _BUDGET * min(1, _FEW_SAMPLES / samples) ** 0.5 * float(noise.mean())


def with_headroom(model: NoiseModel, gains: torch.Tensor, samples: int) -> Profile:
    noise, profile, channels = model.activation_noise(gains), model.profile, model.channels
    budget = _budget(noise, samples)
    reach, by_gain = {}, torch.zeros(channels.count)
    for node, each in profile.sensitivity.items():
        by_gain.index_add_(0, channels.of(node), each)
    for group, own_noise in zip(model.groups, noise):
        tensors = [node for node in group.tensors if node in profile.reach]
        # A large image has shown most of what its channels can do, and its rounding errors add up where it is flat.
        smallness = _FEW_PLACES / max(example(node).shape[2:].numel() for node in tensors)
        share = budget * min(1, smallness) ** 0.5
        for node in tensors:
            sides = profile.reach[node]
            if node in channels.numbers:
                sides = _awake(sides, share / len(sides.T) / by_gain[channels.of(node)], _AWAKE * smallness**0.14)
            else:
                sides = sides * (1 + share / own_noise).nan_to_num(1).sqrt().clamp(max=_MOST_WIDENING).item()
            reach[node] = sides.minimum(profile.most[node])
    return replace(profile, reach=reach)


def _awake(sides: torch.Tensor, affordable_power: torch.Tensor, part: float) -> torch.Tensor:
    widest = sides.amax(1, keepdim=True)
    # Channels that swing both ways are sums of many others, and are never asleep.
    lopsidedness = (widest[1] - widest[0]).abs() / widest.sum()
    affordable = 255 * (12 * affordable_power).sqrt() * lopsidedness * widest / widest.sum()
    return sides.hypot(affordable.nan_to_num(0).minimum(part * widest)).minimum(widest)


def for_rare_inputs(
    model: NoiseModel, gains: torch.Tensor, recipe: Recipe, calibration: Calibration
) -> Iterator[tuple[QuantizationGroup, Range]]:
    """Wider ranges for small images that end in an average, and for hidden activations that seldom fire.

    Other tensors may decide a small part of an output, such as a detector's scores, which the noise hardly counts.
    """
    noise, ranges = model.activation_noise(gains), model.ranges(gains)
    budget = min(_budget(noise, len(calibration.data)), _MOST_SPENT)
    hidden, averaged = set(_hidden_activations(recipe)), _ending_in_averages(recipe)
    for group, own_noise in zip(model.groups, noise.tolist()):
        (low, high), tensors = ranges[group], [node for node in group.tensors if node in model.profile.reach]
        is_free = all(recipe.scheme.is_inner(node) and node not in model.channels.ceilings for node in group.tensors)
        if not (own_noise and is_free):
            continue
        if all(node in hidden and calibration.is_asleep(node) for node in tensors):
            wanted = low, low + (high - low) * min((1 + budget / own_noise) ** 0.5, _MOST_FOR_SLEEPERS)
        elif (places := max(map(_places, tensors))) > 1 and averaged.issuperset(tensors):
            share = budget * min(1, _SMALL_IMAGE / places) ** 2
            factor = min((1 + share / own_noise) ** (1 / 3), _MOST_FOR_IMAGES)
            wanted = low * (factor if low < -high / 4 else 1), high * factor  # a short side is an activation's dip
        else:
            continue
        bounds = [torch.tensor(recipe.bounds[node])[:, None] * gains[model.channels.of(node)] for node in tensors]
        floor, ceiling = map(float, torch.cat(bounds, 1).aminmax())
        yield group, (min(low, max(wanted[0], floor)), max(high, min(wanted[1], ceiling)))


def _places(node: Node) -> int:
    return example(node).shape[2:].numel() if example(node).dim() == 4 else 0


def _hidden_activations(recipe: Recipe) -> Iterator[Node]:
    """The tensors of each activation function between layers, its input among them."""
    layers = {layer.node for layer in recipe.layers}
    for layer in layers:
        body = function_of(layer, recipe.constants)
        if body and all(user in layers or user in body for node in body for user in node.users):
            yield from (layer, *body)


def _ending_in_averages(recipe: Recipe) -> set[Node]:
    """Averages of whole images, and the tensors that reach an output only through those."""
    found = set[Node]()
    for node in reversed(recipe.scheme.operators):
        is_average = not is_getitem(node) and rule_of(node).averages and example(node).shape[2:].numel() == 1
        if is_average or found.issuperset(node.users):
            found.add(node)
    return found

"""Tunes the gains of the noisiest tensors by their measured error.

The noise model takes rounding errors to be independent. A channel that rests at one value over much of an image has
the same error all over it, unless that value lies on a step. A slightly different gain puts it there, and a larger one
may be worth clipping a few rare values.
"""

from collections.abc import Mapping

import torch
from torch.fx import GraphModule, Node

from ..fx.nodes import example
from ..ir import Quantization
from ..progress import track
from .channels import PINNED
from .gradients import probe
from .noise import NoiseModel
from .profile import by_channel
from .scheme import Scale
from .subsets import Subset

_FACTORS = 1.045 ** torch.arange(-4.0, 8)
_NOISY_SHARE = 0.03
_PROBED_SAMPLES = 48
_FEWEST_PLACES = 256  # for each channel in a sample, or clipping could not be judged


def aligned(
    module: GraphModule, model: NoiseModel, gains: torch.Tensor, encodings: Mapping[Scale, Quantization], fit: Subset
) -> torch.Tensor:
    channels, scheme = model.channels, model.scheme
    noise = model.activation_noise(gains)
    is_tuned = torch.zeros(channels.count, dtype=torch.bool)
    for scale, each in zip(model.scales, noise):
        for node in scale.tensors if each > _NOISY_SHARE * noise.sum() else ():
            if _places(node, model) >= _FEWEST_PLACES:
                is_tuned[channels.of(node)] = True
    for node in channels.ceilings:
        is_tuned[channels.of(node)] = False
    is_tuned[PINNED] = False
    tensors = [node for node in scheme.scale_of if is_tuned[channels.of(node)].any() and scheme.rounds(node)]
    if not tensors:
        return gains
    losses, samples = torch.zeros(len(_FACTORS), channels.count), fit.spread(_PROBED_SAMPLES)
    for values, gradients in track(probe(module, samples), "Tuning the noisiest tensors", len(samples)):
        for node in tensors:
            numbers, encoding = channels.numbers[node], encodings[scheme.scale_of[node]]
            low, high = (limit - encoding.zero_point for limit in encoding.limits)
            for loss, factor in zip(losses, _FACTORS):
                step = encoding.scale / (factor * gains[numbers].float())
                exact = values[node] / step
                effect = exact.round().clamp_(low, high).sub_(exact).mul_(gradients[node])
                loss.index_add_(0, numbers.flatten(), (by_channel(torch.sum, effect, numbers) * step.flatten()) ** 2)
    return gains.where(~is_tuned, gains * _FACTORS[losses.argmin(0)])


def _places(node: Node, model: NoiseModel) -> float:
    return example(node).numel() / len(model.channels.of(node))

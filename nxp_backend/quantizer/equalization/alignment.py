"""Tunes the equalization scales of the noisiest tensors by their measured error.

The noise model takes rounding errors to be independent. A channel that rests at one value over much of an image has
the same error all over it, unless that value lies on a step. A slightly different scale puts it there, and a larger
one may be worth the risk of clipping.
"""

from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ...fx.nodes import example
from ...ir import Quantization
from ...progress import track
from ..gradients import probe
from ..scheme import QuantizationGroup
from ..subsets import Subset
from .channels import PINNED
from .noise import NoiseModel

_FACTORS = 1.03 ** torch.arange(-6.0, 18)
_PARTS = 64  # of a step, to which a value is known. Finer parts move a channel's loss by a few percent
_SURVEYED_SAMPLES = 16
_FEWEST_PLACES = 32  # for each channel in a sample, or no errors add up
_NOISY_SHARE = 0.03  # of all the predicted noise, that a tensor's channels have beyond their own
# What clipping is expected to add on unseen data, for each unit of predicted noise.
_RISKS = _FACTORS[:, None] ** 8 / 8


def aligned(
    module: GraphModule,
    model: NoiseModel,
    gains: torch.Tensor,
    encodings: Mapping[QuantizationGroup, Quantization],
    fit: Subset,
) -> torch.Tensor:
    channels, scheme = model.channels, model.scheme

    def losses(tensors: Iterable[Node], factors: torch.Tensor, samples: Subset) -> dict[Node, torch.Tensor]:
        """As [factor, channel]."""
        totals = {node: torch.zeros(len(factors), len(channels.of(node))) for node in tensors}
        errors = {node: _errors(encodings[scheme.group_of[node]], factors) for node in totals}
        probed = probe(module, samples) if totals else ()
        for values, gradients in track(probed, "Tuning the noisiest tensors", len(samples)):
            for node, rows in totals.items():
                numbers, reach = channels.numbers[node], len(errors[node]) // 2
                step = encodings[scheme.group_of[node]].scale / gains[numbers].float()
                parts = (values[node] * (_PARTS / step)).nan_to_num_(0).round_().clamp_(-reach, reach).add_(reach)
                # One pass gives each channel's sum of errors times gradients, for all the factors.
                indices, weights = (_as_rows(each, numbers) for each in (parts.int(), gradients[node]))
                effects = F.embedding_bag(indices, errors[node], mode="sum", per_sample_weights=weights)
                rows += (effects.T * step.flatten()) ** 2 / len(samples)
        return totals

    def predicted(node: Node) -> torch.Tensor:
        step = encodings[scheme.group_of[node]].scale / gains[channels.of(node)].float()
        return model.profile.sensitivity[node] * step**2 / 12

    is_free = torch.ones(channels.count, dtype=torch.bool)
    for numbers in (torch.tensor(PINNED), *map(channels.of, channels.ceilings)):
        is_free[numbers] = False
    computed = [node for node in scheme.group_of if node in scheme.operands and scheme.rounds(node)]
    free = [node for node in computed if is_free[channels.of(node)].any()]
    images = [node for node in free if example(node).numel() >= _FEWEST_PLACES * len(channels.of(node))]
    is_tuned, least = torch.zeros_like(is_free), _NOISY_SHARE * model.activation_noise(gains).sum()
    for node, loss in losses(images, torch.ones(1), fit.spread(_SURVEYED_SAMPLES)).items():
        is_tuned[channels.of(node)] |= (loss - predicted(node)).relu().sum() > least
    is_tuned &= is_free
    tensors = [node for node in free if is_tuned[channels.of(node)].any()]
    totals = torch.zeros(len(_FACTORS), channels.count)
    # With few samples, the best of so many factors is mostly luck, and may well clip.
    for node, loss in losses(tensors, _FACTORS, fit.repeated(2 * len(fit)) if fit.has_copies else fit).items():
        totals.index_add_(1, channels.of(node), loss + predicted(node) * _RISKS)
    return gains.where(~is_tuned, gains * _FACTORS[totals.argmin(0)])


def _errors(encoding: Quantization, factors: torch.Tensor) -> torch.Tensor:
    """In steps, as [value, factor], for values in parts of a step with zero in the middle."""
    low, high = (limit - encoding.zero_point for limit in encoding.limits)
    reach = int(_PARTS * max(-low, high) / _FACTORS[0])
    exact = torch.arange(-reach, reach + 1)[:, None] / _PARTS
    return (exact * factors).round().clamp(low, high) / factors - exact


def _as_rows(value: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    """As [channel, place]."""
    return value.permute(sorted(range(value.dim()), key=lambda axis: numbers.shape[axis] == 1)).reshape(
        numbers.numel(), -1
    )

"""Tunes each channel's equalization scale by its measured error.

The noise model takes rounding errors to be independent, and clips nothing. But a channel that rests at one value over
much of an image has the same error all over it, unless that value lies on a step. And finer steps are often worth
clipping a channel's rare peaks, unless new data is likely to go far beyond them.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch.fx import Node

from ...fx.nodes import example
from ...ir import Quantization
from ...progress import track
from ..calibration import Calibration
from ..gradients import probe
from ..ranges import Range
from ..scheme import QuantizationGroup
from ..subsets import Subset
from ..work import affordable
from .channels import PINNED
from .noise import NEGLIGIBLE_NOISE, NoiseModel

_LOWEST = -3
_FACTORS = 1.06 ** torch.arange(_LOWEST, 16.0)  # twice as many gained 0.1 dB on MobileNetV3-Small
_PARTS = 64  # of a step, to which a value is known. Finer parts move a channel's loss by a few percent
_FEWEST_PLACES = 32  # for each channel in a sample, or no errors add up
# What clipping adds on unseen data, for each unit of rounding noise. MobileNetV3-Small does best with little, and
# EfficientNet-B0, whose last small images have heavy tails, loses 0.7 dB with none.
_LEAST_RISK, _TAIL_RISK = 0.05, 3e5


def aligned(
    calibration: Calibration,
    model: NoiseModel,
    gains: torch.Tensor,
    encodings: Mapping[QuantizationGroup, Quantization],
    fit: Subset,
) -> torch.Tensor:
    channels, scheme, module = model.channels, model.scheme, calibration.module

    def places(node: Node) -> int:
        return example(node).numel() // len(channels.of(node))

    is_free = torch.ones(channels.count, dtype=torch.bool)
    for numbers in (torch.tensor(PINNED), *map(channels.of, channels.ceilings)):
        is_free[numbers] = False
    computed = [node for node in scheme.group_of if node in scheme.operands and scheme.rounds(node)]
    is_tuned = torch.zeros_like(is_free)
    for node in computed:
        is_tuned[channels.of(node)] |= places(node) >= _FEWEST_PLACES
    is_tuned &= is_free
    tensors = [node for node in computed if is_tuned[channels.of(node)].any()]
    steps = {node: encodings[scheme.group_of[node]].scale / gains[channels.numbers[node]].float() for node in tensors}
    usual = model.ranges(gains)  # what an encoding holds beyond these is kept free for rare inputs
    errors = {node: _errors(encodings[scheme.group_of[node]], usual[scheme.group_of[node]]) for node in tensors}
    losses = {node: torch.zeros(len(_FACTORS), len(channels.of(node))) for node in tensors}
    samples = fit.spread(affordable(module, len(fit)))
    for values, gradients in track(probe(module, samples), "Tuning each channel", len(samples)) if tensors else ():
        for node, step in steps.items():
            numbers, reach = channels.numbers[node], len(errors[node]) // 2
            parts = (values[node] * (_PARTS / step)).nan_to_num_(0).round_().clamp_(-reach, reach).add_(reach)
            # One pass gives each channel's sum of errors times gradients, for all the factors.
            indices, weights = (_as_rows(each, numbers) for each in (parts.int(), gradients[node]))
            effects = F.embedding_bag(indices, errors[node], mode="sum", per_sample_weights=weights)
            losses[node] += (effects.T * step.flatten()) ** 2 / len(samples)
    totals = torch.zeros(len(_FACTORS), channels.count)
    caution = _LEAST_RISK + (NEGLIGIBLE_NOISE / max(model.total(gains), NEGLIGIBLE_NOISE)) ** 2
    for node, loss in losses.items():
        predicted = model.profile.sensitivity[node] * steps[node].flatten() ** 2 / 12
        seen = max(places(node), _FEWEST_PLACES) * len(calibration.data)
        tail = _TAIL_RISK * calibration.tail_index(node) ** 4 / seen * loss[-_LOWEST]
        risk = caution * predicted * _FACTORS[:, None] ** 2 + tail * _FACTORS[:, None] ** 4
        totals.index_add_(1, channels.of(node), loss + risk)
    return gains.where(~is_tuned | (totals.amax(0) == 0), gains * _FACTORS[totals.argmin(0)])


def _errors(encoding: Quantization, span: Range) -> torch.Tensor:
    """In steps, as [value, factor], for values in parts of a step with zero in the middle."""
    low, high = (round(end / encoding.scale) for end in span)
    reach = _PARTS * max(abs(limit - encoding.zero_point) for limit in encoding.limits)
    exact = torch.arange(-reach, reach + 1)[:, None] / _PARTS
    return (exact * _FACTORS).round().clamp(low, high) / _FACTORS - exact


def _as_rows(value: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    """As [channel, place]."""
    return value.permute(sorted(range(value.dim()), key=lambda axis: numbers.shape[axis] == 1)).reshape(
        numbers.numel(), -1
    )

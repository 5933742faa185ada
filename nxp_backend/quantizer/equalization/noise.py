"""Predicts the noise in the outputs for any equalization scales, and finds those with the least.

A larger one spreads a channel over more of its tensor's steps, and shrinks the weights that read it. The sum of both
noises is convex in their logarithms. A soft maximum stands for the range, so a channel comes near the end of it
only as far as its sensitivity earns that.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ...fx.constants import Constants
from ..layers import Layer
from ..scheme import QuantizationGroup, Scheme
from .channels import PINNED, Channels
from .profile import Profile

# Below this much noise, 30 dB, nothing is worth a cycle, a byte or the risk of clipping.
NEGLIGIBLE_NOISE = 1e-3
_POWER, _RANGE_POWER = 8, 20  # of the norms that stand for the largest weight, and for the end of a range
_LEFT_BY_ROUNDING = 0.25  # of the weights' noise, once their errors make up for each other
_MOST_ROUNDS = 100
_SETTLED = 3e-4  # of the noise, in three rounds. EfficientNet-B0 is there after 25, within 0.001 dB of the end
_MOST_GAIN = 1024.0
_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class _Weights:
    powers: torch.Tensor  # [group, output, input]: of each kernel's largest weight, to the _POWER
    inputs: torch.Tensor  # [group, input]: as in `Channels.numbers`
    outputs: torch.Tensor
    variance: torch.Tensor  # of each input, times the taps
    sensitivity: torch.Tensor

    def soft_noise(self, rising: torch.Tensor, falling: torch.Tensor, per_channel: bool) -> torch.Tensor:
        peaks = (self.powers @ falling[self.inputs, None] ** -_POWER)[..., 0] + _TINY
        if not per_channel:
            peaks = (peaks * rising[self.outputs] ** _POWER).sum() * falling[self.outputs] ** -_POWER
        return self._for_peaks(peaks ** (1 / _POWER), rising)

    def exact_noise(self, gains: torch.Tensor, per_channel: bool) -> float:
        peaks = (self.powers * gains[self.inputs][:, None] ** -_POWER).amax(2) ** (1 / _POWER)
        after = gains[self.outputs]
        return float(self._for_peaks(peaks if per_channel else (peaks * after).max() / after, gains))

    def _for_peaks(self, peaks: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
        driven = (self.variance * gains[self.inputs] ** 2).sum(1, keepdim=True)
        return (peaks**2 * driven * self.sensitivity).sum() / (12 * 127**2) * _LEFT_BY_ROUNDING


class NoiseModel:
    def __init__(
        self, scheme: Scheme, constants: Constants, layers: Iterable[Layer], channels: Channels, profile: Profile
    ) -> None:
        self.scheme, self.channels, self.profile = scheme, channels, profile
        self.groups = scheme.groups
        members = [(i, node) for i, group in enumerate(self.groups) for node in group.tensors if node in profile.reach]
        # One entry for each channel of each tensor.
        self._numbers = torch.cat([self.channels.of(node) for _, node in members])
        self._scale = torch.cat([torch.full_like(self.channels.of(node), index) for index, node in members])
        self._reach = torch.cat([profile.reach[node] for _, node in members], 1).double()
        self._sensitivity = torch.cat([profile.sensitivity[node] for _, node in members]).double()
        self._fixed = torch.tensor([group.fixed.scale if group.fixed else 0 for group in self.groups])
        self._is_symmetric = torch.tensor([group.symmetric for group in self.groups])
        self._weights = {layer: self._describe(layer, constants[layer.weight]) for layer in layers}

    def ranges(self, gains: torch.Tensor) -> dict[QuantizationGroup, tuple[float, float]]:
        return {group: (-low, high) for group, (low, high) in zip(self.groups, self._sides(gains).T.tolist())}

    def activation_noise(self, gains: torch.Tensor) -> torch.Tensor:
        """For each scale."""
        return self._rounding_noise(self._sides(gains), gains)

    def channel_noise(self, gains: torch.Tensor) -> torch.Tensor:
        """The same noise, for each equalization scale."""
        each = self._variances(self._sides(gains))[self._scale] * self._sensitivity
        return torch.zeros_like(gains).index_add(0, self._numbers, each) / gains**2

    def weight_noise(self, layer: Layer, gains: torch.Tensor, per_channel: bool | None = None) -> float:
        per_channel = self.scheme.weights[layer.weight] is not None if per_channel is None else per_channel
        return self._weights[layer].exact_noise(gains, per_channel)

    def total(self, gains: torch.Tensor) -> float:
        return float(
            self.activation_noise(gains).sum() + sum(self.weight_noise(layer, gains) for layer in self._weights)
        )

    def best_gains(self) -> torch.Tensor:
        """Each round balances what an equalization scale adds to the noise as it rises against what it takes away."""
        gains, totals = torch.ones(self.channels.count, dtype=torch.float64), [math.inf] * 3
        for _ in range(_MOST_ROUNDS if self.channels.numbers else 0):
            rising, falling = (gains.clone().requires_grad_() for _ in range(2))
            with torch.enable_grad():
                total = self._soft_total(rising, falling)
                added, saved = torch.autograd.grad(total, (rising, falling))
            totals.append(total.item())
            if math.isclose(totals[-1], totals[-4], rel_tol=_SETTLED):
                break
            floor = 1e-9 * (added * gains).mean() / gains + _TINY
            gains = gains * ((floor - saved) / (floor + added)).nan_to_num(1) ** (1 / (_RANGE_POWER + 2))
            gains[PINNED] = 1
            gains = self._under_ceilings(gains.clamp(1 / _MOST_GAIN, _MOST_GAIN))
        return gains

    def _describe(self, layer: Layer, weight: torch.Tensor) -> _Weights:
        grouped = layer.grouped(weight)
        groups, outputs, inputs, taps = grouped.shape
        variance = self.profile.input_variance[layer].double()
        if (reach := self.profile.reach.get(layer.source)) is not None and reach.shape[1] == len(variance):
            variance = variance.maximum((reach.sum(0) / 32) ** 2)  # for a channel that has yet to fire
        return _Weights(
            grouped.abs().amax(3).double() ** _POWER,
            self.channels.of(layer.source).expand(groups * inputs).reshape(groups, -1),
            self.channels.of(layer.node).expand(groups * outputs).reshape(groups, -1),
            variance.reshape(groups, -1) * taps,
            self.profile.output_sensitivity[layer].double().reshape(groups, -1),
        )

    def _zeros(self) -> torch.Tensor:
        return torch.zeros(2, len(self.groups), dtype=torch.float64)

    def _sides(self, gains: torch.Tensor) -> torch.Tensor:
        return self._zeros().scatter_reduce(1, self._scale.expand(2, -1), self._reach * gains[self._numbers], "amax")

    def _variances(self, sides: torch.Tensor) -> torch.Tensor:
        steps = torch.where(self._is_symmetric, 2 * sides.amax(0), sides.sum(0)) / 255
        return steps.where(self._fixed == 0, self._fixed) ** 2 / 12

    def _rounding_noise(self, sides: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
        weights = self._zeros()[0].index_add(0, self._scale, self._sensitivity / gains[self._numbers] ** 2)
        return self._variances(sides) * weights

    def _soft_total(self, rising: torch.Tensor, falling: torch.Tensor) -> torch.Tensor:
        powers = self._zeros().index_add(1, self._scale, (self._reach * rising[self._numbers]) ** _RANGE_POWER)
        total = self._rounding_noise((powers + _TINY) ** (1 / _RANGE_POWER), falling).sum()
        for layer, weights in self._weights.items():
            per_channel = self.scheme.weights[layer.weight] is not None
            if weights.powers.shape[2] > 1 or not per_channel:  # a depthwise layer takes any scaling for free
                total = total + weights.soft_noise(rising, falling, per_channel)
        return total

    def _under_ceilings(self, gains: torch.Tensor) -> torch.Tensor:
        """Lifts each bounded clamp's channels until one fills the range, then keeps all they reach below the bound."""
        highest = {node: top / self.profile.reach[node][1].double() for node, top in self.channels.ceilings.items()}
        for node, most in highest.items():
            numbers = self.channels.of(node)
            if (numbers != PINNED).all():
                gains[numbers] *= (most / gains[numbers]).min().clamp(max=_MOST_GAIN)
        for node, most in highest.items():
            numbers = self.channels.of(node)
            gains = gains.scatter_reduce(0, numbers, most, "amin")
            gains[numbers] = gains[numbers].clamp(min=1)
        return gains

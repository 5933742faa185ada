"""Chooses channel gains and ranges, and spends operators or flash where the predicted noise says that it pays."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.fx import Node

from ..converters.driver import refusal, rule_of
from ..converters.registry import Kind
from ..fx.nodes import example, first_input, operator_name
from ..ir import Quantization
from ..targets import Target
from .channels import PINNED, trace_channels
from .encodings import covering, nearest
from .layers import Layer
from .noise import NoiseModel
from .profile import profile
from .recipe import Recipe
from .scheme import plan
from .subsets import Subset

# Below this much noise, 30 dB, nothing is worth a cycle or a byte.
NEGLIGIBLE_NOISE = 1e-3
LEAST_SHARE = 0.005
PRICE = 1.0
INSURANCE = 0.3
MOST_INSURANCE = 3.0
LEAST_CUT = 0.6
_BYTES_PER_SCALE = 20  # in the file and in TFLite Micro's arena


def equalized(recipe: Recipe, layers: Mapping[Node, Layer], target: Target, data: Subset, fit: Subset) -> Recipe:
    constants, channels = recipe.constants, trace_channels(recipe.scheme, layers)
    measured = profile(recipe, layers, channels, data, fit)
    model = NoiseModel(recipe.scheme, constants, layers, channels, measured)
    is_free = torch.arange(channels.count) != PINNED
    market = _Market(model, model.best_gains(is_free), layers)
    for gate in channels.gates:
        if not market.gate_pays(gate):
            is_free[model.numbers(first_input(gate))] = False
    averages = {n for n in recipe.scheme.operators if _can_rescale(n, recipe, target) and market.own_scale_pays(n)}
    scheme = plan(recipe.module, target, constants, averages)
    finer = {layer.weight: int(layer.is_transposed) for layer in layers.values() if market.channel_scales_pay(layer)}
    scheme = replace(scheme, weights=scheme.weights | finer)
    model = NoiseModel(scheme, constants, layers, channels, measured)
    noise = model.activation_noise(market.gains.where(is_free, 1))
    factors = (1 + INSURANCE * noise.mean() / (noise + 1e-300)).sqrt().clamp(max=MOST_INSURANCE).tolist()
    measured = measured.widened({node: f for scale, f in zip(model.scales, factors) for node in scale.tensors})
    model = NoiseModel(scheme, constants, layers, channels, measured)
    best = model.best_gains(is_free)
    gains = {node: best[numbers].float() for node, numbers in channels.numbers.items() if is_free[numbers].any()}
    weights = dict(recipe.weights)
    for layer in layers.values():
        weight = layer.ungrouped(layer.grouped(constants[layer.weight]) * layer.weight_gains(gains))
        weights[layer.weight] = nearest(weight, scheme.weights[layer.weight])
    print(f"predicted {-10*torch.tensor(model.total(best)).log10():.1f} act {-10*model.activation_noise(best).sum().log10():.1f} gates {sum(first_input(g) in gains for g in channels.gates)}/{len(channels.gates)} avg {len(averages)} finer {len(finer)}")
    return replace(
        recipe,
        scheme=scheme,
        encodings={s: s.fixed or covering(*span, s.symmetric) for s, span in model.ranges(best).items()},
        weights=weights,
        layers=tuple(layers.values()),
        gains=gains,
        split_gates=frozenset(gate for gate in channels.gates if first_input(gate) in gains),
    )


def _can_rescale(node: Node, recipe: Recipe, target: Target) -> bool:
    """Whether it is an average that shares its input's scale, and that the target could run with a finer one."""
    averages = rule_of(node).kind is Kind.SELECTS and any(word in operator_name(node) for word in ("avg", "mean"))
    return averages and not refusal(node, target, recipe.constants, wanted=Quantization.of(1 / 1024))


class _Market:
    """A change pays if it removes most of the noise that it touches, and a larger share of all noise than it costs."""

    def __init__(self, model: NoiseModel, gains: torch.Tensor, layers: Mapping[Node, Layer]) -> None:
        self.model, self.gains = model, gains
        self.noise, self.total = model.activation_noise(gains), model.total(gains)
        self.ranges = model.ranges(gains)
        self.activation_bytes = sum(example(node).numel() for node in model.profile.reach)
        self.weight_bytes = sum(example(layer.weight).numel() for layer in layers.values()) or 1

    def gate_pays(self, gate: Node) -> bool:
        pinned = self.gains.index_fill(0, self.model.numbers(first_input(gate)), 1)
        without = self.model.activation_noise(pinned)
        touched = without != self.noise
        cost = example(gate).numel() / self.activation_bytes
        return self._pays(float(without[touched].sum()), float(self.noise[touched].sum()), cost)

    def own_scale_pays(self, average: Node) -> bool:
        profile, gains = self.model.profile, self.gains[self.model.numbers(average)]
        low, high = self.ranges[self.model.scheme.scale_of[average]]
        own = float((profile.reach[average] * gains).amax(1).sum())
        weight = float((profile.sensitivity[average] / gains**2).sum()) / (12 * 255**2)
        cost = example(first_input(average)).numel() / self.weight_bytes  # it becomes a convolution with all ones
        return own < (high - low) / 2 and self._pays(weight * (high - low) ** 2, weight * own**2, cost)

    def channel_scales_pay(self, layer: Layer) -> bool:
        if self.model.scheme.weights[layer.weight] is not None:
            return False
        before, after = (float(self.model.weight_noise(layer, self.gains, each)) for each in (False, True))
        return self._pays(before, after, _BYTES_PER_SCALE * example(layer.bias).numel() / self.weight_bytes)

    def _pays(self, before: float, after: float, cost: float) -> bool:
        saved = before - after
        is_audible = self.total + saved > NEGLIGIBLE_NOISE
        return is_audible and saved > LEAST_CUT * before and saved > self.total * max(LEAST_SHARE, PRICE * cost)

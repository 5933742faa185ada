"""Every choice that turns one float graph into a quantized one. The float graph itself is left as it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..fx.constants import Constants
from ..fx.nodes import first_input, operator_of
from ..fx.runner import Runner
from ..ir import Quantization, covering
from .encodings import Rounded, nearest, wide
from .gradients import first_order_loss
from .layers import Layer
from .ranges import Range, hull, unsaturated
from .scheme import QuantizationGroup, Scheme


@dataclass(frozen=True, eq=False)
class Rescaling:
    """One more operator, which gives an operand the equalization scales that its reader needs."""

    operand: Node
    ratios: torch.Tensor  # they broadcast against it
    encoding: Quantization


@dataclass(frozen=True, eq=False)
class Recipe:
    module: GraphModule
    constants: Constants
    scheme: Scheme
    encodings: Mapping[QuantizationGroup, Quantization]
    weights: Mapping[Node, Rounded]
    # Bounds beyond which a tensor may be clipped for free.
    bounds: Mapping[Node, Range]
    layers: tuple[Layer, ...] = ()
    # A tensor is stored times its equalization scales, which `weights` have built in. All else is unscaled.
    gains: Mapping[Node, torch.Tensor] = field(default_factory=dict)
    shifts: Mapping[Node, torch.Tensor] = field(default_factory=dict)  # what is added to each layer's bias
    # Each hardswish or sigmoid whose gate is computed apart, from a copy of its input that is not equalized.
    split_gates: frozenset[Node] = frozenset()
    convolved_averages: frozenset[Node] = frozenset()  # those with other equalization scales than their inputs
    rescalings: Mapping[Node, Rescaling] = field(default_factory=dict)  # by reader

    def encoding(self, tensor: Node) -> Quantization:
        return self.encodings[self.scheme.group_of[tensor]]

    def rounded(self, tensor: Node, value: torch.Tensor) -> torch.Tensor:
        """What is left of `value` once it is stored as `tensor`."""
        return self._rounders(tensor)(value)

    @cached_property
    def _rounders(self) -> Callable[[Node], Callable[[torch.Tensor], torch.Tensor]]:
        return cache(lambda tensor: _rounder(self.encoding(tensor), self.gains.get(tensor, 1)))

    def rounding_loss(self, tensor: Node, value: torch.Tensor, gradient: torch.Tensor) -> float:
        return first_order_loss(self.rounded(tensor, value) - value, gradient) if self.scheme.rounds(tensor) else 0

    def rescaled_encoding(self, rescaling: Rescaling) -> Quantization:
        return wide(rescaling.encoding) if self.encoding(rescaling.operand).bits == 16 else rescaling.encoding

    def observe(self, node: Node, value: Any) -> Any:
        """For `runner`, to round the activations."""
        return self.rounded(node, value) if node in self.scheme.group_of else value

    def real_weights(self) -> dict[Node, torch.Tensor]:
        real = {node: rounded.real for node, rounded in self.weights.items()}
        for layer in self.layers:
            real[layer.weight] = layer.ungrouped(layer.grouped(real[layer.weight]) / layer.weight_gains(self.gains))
        return real

    def biases(self) -> dict[Node, torch.Tensor]:
        return {layer.bias: self.constants[layer.bias] + self.shifts.get(layer.node, 0) for layer in self.layers}

    def quantized_constants(self) -> dict[Node, torch.Tensor]:
        operands = {n: self.rounded(n, self.constants[n]) for n in self.scheme.group_of if n in self.constants}
        return operands | self.real_weights() | self.biases()

    def runner(self) -> Runner:
        """Its caller rounds the activations."""
        overrides = {reader: partial(self._read_rescaled, reader) for reader in self.rescalings}
        return Runner(self.module, overrides, self.quantized_constants())

    def _read_rescaled(self, reader: Node, *values: Any) -> Any:
        rescaling = self.rescalings[reader]
        encoding, gains = self.rescaled_encoding(rescaling), self.gains.get(rescaling.operand, 1) * rescaling.ratios
        given = (_rounder(encoding, gains)(v) if n is rescaling.operand else v for n, v in zip(reader.args, values))
        return operator_of(reader)(*given, **reader.kwargs)


def _rounder(encoding: Quantization, gains: torch.Tensor | float) -> Callable[[torch.Tensor], torch.Tensor]:
    low, high = (limit - encoding.zero_point for limit in encoding.limits)
    step, steps_in_one = encoding.scale / gains, gains / encoding.scale
    return lambda value: (value * steps_in_one).round_().clamp_(low, high).mul_(step)


def plain(module: GraphModule, constants: Constants, scheme: Scheme, ranges: Mapping[Node, Range]) -> Recipe:
    """Scales that cover all that was seen and matters, and the nearest weights."""

    def seen(tensor: Node) -> Range:
        if tensor in constants:
            return float(constants[tensor].min()), float(constants[tensor].max())
        return ranges.get(tensor) or seen(first_input(tensor))

    bounds = {n: unsaturated(n, seen(n), constants) for n in scheme.group_of if n not in constants}

    def needed(tensor: Node) -> Range:
        (low, high), (floor, ceiling) = seen(tensor), bounds.get(tensor) or seen(tensor)
        return max(low, floor), min(high, ceiling)

    encodings = {s: s.fixed or covering(*hull(map(needed, s.tensors)), s.symmetric) for s in scheme.groups}
    weights = {node: nearest(constants[node], axis) for node, axis in scheme.weights.items()}
    return Recipe(module, constants, scheme, encodings, weights, bounds)

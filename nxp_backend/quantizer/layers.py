"""Convolutions and linear layers, all seen as a matrix for each group, and a bias."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..converters.convolution import sliding_windows
from ..converters.driver import converter_of, rule_of, weights_of
from ..converters.pointwise import is_uniform
from ..converters.registry import Scaling
from ..fx.constants import Constants
from ..fx.nodes import arguments, example, first_input
from .scheme import Scheme


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    source: Node
    weight: Node
    bias: Node
    groups: int
    is_transposed: bool  # its weights have the input channel first

    @property
    def spatial(self) -> int:
        return example(self.weight).dim() - 2

    @property
    def axis(self) -> int:
        """Of the channels, in its input and in its result."""
        return example(self.node).dim() - 1 - self.spatial

    def along_channels(self, vector: torch.Tensor) -> torch.Tensor:
        """Shaped to broadcast against its input or its result."""
        return vector.reshape(*[1] * self.axis, -1, *[1] * self.spatial)

    def channel_means(self, value: torch.Tensor) -> torch.Tensor:
        others = [axis for axis in range(value.dim()) if axis != self.axis]
        return value.mean(others) if others else value

    def grouped(self, weight: torch.Tensor) -> torch.Tensor:
        """As [group, output, input, tap]."""
        weight = weight.transpose(0, 1) if self.is_transposed else weight
        return weight.reshape(self.groups, len(weight) // self.groups, weight.shape[1], -1)

    def ungrouped(self, grouped: torch.Tensor) -> torch.Tensor:
        shape = example(self.weight).shape
        return (grouped.transpose(1, 2) if self.is_transposed else grouped).reshape(shape)

    def weight_gains(self, gains: Mapping[Node, torch.Tensor]) -> torch.Tensor:
        """From its input's equalization scales to its result's. It broadcasts against grouped weights."""
        before, after = (gains.get(node, torch.ones(self.groups)) for node in (self.source, self.node))
        return after.reshape(self.groups, -1, 1, 1) / before.reshape(self.groups, 1, -1, 1)

    def windows(self, count: int) -> torch.Tensor:
        """For `count` random places of its result, the input's place under each tap. Padding is -1."""
        shape = example(self.source).shape
        rows, sizes = shape[: self.axis].numel(), shape[self.axis + 1 :]
        places = torch.arange(rows * sizes.numel()).view(rows, *sizes)
        if self.spatial:
            given, kernel = arguments(self.node), example(self.weight).shape[2:]
            windows = sliding_windows(kernel, given["stride"], given["padding"], given["dilation"])
            places = F.pad(places, [side for w in reversed(windows) for side in (w.before, w.after)], value=-1)
            for axis, w in enumerate(windows, start=1):
                places = places.unfold(axis, w.span, w.stride)[..., :: w.dilation]
        results = places.shape[: 1 + self.spatial]
        chosen = places[torch.unravel_index(torch.randperm(results.numel())[:count], results)]
        return chosen.reshape(len(chosen), -1)

    def patches(self, x: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
        """What the weights multiply there, as [group, place, input and tap]."""
        taken = x.movedim(self.axis, -1).reshape(-1, x.shape[self.axis])[windows]
        taken *= (windows >= 0)[..., None]
        return taken.mT.reshape(len(windows), self.groups, -1).transpose(0, 1)


def multiply_adds(node: Node) -> int:
    """Of a layer or a matrix product. Any other operator has none."""
    if weights := weights_of(node):
        result, weight = example(node), example(weights[0])
        return result.numel() * weight.numel() // result.shape[1 - weight.dim()] if weight.dim() > 1 else 0
    is_product = converter_of(node) and rule_of(node).scaling is Scaling.MATRIX_PRODUCT
    return example(node).numel() * example(first_input(node)).shape[-1] if is_product else 0


def find_layers(scheme: Scheme, constants: Constants) -> tuple[Layer, ...]:
    """Gives each layer a bias of its own, with a value for every channel. That changes no result.

    Layers that have the same weights, such as the steps of a recurrent one, are left out: the file stores those once.
    A norm's means are not, because they have few weights and must take back their input's equalization.
    """
    digests = {node: zlib.crc32(constants[node].contiguous().numpy().data) for node in scheme.weights}
    uses, layers = Counter(digests.values()), []
    for node in scheme.operators:
        rule, weights = rule_of(node), weights_of(node)
        if not weights or not rule.bias:
            continue
        given = arguments(node)
        source, weight, bias = list(given.values())[rule.operands[0]], weights[0], given[rule.bias]
        groups, is_transposed = given.get("groups", 1), given.get("transposed", rule.transposed)
        if weight not in digests or source in constants or (is_transposed and groups > 1):
            continue
        if uses[digests[weight]] > 1 and not (len(constants[weight]) == 1 and is_uniform(constants[weight])):
            continue
        zeros = torch.zeros(example(weight).shape[int(is_transposed)])
        with node.graph.inserting_before(node):
            bias = given[rule.bias] = constants.add(zeros if bias is None else zeros + constants[bias].flatten())
        node.args, node.kwargs = tuple(v for k, v in given.items() if k not in ("alpha", "beta")), {}
        layers.append(Layer(node, source, weight, bias, groups, is_transposed))
    return tuple(layers)

"""Moves each layer's bias so that its result has the float model's mean in every channel."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ..fx.nodes import example, is_float
from ..fx.runner import Runner
from ..progress import track
from .recipe import Recipe
from .subsets import Subset

_HELD_VALUES = 1 << 25  # of the largest tensor, over all samples


def corrected(recipe: Recipe, samples: Subset) -> Recipe:
    """A bounded number of samples go through the quantized model abreast, so each layer sees the shifts before it."""
    layers = {layer.node: layer for layer in recipe.layers}
    largest = max(
        example(node).numel() for node in recipe.module.graph.nodes if is_float(node) and node not in recipe.constants
    )
    samples = samples.spread(max(_HELD_VALUES // largest, 4))
    wanted, starts, shifts = defaultdict(list), defaultdict(list), {}

    def note(node: Node, value: Any) -> Any:
        if node in layers:
            wanted[node].append(layers[node].channel_means(value))
        elif node.op != "call_function":
            starts[node].append(value)
        return value

    def shift(node: Node, values: list[Any]) -> list[Any]:
        if layer := layers.get(node):
            misses = torch.stack(wanted[node]) - torch.stack([layer.channel_means(value) for value in values])
            # As much of the mean as chance does not explain.
            mean, chance = misses.mean(0), misses.var(0) / len(misses)
            shifts[node] = (mean * (1 - chance / mean**2).clamp(min=0)).nan_to_num(0, 0, 0)
            for value in values:
                value += layer.along_channels(shifts[node])
        for index, value in enumerate(values if node in recipe.scheme.scale_of else ()):
            values[index] = recipe.rounded(node, value)
        return values

    reference = Runner(recipe.module)
    for sample in track(samples, "Correcting biases"):
        reference(sample, note)
    recipe.runner().abreast(starts, shift)
    return replace(recipe, shifts=shifts)

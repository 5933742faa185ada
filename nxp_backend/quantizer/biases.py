"""Tunes all the biases together, by gradient descent on the error in the outputs.

Matching each layer's mean instead is led by the places that a ReLU hides. In a deep network those shifts feed on each
other, and can shrink the outputs by a quarter.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ..fx.runner import Runner
from ..progress import track
from .gradients import goal_values, goals, power_of_goals, traceable, traceable_runner
from .layers import Layer
from .recipe import Recipe
from .subsets import Subset

_MOST_PASSES, _MOST_ROUNDS, _BATCH = 256, 4, 4
_RATE = 0.006  # of the step that a layer's result is rounded to
_WARM_UP = 5


@torch.enable_grad()
def tuned(recipe: Recipe, samples: Subset) -> Recipe:
    power = power_of_goals(recipe.module, samples)
    if not recipe.layers or not power:
        return recipe
    layers = {layer.node: layer for layer in recipe.layers}
    steps = {node: _step(layer, recipe) for node, layer in layers.items()}
    moves = {node: torch.zeros_like(recipe.constants[layer.bias], requires_grad=True) for node, layer in layers.items()}
    got: dict[Node, torch.Tensor] = {}

    def observe(node: Node, value: Any) -> Any:
        if node in layers:
            value = value + layers[node].along_channels(moves[node] * steps[node])
        if node in recipe.scheme.scale_of:  # the gradient passes as if nothing were rounded
            value = _Rounding.apply(value, recipe, node)
        if node in power:
            got[node] = value
        return value

    reference = goal_values(Runner(recipe.module), goals(recipe.module))
    runner = traceable_runner(recipe.module, recipe.quantized_constants())
    order = samples.rounds(_MOST_ROUNDS)[:_MOST_PASSES]
    optimizer = torch.optim.Adam(moves.values(), betas=(0.9, 0.99), foreach=True)
    for number, position in enumerate(track(order, "Tuning biases"), start=1):
        sample = list(map(traceable, samples[position]))
        with torch.random.fork_rng(devices=[]):
            expected = reference(sample)
        runner.differentiably(sample, observe)
        errors = [
            (got[goal] - expected[goal]).nan_to_num(0, 0, 0).flatten() / each**0.5 for goal, each in power.items()
        ]
        try:
            torch.cat(errors).norm().backward()  # not squared, so that no one sample decides
        except RuntimeError:  # a CPU operator has no derivative
            return recipe
        if number % _BATCH == 0:
            optimizer.param_groups[0]["lr"] = _RATE * min(number / _BATCH / _WARM_UP, 1 - number / len(order))
            optimizer.step()
            optimizer.zero_grad()
    shifts = {node: move.detach().nan_to_num(0) * steps[node] for node, move in moves.items()}
    return replace(recipe, shifts={node: recipe.shifts.get(node, 0) + shift for node, shift in shifts.items()})


def _step(layer: Layer, recipe: Recipe) -> torch.Tensor:
    stored = layer.node if layer.node in recipe.scheme.scale_of else next(iter(layer.node.users))
    return recipe.encoding(stored).scale / recipe.gains.get(stored, torch.ones(1)).flatten()


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, value: torch.Tensor, recipe: Recipe, tensor: Node) -> torch.Tensor:
        return recipe.rounded(tensor, value)

    @staticmethod
    def backward(_: Any, *gradients: Any) -> Any:
        return *gradients, None, None

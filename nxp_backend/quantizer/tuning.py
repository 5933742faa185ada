"""Tunes every layer's biases together, by gradient descent on the error in the outputs.

Rounding noise does not only scatter the outputs. A network takes it for texture, and that moves them one way. Matching
each layer's mean is no cure: it is led by the places that a ReLU hides, and in a deep network those shifts feed on each
other and shrink the outputs.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ..errors import DataError
from ..fx.nodes import example
from ..fx.runner import Runner
from ..progress import track
from .gradients import Values, derivatives, goal_values, power_of_goals, traceable, traceable_runner
from .layers import Layer
from .recipe import Recipe
from .subsets import Subset
from .work import affordable

_PASSES_PER_SAMPLE, _FEWEST_PASSES, _MOST_PASSES = 8, 32, 1024
# A noisy model is worth a longer wait: 128 passes gain EfficientNet-B0 about 1 dB.
_NOISY_DB, _NOISY_PASSES, _NOISY_WORK = 22, 128, 5e11
_BATCH, _WARM_UP = 4, 5
_RATE = 0.005  # of the step that a layer's result is rounded to; three times that loses 0.6 dB on MobileNetV3-Small


@torch.enable_grad()
def tuned(recipe: Recipe, samples: Subset, sqnr_db: float = 0) -> Recipe:
    """`sqnr_db` is about what the recipe has."""
    wanted = min(_PASSES_PER_SAMPLE * len(samples), _MOST_PASSES)
    count = affordable(recipe.module, wanted)
    if sqnr_db < _NOISY_DB:
        count = max(count, affordable(recipe.module, min(wanted, _NOISY_PASSES), _NOISY_WORK))
    if not recipe.layers or count < _FEWEST_PASSES or not (power := power_of_goals(recipe.module, samples)):
        return recipe
    units = {layer.node: layer.along_channels(_RATE * _steps(layer, recipe)) for layer in recipe.layers}
    turns = {node: torch.zeros_like(unit, requires_grad=True) for node, unit in units.items()}
    rounded, got = set(filter(recipe.scheme.rounds, recipe.scheme.group_of)), Values()

    def observe(node: Node, value: Any) -> Any:
        if node in turns:
            value = value + turns[node] * units[node]
        if node in rounded:
            value = _Rounding.apply(value, recipe, node)
        if node in power:
            got[node] = value
        return value

    exact, runner = Runner(recipe.module), traceable_runner(recipe.module, recipe.quantized_constants())
    reference, passes = goal_values(exact, power), samples.repeated(count)
    optimizer = torch.optim.Adam(turns.values(), betas=(0.9, 0.99), foreach=True)
    for number, sample in enumerate(track(passes, "Tuning biases"), start=1):
        if passes.indices[number - 1] == passes.indices[0]:  # or state would run on further than it ever did
            exact.reset()
            runner.reset()
        try:
            with torch.random.fork_rng(devices=[]):  # a model that draws random numbers draws the same ones twice
                expected = reference(sample)
            runner.differentiably(list(map(traceable, sample)), observe)
        except DataError:  # after rounding, an index may be out of range
            continue
        errors = [(got[goal] - expected[goal]).nan_to_num(0, 0, 0).flatten() / power[goal] ** 0.5 for goal in power]
        found = derivatives([torch.cat(errors).norm()], [*turns.values()])  # not squared, so that no one sample decides
        if found is None:
            return recipe
        for turn, gradient in zip(turns.values(), found):
            if gradient is not None:  # a root of a value that rounded to zero has none, and Adam would keep that
                turn.grad = gradient.nan_to_num(0, 0, 0) + (0 if turn.grad is None else turn.grad)
        if number % _BATCH == 0:
            optimizer.param_groups[0]["lr"] = min(number / _BATCH / _WARM_UP, 1 - number / len(passes))
            optimizer.step()
            optimizer.zero_grad()
    shifts = {node: recipe.shifts.get(node, 0) + (turns[node].detach() * units[node]).flatten() for node in turns}
    return replace(recipe, shifts=shifts)


def _steps(layer: Layer, recipe: Recipe) -> torch.Tensor:
    """That each channel of its result is rounded to."""
    stored = layer.node if layer.node in recipe.scheme.group_of else next(iter(layer.node.users))
    gains = recipe.gains.get(stored, torch.ones(1)).flatten()
    return (recipe.encoding(stored).scale / gains).expand(example(layer.bias).numel())


class _Rounding(torch.autograd.Function):
    """The gradient passes as if nothing were rounded."""

    @staticmethod
    def forward(_: Any, value: torch.Tensor, recipe: Recipe, tensor: Node) -> torch.Tensor:
        return recipe.rounded(tensor, value)

    @staticmethod
    def backward(_: Any, *gradients: Any) -> Any:
        return *gradients, None, None

"""Tunes every layer's biases and weight scales together, by gradient descent on the error in the outputs.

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
_WORK = 1e11
# A noisy model is worth a longer wait: 128 passes gain EfficientNet-B0 1.1 dB, and three times as many gain no more.
_NOISY_DB, _NOISY_PASSES, _NOISY_WORK = 22, 128, 5e11
_BATCH, _WARM_UP = 4, 5
_BIAS_RATE = 0.005  # of the step that a layer's result is rounded to
_SCALE_RATE = 1.5e-4


@torch.enable_grad()
def tuned(recipe: Recipe, samples: Subset, sqnr_db: float = 0) -> Recipe:
    """`sqnr_db` is about what the recipe has."""
    wanted = min(_PASSES_PER_SAMPLE * len(samples), _MOST_PASSES)
    count = affordable(recipe.module, wanted, _WORK)
    if sqnr_db < _NOISY_DB:
        count = max(count, affordable(recipe.module, min(wanted, _NOISY_PASSES), _NOISY_WORK))
    if not recipe.layers or count < _FEWEST_PASSES or not (power := power_of_goals(recipe.module, samples)):
        return recipe
    knobs = {layer.node: _Knobs(layer, recipe) for layer in recipe.layers}
    rounded, got = set(filter(recipe.scheme.rounds, recipe.scheme.group_of)), Values()

    def observe(node: Node, value: Any) -> Any:
        if node in knobs:
            value = knobs[node](value)
        if node in rounded:
            value = _Rounding.apply(value, recipe, node)
        if node in power:
            got[node] = value
        return value

    exact, runner = Runner(recipe.module), traceable_runner(recipe.module, recipe.quantized_constants())
    reference = goal_values(exact, power)
    passes = samples.repeated(count)
    optimizer = torch.optim.Adam([each.turns for each in knobs.values()], betas=(0.9, 0.99), foreach=True)
    for number, sample in enumerate(track(passes, "Tuning biases and scales"), start=1):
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
        settings = [setting for each in knobs.values() for setting in each.settings]
        found = derivatives([torch.cat(errors).norm()], settings)  # not squared, so that no one sample decides
        if found is None:
            return recipe
        for each, *gradients in zip(knobs.values(), found[::2], found[1::2]):
            each.note(*gradients)
        if number % _BATCH == 0:
            optimizer.param_groups[0]["lr"] = min(number / _BATCH / _WARM_UP, 1 - number / len(passes))
            optimizer.step()
            for each in knobs.values():
                each.renew()
    return _with_knobs(recipe, list(knobs.values()))


class _Knobs:
    """A shift and a stretch for each channel of a layer's result. Weights with one scale in all cannot stretch."""

    def __init__(self, layer: Layer, recipe: Recipe) -> None:
        self.layer, self.stretches = layer, recipe.scheme.weights[layer.weight] is not None
        stored = layer.node if layer.node in recipe.scheme.group_of else next(iter(layer.node.users))
        self.steps = recipe.encoding(stored).scale / recipe.gains.get(stored, torch.ones(1)).flatten()
        self.turns = torch.zeros(2, example(layer.bias).numel())
        self.renew()

    def renew(self) -> None:
        self.turns.grad = torch.zeros_like(self.turns)
        self.shift = self.turns[0] * (_BIAS_RATE * self.steps)
        self.stretch = 1 + self.turns[1] * (_SCALE_RATE * self.stretches)
        self.settings = [self.layer.along_channels(each).requires_grad_() for each in (self.shift, self.stretch)]

    def note(self, *gradients: torch.Tensor | None) -> None:
        """A root of a value that rounded to zero has no derivative, and the optimizer would keep that for good."""
        if gradients[0] is not None:
            self.turns.grad += torch.stack(gradients).flatten(1).nan_to_num_(0, 0, 0)  # type: ignore[arg-type, operator]

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        return self.settings[0].addcmul(value, self.settings[1])


@torch.no_grad()
def _with_knobs(recipe: Recipe, knobs: list[_Knobs]) -> Recipe:
    weights, biases, shifts = dict(recipe.weights), recipe.biases(), {}
    for each in knobs:
        layer, rounded = each.layer, weights[each.layer.weight]
        shifts[layer.node] = biases[layer.bias] * each.stretch + each.shift - recipe.constants[layer.bias]
        if each.stretches:
            weights[layer.weight] = replace(rounded, scales=rounded.scales * each.stretch.view(rounded.scales.shape))
    return replace(recipe, weights=weights, shifts=shifts)


class _Rounding(torch.autograd.Function):
    """The gradient passes as if nothing were rounded."""

    @staticmethod
    def forward(_: Any, value: torch.Tensor, recipe: Recipe, tensor: Node) -> torch.Tensor:
        return recipe.rounded(tensor, value)

    @staticmethod
    def backward(_: Any, *gradients: Any) -> Any:
        return *gradients, None, None

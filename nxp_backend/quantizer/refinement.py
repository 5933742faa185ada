"""What `effort="accurate"` adds. No step helps every model, so each must show that it does on samples held back."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..fx.runner import Runner
from ..progress import track
from ..targets import Target
from .biases import corrected
from .diagnosis import Noise, in_step
from .equalization import equalized
from .gradients import goal_values, goals
from .layers import find_layers
from .recipe import Recipe
from .rounding import compensated
from .subsets import Subset

FEWEST_SAMPLES = 6
_MOST_FITTED, _MOST_HELD_BACK = 128, 16
# Room for unseen data costs a little on data like the calibration's, and is worth that much.
_ROOM_DB = 1.0


def refined(
    recipe: Recipe, target: Target, calibration: Subset, widen: Callable[[Recipe, Subset], Recipe] | None
) -> tuple[Recipe, Subset]:
    """The best recipe, and the samples that it was judged on."""
    fit, held_back = calibration.split(min(max(len(calibration) // 5, 2), _MOST_HELD_BACK))
    fit = fit.spread(_MOST_FITTED)
    recipe = replace(recipe, layers=find_layers(recipe.scheme, recipe.constants))
    steps = (
        (lambda best: equalized(best, target, calibration, fit), _ROOM_DB),
        (lambda best: compensated(best, fit), 0),
        *[(lambda best: widen(best, fit), math.inf)] * bool(widen),
        (lambda best: corrected(best, fit), 0),
    )
    score = _decibels(recipe, held_back)
    for step, allowance in steps:
        candidate = step(recipe)
        if (reached := _decibels(candidate, held_back)) + allowance > score:
            recipe, score = candidate, reached
    return recipe, held_back


def _decibels(recipe: Recipe, samples: Subset) -> float:
    """The mean over the goals."""
    wanted = goals(recipe.module)
    noises = {goal: Noise() for goal in wanted}
    models = goal_values(Runner(recipe.module), wanted), goal_values(recipe.runner(), wanted, recipe.observe)
    for expected, got in in_step(track(samples, "Checking on held-back samples"), *models):
        for goal, noise in noises.items():
            noise.add(expected[goal], got[goal])
    return sum(noise.decibels for noise in noises.values()) / max(len(noises), 1)

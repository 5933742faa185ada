"""The samples that the slow steps are fitted to, and those that judge them."""

import torch
from torch.fx import GraphModule

from ..errors import DataError
from ..fx.runner import Runner, run_seeded
from ..progress import track
from .gradients import error_power, goal_values, goals
from .recipe import Recipe
from .subsets import Subset
from .work import affordable

FEWEST_SAMPLES = 6
_MOST_FITTED, _MOST_HELD_BACK = 128, 16
_TRYING = 8e9  # work; it covers every copy for a small model


def split(recipe: Recipe, data: Subset) -> tuple[Subset, Subset]:
    """The samples to fit to, with augmented copies if the model can take those, and the held-back ones."""
    fit, held_back = data.split(min(max(len(data) // 5, 2), _MOST_HELD_BACK))
    varied = fit.augmented().spread(_MOST_FITTED)
    return varied if varied.has_copies and _runs_on(recipe, varied) else fit.spread(_MOST_FITTED), held_back


def _runs_on(recipe: Recipe, samples: Subset) -> bool:
    """Made-up samples can break what a model takes for granted, such as that some pixel is bright."""
    run = goal_values(Runner(recipe.module), goals(recipe.module))
    try:
        return all(
            value.isfinite().all()
            for sample in track(
                samples.spread(affordable(recipe.module, len(samples), _TRYING)), "Trying augmented copies"
            )
            for value in run(sample).values()
        )
    except DataError:
        return False


class Closeness:
    """The mean over the goals of how small their errors are, in dB. Only its differences mean anything."""

    def __init__(self, module: GraphModule, samples: Subset) -> None:
        self._goals, self._samples = goals(module), samples.spread(affordable(module, len(samples)))
        exact = goal_values(Runner(module), self._goals)
        self._expected = [run_seeded(number, exact, sample) for number, sample in enumerate(self._samples)]

    def __call__(self, recipe: Recipe) -> float:
        rounded = goal_values(recipe.runner(), self._goals, recipe.observe)
        noises = torch.zeros(len(self._goals), dtype=torch.float64)
        for number, sample in enumerate(track(self._samples, "Checking on held-back samples")):
            got = run_seeded(number, rounded, sample)
            noises += torch.tensor([error_power(self._expected[number][goal], got[goal]) for goal in self._goals])
        return -10 * float(noises.clamp(1e-30, 1e30).log10().sum()) / max(len(self._goals), 1)

"""The samples that the slow steps are fitted to, and those that judge them."""

import torch
from torch.fx import GraphModule

from ..fx.runner import Runner, run_seeded
from ..progress import track
from .gradients import error_power, goal_values, goals
from .recipe import Recipe
from .subsets import Subset
from .work import affordable

FEWEST_SAMPLES = 6
_MOST_FITTED, _MOST_HELD_BACK = 128, 16


def held_back_count(data: Subset) -> int:
    return min(max(len(data) // 5, 2), _MOST_HELD_BACK)


def split(data: Subset) -> tuple[Subset, Subset]:
    """The samples to fit to, and the held-back ones."""
    fit, held_back = data.split(held_back_count(data))
    return fit.spread(_MOST_FITTED), held_back


class Closeness:
    """Of a recipe to the float graph: the mean of the goals' SQNRs.

    It averages the size of each sample's error, and not its square, so that no one sample decides.
    """

    def __init__(self, module: GraphModule, samples: Subset) -> None:
        self._samples = samples.spread(affordable(module, len(samples)))
        exact = goal_values(Runner(module), goals(module))
        self._expected = [run_seeded(number, exact, sample) for number, sample in enumerate(self._samples)]
        self._powers = {goal: _variation([each[goal] for each in self._expected]) for goal in self._expected[0]}

    def __call__(self, recipe: Recipe) -> float:
        rounded = goal_values(recipe.runner(), self._powers, recipe.observe)
        noises = torch.zeros(len(self._powers), dtype=torch.float64)
        for number, sample in enumerate(track(self._samples, "Checking on held-back samples")):
            expected, got = self._expected[number], run_seeded(number, rounded, sample)
            noises += torch.tensor(
                [error_power(expected[goal], got[goal]) / each for goal, each in self._powers.items()],
                dtype=torch.float64,
            ).sqrt()
        return -20 * float((noises / len(self._samples)).clamp(1e-15, 1e150).log10().sum()) / max(len(noises), 1)


def _variation(values: list[torch.Tensor]) -> float:
    """From sample to sample, or a model whose outputs have offsets would seem good enough to stop early."""
    if len({value.shape for value in values}) > 1:
        return 1e-30
    return max(float(torch.stack(values).nan_to_num(0, 0, 0).double().var(0).sum()), 1e-30)

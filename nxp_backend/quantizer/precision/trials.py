"""Tries a set of repairs on some of the calibration data, with rounding simulated in PyTorch."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from ...fx.constants import Constants
from ...fx.nodes import float_reason
from ...fx.runner import Runner, seeded
from ..calibration import calibrate
from ..pipeline import Job
from ..ranges import Range
from ..recipe import plain
from ..scheme import plan
from ..subsets import Subset
from ..work import affordable
from .int16 import as_noted
from .repairs import Repair
from .rewriting import repaired

_WORK_PER_TRIAL = 2.4e10
_GLANCE = 1 / 8  # of that work, where only a very large gain would be taken
_FEWEST_SAMPLES, _MOST_SAMPLES = 12, 128


class Score(NamedTuple):
    """Of the worst output."""

    against_goal: float
    sqnr_db: float  # for indices, about what the scores behind them have


Judge = Callable[[Sequence[list[Any]], Sequence[list[Any]]], Score]


def trial_samples(job: Job, is_a_glance: bool) -> Subset:
    """A stream's start, or samples from all over."""
    data = job.calibration.data
    if data.is_stream:
        return data.spread(max(affordable(job.module, len(data), _WORK_PER_TRIAL), _FEWEST_SAMPLES))
    count = affordable(job.module, _MOST_SAMPLES, _WORK_PER_TRIAL * (_GLANCE if is_a_glance else 1))
    return data.spread(max(count, affordable(job.module, _FEWEST_SAMPLES)))


class Trials:
    """The slow steps are not run again. What a repair does not touch keeps its equalization scales and weights."""

    def __init__(self, job: Job, samples: Subset, judge: Judge) -> None:
        self.job, self.samples, self._judge = job, samples, judge
        self._expected = self._run(Runner(job.module), None)
        self._constants = job.recipe.quantized_constants()
        self._ranges: dict[Hashable, Range] = {}
        self._scores: dict[frozenset[Repair], Score] = {}

    def __len__(self) -> int:
        return len(self._scores)

    def __call__(self, repairs: Sequence[Repair]) -> Score:
        if (key := frozenset(repairs)) not in self._scores:
            self._scores[key] = self._judge(self._expected, self._results(repairs))
        return self._scores[key]

    def _results(self, repairs: Sequence[Repair]) -> list[list[Any]]:
        job, before = self.job, self.job.recipe
        module, twins, added = repaired(job.module, repairs)
        constants = Constants(module)
        ranges = {twins[node]: span for node, span in job.calibration.likely_ranges.items() if node in twins}
        if unseen := {node for node, key in added.items() if key not in self._ranges}:
            seen = calibrate(module, self.samples, only=unseen).likely_ranges
            self._ranges |= {added[node]: seen[node] for node in unseen}
        ranges |= {node: self._ranges[key] for node, key in added.items()}
        rescaling = {twins[node] for node in before.scheme.rescaled_averages if node in twins}
        recipe = as_noted(plain(module, constants, plan(module, job.target, constants, rescaling), ranges), job.target)
        touched = {node for repair in repairs for node in repair.nodes}
        groups = {before.scheme.group_of.get(n) for node in touched for n in (node, *before.scheme.operands[node])}
        kept = {
            twins[node]: node for node, group in before.scheme.group_of.items() if node in twins and group not in groups
        }
        stored = recipe.quantized_constants()
        for node, value in self._constants.items():
            if node in twins and not any(map(float_reason, twins[node].users)):
                stored[twins[node]] = value

        def observe(node: Node, value: Any) -> Any:
            if node not in recipe.scheme.group_of:
                return value
            return before.rounded(kept[node], value) if node in kept else recipe.rounded(node, value)

        return self._run(Runner(module, constants=stored), observe)

    def _run(self, runner: Runner, observe: Any) -> list[list[Any]]:
        with seeded(0):
            return [runner(sample, observe) for sample in self.samples]

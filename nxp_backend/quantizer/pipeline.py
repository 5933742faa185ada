"""Post-training quantization, as a list of steps. Any of them can be left out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch.fx import GraphModule

from ..errors import require_choice
from ..frontend.normalize import settled
from ..fx.constants import Constants
from ..fx.runner import seeded
from ..partitioner.options import KeepOnCpu
from ..targets import Target
from .averages import averages_to_rescale
from .calibration import Calibration, calibrate, without_glitches
from .clipping import clipped
from .equalization.step import equalized
from .guards import fall_back_to_float
from .held_back import FEWEST_SAMPLES, Closeness, held_back_count, split
from .layers import find_layers
from .options import Options
from .precision.bargains import Bargain, find_bargain
from .precision.int16 import as_noted, mixed
from .recipe import Recipe, plain
from .rounding import compensated
from .scheme import plan
from .streams.class_token import focus_on_class_token
from .streams.heavy_rows import shrink_rows
from .streams.rotation import rotate_streams
from .subsets import Subset
from .tuning import tuned
from .wide_norms import even_out_norms

# The held-back samples cannot show what a step gains on data beyond their ranges, and a dozen of them misjudge it by
# up to 1 dB. But the fewer the samples, the less a step can be trusted, and with a handful it has to win clearly.
_ALLOWANCE_DB, _DOUBT_DB = 1.5, 6.0
_NOISY_DB, _LEAST_GAIN_DB = 20.0, 0.5  # for int16 that nobody asked for
_GOOD_DB = 36.0  # rounding the outputs alone leaves little more, so the later steps stop here


class Job:
    """One normalized float graph on its way to a recipe. The first steps edit the graph, and the rest the recipe."""

    def __init__(
        self, module: GraphModule, data: Subset, target: Target, options: Options, far: tuple[int, ...]
    ) -> None:
        self.module, self.constants, self.target, self.options = module, Constants(module), target, options
        self.calibration: Calibration = calibrate(module, data, far)
        self.bargains = list[tuple[Bargain, float]]()  # with the dB that it gained
        self.held_back: Subset | None = None  # set once a step is fitted to the other samples

    @cached_property
    def recipe(self) -> Recipe:
        rescaling = averages_to_rescale(self.target, self.constants, self.calibration.ranges)
        scheme = plan(self.module, self.target, self.constants, rescaling)
        return plain(self.module, self.constants, scheme, self.calibration.likely_ranges)

    @cached_property
    def fit(self) -> Subset:
        """The samples that the slow steps are fitted to."""
        fit, self.held_back = split(self.calibration.data)
        self.recipe = replace(self.recipe, layers=find_layers(self.recipe.scheme, self.constants))
        return fit

    @cached_property
    def closeness_db(self) -> Callable[[Recipe], float]:
        assert self.held_back
        return lru_cache(3)(Closeness(self.module, self.held_back))

    @property
    def allowance_db(self) -> float:
        return _ALLOWANCE_DB - _DOUBT_DB / held_back_count(self.calibration.data)

    def attempt(
        self, step: Callable[[Recipe, Subset], Recipe], allowance_db: float = 0, good_db: float = _GOOD_DB
    ) -> None:
        """No slow step helps every model, so it is kept only if it loses less than that on the held-back samples."""
        if not _is_accurate(self.options, self.calibration.data) or not self.recipe.scheme.operators:
            return
        fit, before = self.fit, self.closeness_db(self.recipe)
        if before < good_db and self.closeness_db(candidate := step(self.recipe, fit)) + allowance_db > before:
            self.recipe = candidate


def _is_accurate(options: Options, data: Subset) -> bool:
    return options.effort == "accurate" and len(data) >= FEWEST_SAMPLES


def drop_glitches(job: Job) -> None:
    job.calibration = without_glitches(job.calibration)


def split_norms(job: Job) -> None:
    if even_out_norms(job.module, job.constants, job.calibration.ranges):
        job.calibration = calibrate(job.module, job.calibration.data, job.calibration.far)


def guard(job: Job) -> None:
    fall_back_to_float(job.module, job.constants, job.calibration.ranges)


def equalize(job: Job) -> None:
    job.attempt(lambda recipe, fit: equalized(recipe, fit, job.target, job.calibration), job.allowance_db, math.inf)


def round_weights(job: Job) -> None:
    job.attempt(compensated)


def clip(job: Job) -> None:
    job.attempt(clipped)


def widen(job: Job) -> None:
    job.recipe = as_noted(job.recipe, job.target, job.options.int8_io)
    if job.options.activations == "mixed":
        samples = job.fit if job.held_back else job.calibration.data
        job.recipe = mixed(job.recipe, samples, job.target, job.options.int8_io)
    elif job.options.activations == "auto" and job.held_back and (before := job.closeness_db(job.recipe)) < _NOISY_DB:
        bargain = find_bargain(job.recipe, job.fit, job.target, job.options.int8_io)
        if bargain and (gain_db := job.closeness_db(bargain.recipe) - before) > _LEAST_GAIN_DB:
            job.recipe, job.bargains = bargain.recipe, [(bargain, gain_db)]


def tune(job: Job) -> None:
    job.attempt(lambda recipe, fit: tuned(recipe, fit, job.closeness_db(recipe)), max(job.allowance_db, 0))


# These need whole norms, so they run before the graph is taken apart into what the target has.
EARLY_STEPS = (rotate_streams, shrink_rows, focus_on_class_token)
STEPS = (drop_glitches, split_norms, guard, equalize, round_weights, clip, widen, tune)


def run_steps(module: GraphModule, data: Subset, target: Target, keep: KeepOnCpu, options: Options) -> Job:
    """`module` must be simplified."""
    for name in options.leave_out:
        require_choice("A step in leave_out", name, *(step.__name__ for step in (*EARLY_STEPS, *STEPS)))
    with seeded(0):
        if rotate_streams.__name__ not in options.leave_out:
            module = rotate_streams(module, data, keep, _is_accurate(options, data))
        if shrink_rows.__name__ not in options.leave_out:
            module = shrink_rows(module, data, keep)
        if focus_on_class_token.__name__ not in options.leave_out:
            module = focus_on_class_token(module, keep)
    return _run(STEPS, settled(module, target, keep), data, target, options, ())


def run_again(job: Job, module: GraphModule) -> Job:
    """For a repaired copy of the job's graph, in which the first steps have done their work."""
    steps = STEPS[STEPS.index(guard) + 1 :]
    return _run(steps, module, job.calibration.data, job.target, job.options, job.calibration.far)


def _run(steps: Sequence[Callable[[Job], None]], *given: Any) -> Job:
    with seeded(0), torch.inference_mode(False):
        job = Job(*given)
        for step in steps:
            if step.__name__ not in job.options.leave_out:
                step(job)
    return job

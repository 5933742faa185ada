"""Chooses the repairs: the cheap ones if they gain much, and then the cheapest others that reach the goal.

Two faults can hide each other, so that neither repair gains anything alone. The search therefore starts from enough
repairs, and takes away those that turn out not to be needed.
"""

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...progress import step
from ..layers import multiply_adds
from ..pipeline import Job
from .repairs import Action, Repair, find_repairs, total_cycles
from .trials import Judge, Score, Trials, trial_samples

# Silero's voice detector agrees with its float self on 83% of new frames at 19 dB, and on 99% at 31 dB.
_NOISY_DB, _ENOUGH_DB = 25.0, 33.0
# A model that is whole on the NPU gives that up only for more.
_NOISY_WHOLE_DB, _MUCH_DB, _MUCH_WHOLE_DB = 20.0, 5.0, 10.0
_MARGIN_DB = 1.5  # for the difference between a trial and the file
_CHEAP_SHARE, _CHEAP_CYCLES = 0.1, 30_000  # a tenth of a call, or about a tenth of a millisecond
_MOST_TRIALS = 60
_FEW_REPAIRS, _FEW_REGIONS = 40, 12  # among more, a quick search looks only at the model's two ends
_QUICK_MULTIPLY_ADDS = 2e6  # in a larger model, trials would take longer than all else at effort="fast"
_LEAST_ON_NPU = 0.25  # of its multiply-adds; below that, refusing the model is the better answer


class Chosen(NamedTuple):
    repair: Repair
    gain_db: float  # over all the others without it


def is_worth_searching(job: Job, score: Score, is_whole: bool) -> bool:
    return _misses_goal(job, score) or _is_noisy(job, score, is_whole)


def _misses_goal(job: Job, score: Score) -> bool:
    return job.options.min_sqnr_db is not None and score.against_goal < job.options.min_sqnr_db


def _is_noisy(job: Job, score: Score, is_whole: bool) -> bool:
    if job.options.activations == "int8" or score.sqnr_db >= (_NOISY_WHOLE_DB if is_whole else _NOISY_DB):
        return False
    is_small = sum(map(multiply_adds, job.recipe.scheme.operators)) <= _QUICK_MULTIPLY_ADDS
    return job.options.effort == "accurate" or is_small or _misses_goal(job, score)


def choose(job: Job, judge: Judge, measured: Score, is_whole: bool) -> list[Chosen]:
    """`measured` is the score of the file without these repairs."""
    with step("Choosing precision"):
        trials = Trials(job, trial_samples(job, is_whole and not _misses_goal(job, measured)), judge)
        if trials([]).sqnr_db > measured.sqnr_db + _MUCH_DB and trials.samples.is_stream:  # it goes wrong only later
            trials = Trials(job, job.calibration.data, judge)
        repairs = find_repairs(job.recipe, job.target, trials.samples, job.options.activations != "int8")
        repairs = [repair for repair in repairs if _is_allowed(repair, job)]
        goal = -math.inf
        if job.options.min_sqnr_db is not None and _misses_goal(job, measured):
            optimism = max(trials([]).against_goal - measured.against_goal, 0)
            goal, is_whole = job.options.min_sqnr_db + _MARGIN_DB + min(optimism, _MUCH_DB), False
        spends = _is_noisy(job, measured, is_whole)
        needed: list[Repair] = []
        # Where the cheap repairs reach the goal, a set that only just does so would be a poor start.
        if goal > -math.inf and not (spends and trials(_cheap(repairs, [], job)).against_goal >= goal):
            needed = _to_reach(goal, repairs if job.options.effort == "accurate" else _few(repairs), trials)
            if not needed:
                return []
        if spends:
            needed = _with_cheap_ones(needed, repairs, goal, trials, _MUCH_WHOLE_DB if is_whole else _MUCH_DB)
        whole = trials(needed).sqnr_db
        if len(needed) > _FEW_REPAIRS:  # too many to try each
            return [Chosen(repair, (whole - trials([]).sqnr_db) / len(needed)) for repair in needed]
        return [Chosen(repair, whole - trials([r for r in needed if r is not repair]).sqnr_db) for repair in needed]


def _is_allowed(repair: Repair, job: Job) -> bool:
    if job.options.int8_io and repair.is_at_an_end:
        return repair.action is Action.INT16
    # Between layers, equalization has evened out the channels already, and at no cost.
    return repair.is_at_an_end or not job.held_back or repair.action not in (Action.INPUT, Action.OUTPUT)


def _few(repairs: Sequence[Repair]) -> list[Repair]:
    regions = [repair for repair in repairs if repair.is_region]  # an unrolled recurrence is one, among many layers
    kept = repairs if len(repairs) <= _FEW_REPAIRS else regions if len(regions) <= _FEW_REGIONS else ()
    return [repair for repair in repairs if repair.is_at_an_end or repair in kept]


def _to_reach(goal: float, repairs: Sequence[Repair], trials: Trials) -> list[Repair]:
    """Nothing, if they cannot reach it."""
    operators = trials.job.recipe.scheme.operators

    def leaves_enough(chosen: Sequence[Repair]) -> bool:
        moved = {node for repair in chosen if repair.action is Action.LAYER for node in repair.nodes}
        return sum(map(multiply_adds, moved)) <= (1 - _LEAST_ON_NPU) * sum(map(multiply_adds, operators))

    def suffice(chosen: Sequence[Repair]) -> bool:
        return trials(chosen).against_goal >= goal

    if not suffice(repairs):
        return []
    count = bisect_left(range(len(repairs)), True, lo=1, key=lambda count: suffice(repairs[:count]))
    chosen = _pruned(repairs[:count], suffice, trials)
    return chosen if leaves_enough(chosen) else []


def _cheap(repairs: Sequence[Repair], needed: Sequence[Repair], job: Job) -> list[Repair]:
    """The needed repairs, and those that add little to them. A spectrum is always worth its cost."""
    base = [repair for repair in repairs if repair in needed or repair.action is Action.SPECTRUM]
    limit = max(_CHEAP_SHARE * (total_cycles(job.recipe, job.target) + sum(r.cycles for r in base)), _CHEAP_CYCLES)
    cheap = _few([repair for repair in repairs if repair.action is not Action.LAYER and repair.cycles <= limit])
    return [repair for repair in repairs if repair in base or repair in cheap]


def _with_cheap_ones(
    needed: list[Repair], repairs: Sequence[Repair], goal: float, trials: Trials, least_gain_db: float
) -> list[Repair]:
    together = _cheap(repairs, needed, trials.job)
    before, after = trials(needed), trials(together)
    is_enough = bool(needed) or goal == -math.inf
    if after.against_goal < goal or (is_enough and after.sqnr_db < before.sqnr_db + least_gain_db):
        return needed
    least = Score(max(goal, min(before.against_goal, after.against_goal)), min(after.sqnr_db - _MARGIN_DB, _ENOUGH_DB))
    return _pruned(together, lambda chosen: bool(chosen) and all(map(operator.ge, trials(chosen), least)), trials)


def _pruned(repairs: Sequence[Repair], suffice: Callable[[Sequence[Repair]], bool], trials: Trials) -> list[Repair]:
    """Drops what it can, the dearest first, by halves."""
    kept, pending, limit = list(repairs), [list(repairs)], len(trials) + _MOST_TRIALS
    while pending and len(trials) < limit:
        part = pending.pop()
        if suffice(without := [repair for repair in kept if repair not in part]):
            kept = without
        elif len(part) > 1:
            pending += part[: len(part) // 2], part[len(part) // 2 :]
    return kept

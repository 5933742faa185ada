"""The two measures of an output: SQNR for quantities, and agreement for indices and truth values.

Each array has the samples along its first axis. docs/accuracy.md says in words what these compute.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

MOST_DECIBELS = 99.0
_LARGEST_SHARE = 0.02  # of the samples, and at least one: they count as no more than twice the next largest
_FEWEST_FOR_TYPICAL = 4
_UNLIKE = 16  # untrained columns vary alike, and chance does not part them by this much
_LARGEST_BIAS = 8  # untrained layers give less, and a quantity with a real offset mostly more
FLOAT_NOISE = 1e-12  # as a share of a value's power: float32's own rounding varies this much
# Each slice of a short axis may be a quantity of its own. A long axis holds features, of which a trained model leaves
# a few unused, so there it takes this share of them to make a part.
_MOST_ALONE, _SMALLEST_PART = 64, 1 / 16
# A slice rests if three quarters of it are this near one end of its range, like the score of a rare class. Its size
# then only shows what the samples happened to hold, so such slices are judged together, if they are this share of
# their axis.
_RESTING, _SMALLEST_RESTING_PART = 1 / 16, 0.1
# Of 24 spoken digits, Whisper's decoder gives the float model's words for 23, 21 and 13 when the rows that vary have
# 7.4, 3.9 and 0.5 dB. So 4 dB there stands for the threshold. Ignoring the input gives 0 dB.
_LIVELY_CREDIT_DB = 6.0
_QUIET = 0.1  # of the power; the median row of Whisper's encoder has a thirtieth, on one second of speech


class Figure(NamedTuple):
    value: float
    part: str = ""  # the slice that gave it, unless the output as a whole did


def decibels(signal: float, noise: float) -> float:
    ratio = signal / noise if noise else math.inf
    return max(-MOST_DECIBELS, min(10 * math.log10(ratio or math.ulp(0)), MOST_DECIBELS))


def sqnr(expected: np.ndarray, errors: np.ndarray, indices: list[np.ndarray], limits: Sequence[float] = ()) -> Figure:
    """How much `expected` varies from sample to sample, over the power of `errors`, where that is worst.

    The errors may be those of only some samples. `indices` names the slices of each axis. `limits` are where a
    sigmoid or the like saturates: a slice that stays there is right, however little of its variation is left.
    """
    signal, noise = _signal(expected), np.square(errors, dtype=np.float64)
    whole = Figure(decibels(_typical(_per_sample(signal)).item(), _typical(_per_sample(noise)).item()))
    parts = (
        part
        for axis, names in enumerate(indices, start=1)
        if len(names) > 1
        for part in _parts(
            _by_slice(expected, axis), _by_slice(signal, axis), _by_slice(noise, axis), axis - 1, names, limits
        )
    )
    return min([whole, *parts])


def is_mostly_padding(expected: np.ndarray) -> bool:
    """Whether most rows of a long sequence hardly vary beside the liveliest, as when a second of speech is padded."""
    rows = _signal(expected).sum((0, -1)).ravel()
    return len(rows) > _MOST_ALONE and bool(np.median(rows) < _QUIET * np.sort(rows)[-_largest(len(rows)) :].mean())


def padded_sqnr(expected: np.ndarray, errors: np.ndarray) -> Figure:
    """For features that are mostly padding, where the signal is how the rows differ, which the next network reads.

    That alone would pass a model that ignores its input. So the rows are also weighed by how much they vary.
    """
    signal, noise = _signal(expected), np.square(errors, dtype=np.float64)
    weights = signal.sum((0, -1), keepdims=True)
    between = np.square(expected - expected.reshape(-1, expected.shape[-1]).mean(0))
    whole, lively = (
        decibels(*(_typical(_per_sample(power)).item() for power in pair))
        for pair in ((between, noise), (weights * signal, weights * noise))
    )
    return min(Figure(whole), Figure(lively + _LIVELY_CREDIT_DB, "the rows that vary most"))


def is_flat(expected: np.ndarray, errors: np.ndarray, min_sqnr_db: float) -> bool:
    """Whether the output is mostly a small offset, like an untrained layer's bias, and that much of it is right."""
    power, noise = (_per_sample(np.square(each)).mean() for each in (expected, errors))
    varying = _per_sample(np.square(expected - expected.mean(0))).mean()
    is_offset = varying < power / 2 and np.abs(expected).max() <= _LARGEST_BIAS
    spreads = expected.std(0)
    is_even = (
        len(expected) < _FEWEST_FOR_TYPICAL or spreads.size > _MOST_ALONE or spreads.max() <= _UNLIKE * spreads.min()
    )
    return bool(is_offset and is_even) and decibels(power, noise) >= min_sqnr_db


def _signal(expected: np.ndarray) -> np.ndarray:
    """The power about each value's own mean. Where nothing varies, the offset is all that there is to get right."""
    power = np.square(expected, dtype=np.float64)
    distance = _per_sample(np.abs(expected - np.median(expected, 0)))
    usual = expected[np.argsort(distance, kind="stable")[: len(expected) - _largest(len(expected))]]
    varying = np.square(expected - usual.mean(0, np.float64)) * (len(expected) / max(len(expected) - 1, 1))
    varies = varying.max(0) > FLOAT_NOISE * power.max(0)
    varying *= varies
    return varying if varying.sum() > FLOAT_NOISE * power.sum() else power


def _largest(count: int) -> int:
    return math.ceil(_LARGEST_SHARE * count) if count >= _FEWEST_FOR_TYPICAL else 0


def _typical(powers: np.ndarray) -> np.ndarray:
    """A winsorized mean over the samples, so that no one of them decides it."""
    return np.minimum(powers, 2 * np.sort(powers, 0)[-1 - _largest(len(powers))]).mean(0)


def _per_sample(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).sum(1)


def _by_slice(values: np.ndarray, axis: int) -> np.ndarray:
    """As [sample, slice, the rest]."""
    return np.moveaxis(values, axis, 1).reshape(len(values), values.shape[axis], -1)


def _parts(
    expected: np.ndarray, signal: np.ndarray, noise: np.ndarray, axis: int, names: np.ndarray, limits: Sequence[float]
) -> Iterator[Figure]:
    """The worst slice along one axis, and the resting ones together."""
    low, lower, upper, high = np.quantile(expected, [0, 0.25, 0.75, 1], (0, 2))
    rests = np.minimum(upper - low, high - lower) <= _RESTING * (high - low)
    for limit in limits:
        rests |= np.minimum(abs(lower - limit), abs(upper - limit)) <= _RESTING
    signals, noises, squares = signal.sum(2), noise.sum(2), np.square(signal).sum((0, 2))

    def figures(signals: np.ndarray, noises: np.ndarray, squares: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = 10 * np.log10(_typical(signals) / _typical(noises))
            # A ratio of two powers of n values each is uncertain by 8.7 / sqrt(n) dB. A few large values count as few.
            values = np.minimum(3 * np.square(signals.sum(0)) / squares, len(noise) * noise[0].size)
            spread = 8.7 / np.sqrt(values) * _luck(len(names))
        return np.where(_typical(signals) > 0, np.maximum(ratio + spread, -MOST_DECIBELS), np.inf)

    each = np.where(rests, np.inf, figures(signals, noises, squares))
    worst = np.argsort(each, kind="stable")[int(_SMALLEST_PART * len(each)) * (len(each) > _MOST_ALONE)]
    yield Figure(float(each[worst]), f"index {names[worst]} of axis {axis}")
    if not limits and rests.mean() >= _SMALLEST_RESTING_PART:
        together = figures(signals[:, rests].sum(1), noises[:, rests].sum(1), squares[rests].sum())
        yield Figure(float(together), f"the sparse slices of axis {axis}, from index {names[rests][0]}")


def _luck(slices: int) -> float:
    """In deviations, how far below the others the worst of so many equally good slices would come by chance."""
    return math.sqrt(2 * math.log(slices if slices <= _MOST_ALONE else 1 / _SMALLEST_PART))


def agreement(expected: np.ndarray, got: np.ndarray, indices: list[np.ndarray]) -> Figure:
    """The share of equal values. Neither one common value nor the other slices can make up for the rest."""
    if _is_top_k(expected):
        found = (expected[..., None] == got[..., None, :]).any(-1)
        return min(Figure(float(found.mean())), Figure(float((expected == got)[..., 0].mean()), "the first place"))
    same, (values, counts) = expected == got, np.unique(expected, return_counts=True)
    figures, rare = [Figure(float(same.mean()))], expected != values[counts.argmax()]
    if 0 < rare.mean() < 0.5:
        kept = min((same[rare].sum() + 1) / rare.sum(), 1)  # one is forgiven, since there may be only one
        figures.append(Figure(float(kept + same[~rare].mean()) / 2, "its rare values and its commonest, equally"))
    for axis, names in enumerate(indices, start=1):
        if len(names) > 1:
            shares = _by_slice(same, axis).mean((0, 2)) + _luck(len(names)) / 2 / math.sqrt(same.size / len(names))
            figures.append(Figure(float(shares.min()), f"index {names[shares.argmin()]} of axis {axis - 1}"))
    return min(figures)


def _is_top_k(indices: np.ndarray) -> bool:
    """Rows that pick a few of many. Near ties swap places in them, which changes no answer."""
    is_short = indices.ndim > 1 and 1 < indices.shape[-1] <= min(int(indices.max()), _MOST_ALONE)
    return is_short and bool(np.diff(np.sort(indices)).all())

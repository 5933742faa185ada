"""Collects a compiled model's outputs beside the float model's, sample by sample, and measures them."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..errors import ValidationError
from ..frontend.outliers import far_samples
from .fidelity import MIN_SQNR_DB, OutputFidelity
from .measures import FLOAT_NOISE, Figure, agreement, is_flat, is_mostly_padding, padded_sqnr, sqnr

_MOST_VALUES = 1 << 15  # kept of each output in each sample; the worst error is that of all its values
_LARGEST = 1e30  # stands for an infinite error, so that sums stay numbers
# Where the result of a sigmoid, softmax or tanh saturates, by its fixed step.
_LIMITS: dict[float | None, tuple[int, ...]] = {2.0**-8: (0, 1), 2.0**-7: (-1, 1), 2.0**-15: (-1, 0, 1)}
# Integers that often differ, but by little beside their spread, are a quantity such as a pixel. Classes jump.
_OFTEN, _FEWEST_MISSES, _LITTLE = 0.1, 4, 1 / 8
_FEWEST_NOISE_VALUES, _MOST_DEVIATIONS, _MOST_KURTOSIS = 128, 6, 6  # white noise stays within these; a normal's is 3
NOISE_SAMPLES = 8  # enough to tell
_DIED_OUT = 1e-5  # the last feature maps of an untrained YOLO11n are below 1e-6

Arrays = Sequence[np.ndarray]


class Comparison:
    """Of one output. `step` is its quantization scale. One that has none is measured in 255ths of its range.

    It `is_features` if a norm makes it, as in an encoder: its rows are then for another network to read.
    """

    def __init__(self, name: str, step: float | None, is_features: bool = False) -> None:
        self._name, self._step, self._is_features = name, step, is_features
        self._indices: list[np.ndarray] = []
        self._kept: tuple[np.ndarray, ...] = ()
        self._shape: tuple[int, ...] | None = None
        self._expected: dict[int, np.ndarray] = {}
        self._got: dict[int, np.ndarray] = {}
        self._held_back: dict[int, np.ndarray] = {}
        self._misshapen: set[int] = set()
        self._worst: dict[int, float] = {}
        self._same_peak: dict[int, bool] = {}

    def add(
        self, expected: np.ndarray, got: np.ndarray, number: int | None = None, held_back: np.ndarray | None = None
    ) -> None:
        """`held_back` is what the model gives for this sample without having been calibrated on it."""
        number = len(self._worst) if number is None else number
        if expected.shape != got.shape and not (expected.ndim == got.ndim and expected.dtype.kind == got.dtype.kind):
            raise ValidationError(
                f"Output {self._name} has shape {list(got.shape)}, and the reference gives {list(expected.shape)}."
            )
        worst = float(np.abs(_errors(expected, got)).max(initial=0))
        self._worst[number] = worst if worst < _LARGEST else math.inf
        if expected.shape != got.shape:
            self._misshapen.add(number)
        elif is_vector(expected):
            self._same_peak[number] = bool(expected.argmax() == got.argmax())
        if self._shape is None and expected.size:
            self._shape, self._indices = expected.shape, _thinned(expected.shape)
            self._kept = np.ix_(*self._indices) if expected.size > _MOST_VALUES else ()
        for kept, array in (self._expected, expected), (self._got, got), (self._held_back, held_back):
            if array is not None and self._shape is not None:
                kept[number] = _fitted(array, self._shape)[self._kept].copy()

    @property
    def peak(self) -> float:
        """The typical sample's largest magnitude, or 0 for integers."""
        floats = [each[np.isfinite(each)] for each in self._expected.values() if each.dtype.kind == "f"]
        return float(np.median([np.abs(each).max(initial=0) for each in floats] or [0]))

    def result(self, far: Collection[int] = (), on_noise: bool = False) -> OutputFidelity:
        """The `far` samples can be the worst, but do not count towards the typical one."""
        worst = max(self._worst, key=self._worst.__getitem__)
        # A near tie can change the size of an output, and shift all that follows. That counts only if it is the rule.
        skipped = {*far, *self._misshapen} if 2 * len(self._misshapen) < len(self._worst) else far
        numbers = [number for number in self._expected if number not in skipped]
        if not numbers:  # it is always empty
            return OutputFidelity(self._name, len(self._worst), agreement=float(not self._worst[worst]))
        expected = np.stack([self._expected[number] for number in numbers])
        is_real = expected.dtype.kind in "fc"
        finite = np.nan_to_num(_real(expected), posinf=0, neginf=0)
        errors = _errors(expected, np.stack([self._got[number] for number in numbers]))
        misses = np.abs(errors[errors != 0])
        is_near = len(misses) > max(_OFTEN * errors.size, _FEWEST_MISSES) and np.median(misses) < _LITTLE * finite.std()
        is_quantity = is_real or is_near

        def figure(results: dict[int, np.ndarray]) -> Figure | None:
            rows = [row for row, number in enumerate(numbers) if number in results]
            if not rows:
                return None
            got = np.stack([results[numbers[row]] for row in rows])
            if not is_quantity:
                return agreement(expected[rows], got, self._indices)
            if self._is_features and is_mostly_padding(finite):
                return padded_sqnr(finite, _errors(expected[rows], got))
            return sqnr(finite, _errors(expected[rows], got), self._indices, _LIMITS.get(self._step, ()))

        typical, unseen = figure(self._got), figure(self._held_back)
        assert typical
        peaks = [same for number, same in self._same_peak.items() if number not in far]
        step = (self._step or float(finite.max(initial=0) - finite.min(initial=0)) / 255 or 1) if is_real else 1
        return OutputFidelity(
            self._name,
            len(numbers),
            sqnr_db=typical.value if is_quantity else None,
            agreement=(float(np.mean(peaks)) if peaks else None) if is_quantity else typical.value,
            worst_part=typical.part,
            held_back=unseen.value if unseen else None,
            held_back_samples=len(self._held_back.keys() - far),
            worst_sample=worst,
            worst_error=self._worst[worst],
            worst_steps=self._worst[worst] / step,
            far_samples=tuple(far),
            is_dry_run=on_noise and is_real and is_flat(finite, errors, MIN_SQNR_DB),
        )


def compare(comparisons: Sequence[Comparison], calls: Iterable[tuple[Arrays, Arrays, Arrays]]) -> list[OutputFidelity]:
    """Each call is its inputs, the reference's outputs and the compiled model's."""
    peaks, first = [], list[Arrays]()
    for inputs, expected, got in calls:
        first += [inputs][: NOISE_SAMPLES - len(first)]
        add_all(comparisons, expected, got)
        peaks.append([np.abs(x).max(initial=0, where=np.isfinite(x)) for x in map(_real, inputs)])
    far = far_samples(np.array(peaks))
    return results(comparisons, far, is_white_noise(first))


def results(comparisons: Sequence[Comparison], far: Collection[int], on_noise: bool) -> list[OutputFidelity]:
    """In a deep untrained network the values die out, until an output is float rounding beside the others."""
    least = FLOAT_NOISE**0.5 * max(comparison.peak for comparison in comparisons)
    least = least if on_noise else min(least, _DIED_OUT)
    found = [comparison.result(far, on_noise) for comparison in comparisons]
    return [replace(each, is_dry_run=True) if 0 < c.peak < least else each for each, c in zip(found, comparisons)]


def add_all(comparisons: Sequence[Comparison], expected: Arrays, got: Arrays) -> None:
    if len(expected) != len(got):
        raise ValidationError(f"The reference has {len(expected)} outputs, and the compiled model {len(got)}.")
    for comparison, want, have in zip(comparisons, expected, got):
        comparison.add(want, have)


def is_white_noise(samples: Sequence[Arrays]) -> bool:
    """As from `torch.randn` or `torch.rand`: no value is far out, or foretells its neighbours or the next sample."""
    x = np.stack([_real(max(inputs, key=np.size)).squeeze() for inputs in samples])
    if x[0].size < _FEWEST_NOISE_VALUES or not np.isfinite(x).all() or not x.std():
        return False
    x = (x - x.mean()) / x.std()
    products = (x * np.roll(x, 1, axis) for axis in range(x.ndim) if x.shape[axis] > 1)
    correlation = max(np.abs(product.reshape(len(x), -1).mean(1)).max() for product in products)
    return bool(np.mean(np.square(x * x)) < _MOST_KURTOSIS and correlation < _MOST_DEVIATIONS * x[0].size ** -0.5)


def is_vector(array: np.ndarray) -> bool:
    """Such as a classifier's scores."""
    return array.size > 1 and array.size in array.shape


def _real(array: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(array) if array.dtype.kind == "c" else array, np.float64)


def _errors(expected: np.ndarray, got: np.ndarray) -> np.ndarray:
    """An infinity or NaN is right only where the reference has the same."""
    if expected.shape != got.shape:
        return np.full(1, _LARGEST)
    with np.errstate(invalid="ignore"):
        errors = _real(np.subtract(got, expected, dtype=np.result_type(expected, np.float64)))
    if np.isfinite(errors).all():
        return errors
    same = (expected == got) | (np.isnan(expected) & np.isnan(got))
    return np.where(same, 0, np.nan_to_num(errors, nan=_LARGEST, posinf=_LARGEST, neginf=_LARGEST))


def _fitted(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cut or padded with zeros, for an output whose size depends on the data."""
    if array.shape == shape:
        return array
    return np.pad(array, [(0, size) for size in shape])[tuple(map(slice, shape))]


def _thinned(shape: tuple[int, ...]) -> list[np.ndarray]:
    """The indices to keep along each axis. The longest axes give way first, and at random, lest a pattern be missed."""
    sizes, generator = list(shape), np.random.default_rng(0)
    while math.prod(sizes) > _MOST_VALUES:
        sizes[sizes.index(max(sizes))] = max(sizes) * 7 // 8
    return [np.sort(generator.permutation(size)[:kept]) for size, kept in zip(shape, sizes)]

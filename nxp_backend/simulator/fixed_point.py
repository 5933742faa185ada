"""TFLite's fixed-point arithmetic.

The formulas take int32 NumPy arrays, or the vectors that kernels are built from, which answer to the same operators.
So the evaluator and the compiled kernels share one statement of the arithmetic. Qn means n integer bits and a sign.
"""

import math
from functools import singledispatch
from typing import Any, NamedTuple, Self, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

Integers = Any
INT32_MAX = (1 << 31) - 1


def round_half_away(x: Any) -> Any:
    """C's `round`."""
    whole = np.trunc(x)
    return whole + np.trunc(2 * (x - whole))


def clamp(x: Integers, low: Integers, high: Integers) -> Integers:
    return np.minimum(np.maximum(x, low), high)


@singledispatch
def high_multiply(a: Integers, b: Integers) -> Integers:
    """a * b / 2**31, with ties rounded up."""
    return ((np.asarray(a, np.int64) * b + (1 << 30)) >> 31).astype(np.int32)


@singledispatch
def leading_zeros(x: Integers) -> Integers:
    return 32 - np.frexp(x)[1].astype(np.int32)


def rounding_shift(x: Integers, bits: Integers) -> Integers:
    """x / 2**bits, with ties rounded away from zero."""
    mask = (1 << bits) - 1
    return (x >> bits) + ((x & mask) + (x >> 31) > mask >> 1)


def saturating_shift(x: Integers, bits: int) -> Integers:
    """x * 2**bits, kept within int32."""
    limit = INT32_MAX >> bits
    return np.where(x > limit, INT32_MAX, np.maximum(x, -limit - 1) << bits)


class Multiplier(NamedTuple):
    """A real factor, or one for each channel: mantissa * 2**(left - right - 31)."""

    mantissa: Integers
    left: Integers
    right: Integers

    @classmethod
    def of(cls, real: SupportsFloat) -> Self:
        fraction, shift = math.frexp(min(max(float(real), -(2.0**30)), 2.0**30))
        mantissa = int(math.copysign(abs(fraction) * (1 << 31) + 0.5, fraction))
        if mantissa == 1 << 31:
            mantissa, shift = mantissa // 2, shift + 1
        return cls.shifted(mantissa, shift) if shift >= -31 else cls(0, 0, 0)

    @classmethod
    def of_each(cls, reals: ArrayLike) -> Self:
        fraction, shift = np.frexp(np.minimum(reals, 2.0**30))
        mantissa = np.floor(fraction * (1 << 31) + 0.5)
        carry = mantissa == 1 << 31
        mantissa, shift = np.where(carry, 1 << 30, mantissa), shift + carry
        return cls(
            *(np.array([mantissa, np.maximum(shift, 0), np.maximum(-shift, 0)]) * (shift >= -31)).astype(np.int32)
        )

    @classmethod
    def shifted(cls, mantissa: int, shift: int) -> Self:
        return cls(mantissa, min(max(shift, 0), 31), min(max(-shift, 0), 31))

    @property
    def shift(self) -> Integers:
        return self.left - self.right

    def __call__(self, x: Integers) -> Integers:
        """Rounds twice, as TFLite Micro does. An int64 gets a 16-bit mantissa instead, and one rounding."""
        if x.dtype != np.int64:
            return rounding_shift(high_multiply(x << self.left, self.mantissa), self.right)
        short = np.minimum(((self.mantissa >> 15) + 1) >> 1, 0x7FFF)
        return (((x * short >> np.maximum(14 - self.shift, 0)) + 1) >> 1).astype(np.int32)


class Output(NamedTuple):
    """From an accumulator to an output: rescale, move to the zero point, and apply the fused activation."""

    multiplier: Multiplier
    zero_point: Integers
    low: Integers
    high: Integers

    def __call__(self, accumulator: Integers) -> Integers:
        return clamp(self.multiplier(accumulator) + self.zero_point, self.low, self.high)


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * (1 << 31 - integer_bits))


def exp_of_negative(x: np.ndarray, integer_bits: int) -> np.ndarray:
    """Q0 of exp(x) for x <= 0: a series around -1/8 for x modulo 1/4, times a constant for each higher bit."""
    quarter = 1 << 29 - integer_bits
    fraction = (x & quarter - 1) - quarter
    t = (fraction << integer_bits) + _fixed(1 / 8)
    square = high_multiply(t, t)
    higher = rounding_shift(high_multiply(square, square), 2) + high_multiply(square, t)
    series = t + rounding_shift(high_multiply(higher, _fixed(1 / 3)) + square, 1)
    centre = _fixed(math.exp(-1 / 8))
    result = centre + high_multiply(series, centre)
    for bit in range(integer_bits + 2):
        factor = _fixed(math.exp(-(2.0**bit) / 4))
        result = np.where((fraction - x) & quarter << bit, high_multiply(result, factor), result)
    return np.where(x == 0, INT32_MAX, result)


def two_over_one_plus(x: Integers) -> Integers:
    """Q2 of 2 / (1 + x) for Q0 x >= 0, by three Newton-Raphson steps."""
    half = (x >> 1) + (1 << 30)
    estimate = _fixed(48 / 17, 2) + high_multiply(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        error = _fixed(1, 2) - high_multiply(half, estimate)
        estimate = estimate + saturating_shift(high_multiply(estimate, error), 2)
    return estimate


def one_over_one_plus(x: Integers) -> Integers:
    """Q0 of 1 / (1 + x) for Q0 x >= 0."""
    return saturating_shift(two_over_one_plus(x), 1)


def inverse_root(x: np.ndarray) -> np.ndarray:
    """2**20 / sqrt(x) for 1 < x < 2**16, by five Newton-Raphson steps."""
    pairs = (leading_zeros(x) - 1) // 2 - 1
    half = rounding_shift(x << 2 * pairs >> 1, 1)
    estimate = np.full_like(x, _fixed(1, 3))
    for _ in range(5):
        cube = saturating_shift(high_multiply(high_multiply(estimate, estimate), estimate), 6)
        estimate = saturating_shift(high_multiply(estimate, _fixed(1.5, 3)) - high_multiply(half, cube), 3)
    estimate = high_multiply(estimate, _fixed(math.sqrt(0.5))) << np.maximum(pairs - 11, 0)
    return high_multiply(1 << 20 - np.maximum(11 - pairs, 0), estimate)

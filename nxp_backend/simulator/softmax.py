"""Softmax: a table gives each value's weight from its distance below the row's largest, and a formula divides."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from ..ir import Node
from . import fixed_point as fp
from .fixed_point import Integers, Multiplier, clamp, high_multiply, leading_zeros, round_half_away, rounding_shift

f32 = np.float32


def weight_table(node: Node) -> np.ndarray:
    x = node.inputs[0]
    return _weights(x.q.scale * float(f32(node["beta"])), x.q.bits)


@lru_cache(64)
def _weights(scale: float, bits: int) -> np.ndarray:
    differences = -np.arange(1 << bits, dtype=np.int32)
    if bits == 16:
        exponentials = _interpolated(lambda x: np.exp(x.astype(np.float64)).astype(f32), -10, 0)
        return exponentials[clamp(Multiplier.of(scale / (10 / 65535))(differences), -65535, 0) + 65535]
    fraction, shift = math.frexp(min(scale * (1 << 26), fp.INT32_MAX))
    multiplier = Multiplier.shifted(Multiplier.of(fraction).mantissa, shift)
    within = differences >= -math.floor(31 * 2.0 ** (26 - multiplier.shift))
    return fp.exp_of_negative(multiplier(differences * within), 5) * within


@cache
def reciprocal_table() -> np.ndarray:
    """For int16: 2**15 / (1 + i / 2**16) at index i."""
    return _interpolated(lambda x: 1 / (1 + x), 0, 1)


def _interpolated(function: Callable[[np.ndarray], np.ndarray], start: int, stop: int) -> np.ndarray:
    """All 65,536 values that TFLite interpolates from 513 samples, which it biases to halve the error midway."""
    step = f32((stop - start) / 512)
    at = start + np.arange(513, dtype=f32) * step
    exact, midway = function(at) * 32768, round_half_away(function(at[:-1] + step / 2) * 32768)
    samples = round_half_away(exact)
    samples[:-1] -= round_half_away((round_half_away((exact[1:] + samples[:-1]) / 2) - midway) / 2)
    samples = np.minimum(samples, 32767).astype(np.int32)
    return (samples[:-1, None] + ((np.diff(samples)[:, None] * np.arange(128, dtype=np.int32) + 64) >> 7)).ravel()


def summand(weight: Integers, bits: int) -> Integers:
    return rounding_shift(weight, 12) if bits == 8 else weight


def divider(total: Integers, bits: int, reciprocals: Integers) -> Callable[[Integers], Integers]:
    """From the int64 sum of a row's summands, the function that turns its weights into outputs."""
    total = np.minimum(total, fp.INT32_MAX).astype(np.int32)
    headroom = leading_zeros(total)
    if bits == 8:
        reciprocal, shift = fp.one_over_one_plus((total << headroom) & fp.INT32_MAX), 35 - headroom
        # TFLite Micro aborts on a shift above 31. Every share is then under half a step.
        reciprocal, shift = np.where(shift > 31, 0, reciprocal), np.minimum(shift, 31)
        return lambda weight: np.minimum(rounding_shift(high_multiply(weight, reciprocal), shift) - 128, 127)
    index = (((total << np.maximum(headroom - 1, 0)) >> 13) + 1 >> 1) - 65536
    reciprocal, shift = reciprocals[clamp(index, 0, 65535)], clamp(30 - headroom, 0, 30)
    return lambda weight: np.minimum((weight * reciprocal >> shift) + 1 >> 1, 32767)

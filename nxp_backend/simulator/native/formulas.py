"""What the generic kernels are filled in with. Each is a tuple of arguments, whose methods build code.

A formula is called with the operands of `elementwise`. A fold gives `slide` a start, a step and a finish.
"""

from typing import Any, NamedTuple

import numpy as np

from .. import arithmetic
from ..fixed_point import Integers, Output, clamp, rounding_shift
from .kernels import ChannelOutputs, Place
from .language import Table, Word


class Copy(NamedTuple):
    def __call__(self, x: Any) -> Any:
        return x


class Offset(NamedTuple):
    """Adds a constant, and wraps."""

    amount: Integers

    def __call__(self, x: Any) -> Any:
        return x + self.amount.astype(x.dtype)


class Lookup(NamedTuple):
    """In int32 entries, by the bits of an input."""

    table: Word

    def __call__(self, x: Any) -> Any:
        return Table(self.table, np.int32)[x.view(f"u{x.dtype.itemsize}")]


class LookupAtLeast(NamedTuple):
    lookup: Lookup
    least: Integers

    def __call__(self, x: Any) -> Any:
        with x.kernel.when(x < self.least):
            x.kernel.leave(1)
        return self.lookup(x)


class LookupBytes(NamedTuple):
    """In 256 bytes, with AVX-512 VBMI, which picks from 128 at a time."""

    table: Word

    def __call__(self, x: Any) -> Any:
        a, b, c, d = (Table(self.table, np.int8).vector(start, 64) for start in range(0, 256, 64))
        low, high = (
            x.kernel.intrinsic("x86.avx512.vpermi2var.qi.512", np.int8, 64, p, x, q) for p, q in [(a, b), (c, d)]
        )
        return np.where(x < 0, high, low)


class QuantizeFloats(NamedTuple):
    scale_bits: Integers
    zero_point: Integers
    low: Integers
    high: Integers

    def __call__(self, x: Any) -> Any:
        return arithmetic.quantize_floats(x, self.scale_bits.view(np.float32), self.zero_point, self.low, self.high)


class Blend(NamedTuple):
    bits: Integers

    def __call__(self, a: Any, a_weight: Any, b: Any, b_weight: Any) -> Any:
        return rounding_shift(a * a_weight + b * b_weight, self.bits)


class Largest(NamedTuple):
    low: Integers
    high: Integers

    def start(self, place: Place) -> Any:
        return self.low

    def step(self, place: Place, state: Any, x: Any, tap: Any) -> Any:
        return np.maximum(state, x)

    def finish(self, place: Place, state: Any) -> Any:
        return np.minimum(state, self.high.astype(state.dtype))


class Smallest(Largest):
    def start(self, place: Place) -> Any:
        return self.high

    def step(self, place: Place, state: Any, x: Any, tap: Any) -> Any:
        return np.minimum(state, x)


class FirstLargest(NamedTuple):
    """The largest of value * 2**32 - position gives both."""

    def start(self, place: Place) -> Any:
        return -(1 << 63)

    def step(self, place: Place, state: Any, x: Any, tap: Any) -> Any:
        return np.maximum(state, (x.astype(np.int64) << 32) - tap)

    def finish(self, place: Place, state: Any) -> Any:
        return -state & 0xFFFFFFFF


class Total(NamedTuple):
    bias: Integers
    output: Output

    def start(self, place: Place) -> Any:
        return self.bias

    def step(self, place: Place, state: Any, x: Any, tap: Any) -> Any:
        return state + x

    def finish(self, place: Place, state: Any) -> Any:
        return self.output(state)


class Average(NamedTuple):
    counts: Word  # For each row.
    low: Integers
    high: Integers

    def start(self, place: Place) -> Any:
        return 0

    def step(self, place: Place, state: Any, x: Any, tap: Any) -> Any:
        return state + x

    def finish(self, place: Place, state: Any) -> Any:
        return clamp(arithmetic.rounded_mean(state, Table(self.counts, np.int32)[place.row]), self.low, self.high)


def _multiply_add(state: Any, x: Any, weight: Any) -> Any:
    """`weight` is an int16 with zeros above it, so that the second product of each pair is nothing."""
    if state.dtype == np.int32:
        return state.kernel.dot_pairs(state, x.astype(np.int32), weight.spread(x.lanes))
    return state + x.astype(np.int32) * (weight << 16 >> 16)


class Depthwise(NamedTuple):
    weights: Word  # By vector of channels, tap and lane.
    outputs: ChannelOutputs

    def start(self, place: Place) -> Any:
        return self.outputs.bias(place.channel, place.lanes, place.accumulator)

    def step(self, place: Place, state: Any, x: Any, tap: Any) -> Any:
        index = place.channel * place.patches.taps + tap * place.lanes
        return _multiply_add(state, x, Table(self.weights, np.int32).vector(index, place.lanes))

    def finish(self, place: Place, state: Any) -> Any:
        return self.outputs.at(place.channel, place.lanes)(state)


class MatrixProduct(NamedTuple):
    """The taps are the rows of the right matrix."""

    left: Word  # Dense int16, less the zero point.
    right_zero: Integers
    output: Output

    def start(self, place: Place) -> Any:
        return 0

    def step(self, place: Place, state: Any, x: Any, tap: Any) -> Any:
        factor = Table(self.left, np.uint16)[place.row * place.patches.taps + tap]
        return _multiply_add(state, x - self.right_zero, factor.astype(np.int32))

    def finish(self, place: Place, state: Any) -> Any:
        return self.output(state)

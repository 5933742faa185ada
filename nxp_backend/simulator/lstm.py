"""UNIDIRECTIONAL_SEQUENCE_LSTM, as TFLite Micro computes it. LiteRT's integer kernel gives other results."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ..ir import Tensor
from ..tflite.calls import Kept
from .fixed_point import Multiplier, Output, clamp
from .tables import logistic_int16, tanh_int16

Array = np.ndarray
_INT16 = -32768, 32767
_GATE_SCALE, _UNIT_SCALE = 2.0**-12, 2.0**-15  # before a gate's function, and after it


@cache
def _table(function: Any, power: int) -> Array:
    """For each int16 at a scale of 2**power, in the order of the bit patterns."""
    thirds, shift = 3 * np.arange(1 << 16).astype(np.int16).astype(np.int64), power + 12
    steps = thirds << shift if shift >= 0 else (thirds + (1 << -shift - 1)) >> -shift
    return function(steps).astype(np.int16).astype(np.int32)


class _Products:
    """One input's share of the four gates, side by side: input, forget, cell and output."""

    def __init__(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> None:
        self._x, self._weights = (
            x,
            np.concatenate([w.values for w in weights]).T.astype("f8" if x.quantization else "f4"),
        )
        self._bias = np.concatenate([bias.values for bias in biases]) if biases else 0
        if x.quantization:
            scales = np.float32(x.q.scale) * np.repeat([w.q.scale for w in weights], len(weights[0].values)).astype(
                "f4"
            )
            self._output = Output(Multiplier.of_each(scales.astype("f8") / _GATE_SCALE), 0, *_INT16)

    def __call__(self, x: Array) -> Array:
        if not self._x.quantization:
            return x @ self._weights + self._bias
        sums = (np.subtract(x, self._x.zero, dtype=np.float64) @ self._weights).astype(np.int64) + self._bias
        return self._output(sums.astype(f"i{4 * self._x.dtype.itemsize}"))


class Lstm:
    def __init__(self, kept: Kept) -> None:
        x, *constants, self._hidden, self._cell = map(kept.tensors.__getitem__, kept.inputs)
        self._from_input = _Products(x, constants[:4], constants[8:])
        self._from_state = _Products(self._hidden, constants[4:8])
        options = kept.table.builtinOptions
        self._time_axis, self._limit = (
            int(not options.timeMajor),
            options.cellClip if options.cellClip > 0 else math.inf,
        )
        self._step = self._float_step
        if x.quantization:
            scale, q = self._cell.q.scale, self._hidden.q
            self._step, self._cell_tanh = self._integer_step, _table(tanh_int16, round(math.log2(scale)))
            self._kept, self._added = (
                Output(Multiplier.of(f), 0, *_INT16) for f in (_UNIT_SCALE, _UNIT_SCALE**2 / scale)
            )
            self._shown = Output(Multiplier.of(_UNIT_SCALE**2 / q.scale), q.zero_point, *q.limits)
            top = int(min(self._limit / scale, _INT16[1]))
            self._limits = (-top, top) if options.cellClip > 0 else _INT16

    @np.errstate(all="ignore")
    def __call__(self, x: Array, hidden: Array, cell: Array) -> tuple[Array, Array, Array]:
        """The output, and the two states after it."""
        outputs, cell = [], cell.reshape(hidden.shape)
        for gates in np.moveaxis(self._from_input(x), self._time_axis, 0):
            hidden, cell = self._step((gates + self._from_state(hidden)).reshape(len(hidden), 4, -1), cell)
            outputs.append(hidden)
        return np.stack(outputs, self._time_axis).astype(x.dtype), hidden, cell

    def _integer_step(self, gates: Array, cell: Array) -> tuple[Array, Array]:
        gates = clamp(gates, *_INT16)
        admitted, retained, _, shown = _table(logistic_int16, -12)[gates].swapaxes(0, 1)
        added = self._added(admitted * _table(tanh_int16, -12)[gates[:, 2]])
        cell = clamp(self._kept(retained * cell) + added, *self._limits)
        return self._shown(self._cell_tanh[cell] * shown), cell

    def _float_step(self, gates: Array, cell: Array) -> tuple[Array, Array]:
        admitted, retained, _, shown = (1 / (1 + np.exp(-gates))).swapaxes(0, 1)
        cell = clamp(retained * cell + admitted * np.tanh(gates[:, 2]), -self._limit, self._limit)
        return np.tanh(cell) * shown, cell

"""Lowers any function of one int8 tensor, known only by its 256 results.

Each candidate is built on the 256 inputs and simulated, so its error is measured and not assumed.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ..errors import UnsupportedError
from ..ir import Builder, Op, Quantization, Tensor
from ..simulator import Evaluator
from .lowering import Lowering
from .ramps import sum_of_ramps
from .values import Value
from .weights import scale_channels

UNIT_INTERVAL = Quantization.of(1 / 256, -128)
SIGNED_UNIT_INTERVAL = Quantization.of(1 / 128, 0)
MOST_STEPS = 2
WIDE_UNIT_INTERVAL = Quantization.of(2**-15, bits=16)
MOST_WIDE_STEPS = 32  # the int16 kernels interpolate in tables of their own

Function = Callable[[np.ndarray], np.ndarray]
Candidate = Callable[[Builder, Tensor], Tensor]


def look_up(b: Lowering, x: Value, function: Function) -> Value:
    """The cheapest candidate within one step of `function`, or else the closest within `MOST_STEPS`."""
    if b.trial:
        return x
    wanted = b.wanted
    inputs = np.linspace(*x.q.limits, 256).astype(x.q.dtype)
    real = x.q.dequantize(inputs)
    results = function(real).astype(np.float64)
    defined = ~np.isnan(results)
    if not defined.any():
        raise UnsupportedError("it gives NaN for every input")
    results = np.interp(real, real[defined], np.clip(results[defined], *wanted.dequantize(wanted.limits)))
    expected = wanted.quantize(results).astype(int)
    errors, (near, most) = {}, (1, MOST_STEPS) if x.q.bits == 8 else (MOST_WIDE_STEPS // 2, MOST_WIDE_STEPS)
    b.allowed_steps = max(b.allowed_steps, 1 if x.q.bits == 8 else most)  # in int16, only some inputs are tried
    for candidate in _candidates(x.q, real, results, wanted):
        probe = Builder(b.target.refusal)
        try:
            graph = probe.finish(probe.requantize(candidate(probe, probe.input(inputs.shape, x.q)), wanted))
            error = np.abs(Evaluator(graph).run(inputs)[0] - expected)[defined].max()
            if error <= near:
                return x.holding(candidate(b, x.tensor))
            errors[candidate] = error
        except UnsupportedError:
            continue
    if not errors:
        raise UnsupportedError(f"{b.target.name} has no int{x.q.bits} operator that comes near it")
    best = min(errors, key=errors.__getitem__)
    if errors[best] > most:
        raise UnsupportedError(f"the closest form on {b.target.name} is {errors[best]} steps off, above {most}")
    b.allowed_steps = max(b.allowed_steps, int(errors[best]))
    return x.holding(best(b, x.tensor))


def _candidates(
    source: Quantization, real: np.ndarray, results: np.ndarray, wanted: Quantization
) -> Iterator[Candidate]:
    """Cheapest first. `results` is the function at `real`, within what `wanted` can hold."""

    def single(op: Op, quantization: Quantization = wanted, **options: float) -> Candidate:
        return lambda b, x: b.emit(op, x, quantization=quantization, **options)

    def gated(logit: Candidate) -> Candidate:
        return lambda b, x: b.emit(Op.MUL, x, single(Op.LOGISTIC, UNIT_INTERVAL)(b, logit(b, x)), quantization=wanted)

    yield lambda b, x: x
    if source.bits == 16:
        yield from (single(Op.LOGISTIC, WIDE_UNIT_INTERVAL), single(Op.TANH, WIDE_UNIT_INTERVAL), single(Op.ABS))
        yield single(Op.LEAKY_RELU, alpha=float(abs(results[127] / real[127])))
        return
    yield single(Op.LOGISTIC, UNIT_INTERVAL)
    yield single(Op.TANH, SIGNED_UNIT_INTERVAL)
    yield from map(single, (Op.HARD_SWISH, Op.RELU, Op.ABS))
    yield lambda b, x: b.emit(Op.MUL, x, x, quantization=wanted)
    if real[0] >= 0:  # TFLite Micro aborts on a negative input
        yield single(Op.RSQRT)
    elif (slope := results[0] / real[0]) > 0:
        yield single(Op.LEAKY_RELU, alpha=float(slope))
    levels = results / wanted.scale + wanted.zero_point
    unclipped = (levels > wanted.limits[0] + 0.5) & (levels < wanted.limits[1] - 0.5)
    if unclipped.sum() > 1:
        gain, shift = np.polyfit(real[unclipped], results[unclipped], 1)
        yield lambda b, x: scale_channels(b, x, gain, shift, wanted)
    yield gated(lambda b, x: x)
    yield gated(lambda b, x: scale_channels(b, x, 1.702, 0, Quantization.of(source.scale * 1.702, source.zero_point)))
    yield gated(_logit_of_normal_distribution)
    yield lambda b, x: sum_of_ramps(b, x, levels, wanted)


def _logit_of_normal_distribution(b: Builder, x: Tensor) -> Tensor:
    """x * (1.5958 + 0.0714 * x**2), as in GELU's tanh form, for as far as a sigmoid of it is not flat."""
    square = b.emit(Op.MUL, x, x, quantization=Quantization.of(12 / 255, -128))
    factor = scale_channels(b, square, 0.0714, 1.5958, Quantization.of(2.5 / 255, -128))
    return b.emit(Op.MUL, x, factor, quantization=Quantization.of(6.3 / 127))

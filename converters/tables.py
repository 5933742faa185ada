"""Lowers any function of one int8 tensor, known only by its 256 results.

Each candidate is built on the 256 inputs and simulated, so its error is measured and not assumed.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ..errors import UnsupportedError
from ..ir import Builder, Op, Quantization, Tensor
from ..simulator import Evaluator
from .lowering import Lowering
from .values import Value

UNIT_INTERVAL = Quantization.of(1 / 256, -128)
SIGNED_UNIT_INTERVAL = Quantization.of(1 / 128, 0)
MOST_STEPS = 2

Function = Callable[[np.ndarray], np.ndarray]
Candidate = Callable[[Builder, Tensor], Tensor]


def look_up(b: Lowering, x: Value, function: Function) -> Value:
    """The first candidate within one step of `function`, or else the first within `MOST_STEPS`."""
    if b.trial:
        return x
    wanted = b.wanted
    inputs = np.linspace(*x.q.limits, 256).astype(x.q.dtype)
    results = function(x.q.dequantize(inputs))
    defined = ~np.isnan(results)
    expected = wanted.quantize(np.nan_to_num(results)).astype(int)
    errors = {}
    for candidate in _candidates(function, wanted):
        probe = Builder(b.target.refusal)
        try:
            graph = probe.finish(probe.requantize(candidate(probe, probe.input(inputs.shape, x.q)), wanted))
        except UnsupportedError:
            continue
        errors[candidate] = np.abs(Evaluator(graph).run(inputs)[0] - expected)[defined].max(initial=0)
        if errors[candidate] <= 1:
            break
    best = min(errors, key=errors.__getitem__)
    if errors[best] > MOST_STEPS:
        raise UnsupportedError(f"the closest form on {b.target.name} is {errors[best]} steps off, above {MOST_STEPS}")
    b.allowed_steps = max(b.allowed_steps, int(errors[best]))
    return x.holding(best(b, x.tensor))


def _candidates(function: Function, wanted: Quantization) -> Iterator[Candidate]:
    def single(op: Op, quantization: Quantization = wanted, **options: float) -> Candidate:
        return lambda b, x: b.emit(op, x, quantization=quantization, **options)

    yield lambda b, x: x
    yield single(Op.LOGISTIC, UNIT_INTERVAL)
    yield single(Op.TANH, SIGNED_UNIT_INTERVAL)
    yield from map(single, (Op.HARD_SWISH, Op.RELU, Op.ABS))
    if 0 < (slope := -float(function(np.array([-1], np.float32))[0])) < np.inf:
        yield single(Op.LEAKY_RELU, alpha=slope)
    yield lambda b, x: b.emit(Op.MUL, x, b.emit(Op.LOGISTIC, x, quantization=UNIT_INTERVAL), quantization=wanted)

"""Runs a rewritten file beside its original. Every rewrite is exact by construction, and this is the net below that."""

import numpy as np

from ..errors import DataError
from ..ir import Graph, Tensor
from ..ir.ops import has_calls
from ..simulator import Evaluator
from ..simulator.state import noise

_STATEFUL_RUNS = 3


def differs(original: Graph, rewritten: Graph) -> bool:
    """Noise is no index, and has no root. If the original refuses it, tamer values are tried."""
    for make in (noise, _tame):
        random, pair = np.random.default_rng(0), [Evaluator(graph, stand_ins=True) for graph in (original, rewritten)]
        stream = [
            [make(x, random) for x in original.inputs] for _ in range(_STATEFUL_RUNS if has_calls(original) else 1)
        ]
        try:
            expected = _results(pair[0], stream)
        except DataError:
            continue
        return expected != _results(pair[1], stream)
    return False


def _results(evaluator: Evaluator, stream: list[list[np.ndarray]]) -> list[bytes]:
    return [y.tobytes() for inputs in stream for y in evaluator.run(*inputs)]


def _tame(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    """Real values above zero, and indices of zero."""
    if q := tensor.quantization:
        return random.integers(min(q.zero_point + 1, q.limits[1]), q.limits[1], tensor.shape, tensor.dtype, True)
    return noise(tensor, random) if tensor.dtype.kind == "f" else np.zeros(tensor.shape, tensor.dtype)

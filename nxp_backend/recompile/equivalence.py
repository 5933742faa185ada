"""Runs a rewritten file beside its original. Every rewrite is exact by construction, and this is the net below that."""

import numpy as np

from ..errors import DataError
from ..ir import Graph
from ..ir.ops import has_calls
from ..simulator import Evaluator
from ..simulator.state import noise

_STATEFUL_RUNS = 3


def differs(original: Graph, rewritten: Graph) -> bool:
    random, pair = np.random.default_rng(0), [Evaluator(graph, stand_ins=True) for graph in (original, rewritten)]
    for _ in range(_STATEFUL_RUNS if has_calls(original) else 1):
        inputs = [noise(tensor, random) for tensor in original.inputs]
        try:
            expected = pair[0].run(*inputs)
        except DataError:  # Noise is no index, and its logarithm no number.
            return False
        if [y.tobytes() for y in expected] != [y.tobytes() for y in pair[1].run(*inputs)]:
            return True
    return False

"""Runs a plan everywhere that it can run."""

import numpy as np

from nxp_backend.ir import verify
from nxp_backend.simulator import Evaluator, Simulator
from nxp_backend.tflite import write

from ..micro import run_micro
from .nets import samples


def assert_exact(graph, planned):
    """Both plans in the simulator, and TFLite Micro in the suggested arena, give the unplanned graph's bits."""
    verify(planned.graph)
    arrays, tflite = samples(graph), write(planned.graph, planned.offline, planned.strided)
    expected = Evaluator(graph).run(*arrays)
    results = [Simulator(tflite, plan=name).run(*arrays) for name in ("offline", "strided")]
    for outputs in [*results, run_micro(tflite, *arrays, arena_size=planned.arena_bytes)]:
        for output, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(output, wanted)

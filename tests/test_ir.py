"""Accessors against NumPy's views, and the graph verifier."""

from dataclasses import replace

import numpy as np
import pytest

from nxp_backend.errors import GraphError
from nxp_backend.ir import Accessor, Builder, Graph, Op, Quantization, verify


def test_accessors_address_what_numpy_views_do():
    rng, memory, refusals = np.random.default_rng(0), np.arange(4 * 6 * 4 * 2, dtype=np.int16), 0
    for _ in range(500):
        view, accessor = memory.reshape(4, 6, 4, 2), Accessor.dense(0, (4, 6, 4, 2), 2)
        perm = tuple(rng.permutation(4)) if rng.integers(2) else (0, 1, 2, 3)
        view, accessor = view.transpose(perm), accessor.transpose(perm)
        begin, step = rng.choice([0, 0, 0, 1], 4), rng.choice([1, 1, 1, 2], 4)
        view = view[tuple(slice(first, None, every) for first, every in zip(begin, step))]
        accessor = accessor.slice(tuple(begin), view.shape, tuple(step))
        rows = rng.choice([n for n in range(1, view.size + 1) if view.size % n == 0])
        view = view.reshape(rows, 1, -1)
        accessor = accessor.reshape(view.shape)
        assert (accessor is not None) == np.shares_memory(view, memory)
        if accessor is None:
            refusals += 1
        else:
            np.testing.assert_array_equal(
                np.ndarray(view.shape, np.int16, memory, accessor.offset, accessor.strides), view
            )
            assert accessor.end == 2 * (view.max() + 1)
    assert 50 < refusals < 450


def test_the_verifier_names_what_is_wrong():
    b = Builder()
    graph = b.finish(b.reshape(b.emit(Op.RELU, b.input((2, 3), Quantization.of(1))), (6,)))
    verify(graph)
    relu, reshape = graph.nodes
    for nodes, message in [
        ((reshape, relu), "operator 0 .* before it is written"),
        ((relu, relu), "operator 1 .* already has a value"),
        ((relu,), "output is never written"),
        ((relu, replace(reshape, options={"shape": (3, 2)})), "gives shape"),
        ((relu, replace(reshape, output=replace(reshape.output, quantization=None))), "quantized differently"),
    ]:
        with pytest.raises(GraphError, match=message):
            verify(Graph(graph.inputs, nodes, graph.outputs))

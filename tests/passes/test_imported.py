"""The rewrites for other converters' graphs, held to TFLite Micro."""

import numpy as np
import pytest

from nxp_backend.ir import Activation, Builder, Op, Quantization, Window
from nxp_backend.passes import optimize_imported
from nxp_backend.targets import get_target
from nxp_backend.tflite import write
from testkit.micro import stream_micro
from testkit.single_operators import random_array

Q = Quantization.of(0.05, -3)


def optimized(graph, target="imx93"):
    result, random = optimize_imported(graph, get_target(target)), np.random.default_rng(0)
    samples = [[random_array(random, x) for x in graph.inputs] for _ in range(3)]
    np.testing.assert_equal(stream_micro(write(result), samples), stream_micro(write(graph), samples))
    return result


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("indices", [1, [0, 2, 4], [[3, 4], [0, 1]], [*range(12)][::-1]], ids=str)
def test_a_gather_of_fixed_indices_becomes_what_the_target_has(indices, axis):
    b = Builder()
    x = b.input([12 if each == axis else 1 + each for each in range(4)], Q)
    graph = optimized(b.finish(b.emit(Op.GATHER, x, b.constant(np.array(indices, np.int32)), axis=axis)))
    assert not any(map(get_target("imx93").refusal, graph.nodes))


def layer(b, x, weights, bias, op=Op.CONV_2D, padding=0, **options):
    q = Quantization.of([0.002] * len(bias), axis=3 * (op is Op.DEPTHWISE_CONV_2D))
    constants = b.constant(weights.astype(np.int8), q), b.constant(np.array(bias, np.int32))
    return b.windowed(op, x, *constants, windows=[Window(weights.shape[1], 1, 1, padding, padding)] * 2, **options)


@pytest.mark.parametrize(("padding", "left"), [(0, 8), (1, 12)])
def test_dead_channels_go_but_not_a_constant_that_padding_would_change(padding, left):
    random, b = np.random.default_rng(0), Builder()
    weights, bias = random.integers(-127, 128, (16, 1, 1, 4)), np.zeros(16)
    bias[:4] = -70_000  # No input lifts these above zero.
    weights[4:8], bias[4:8] = 0, 9_100
    bias[8] = -np.abs(weights[8]).sum() * 100  # Only a rare input does.
    x = layer(b, b.input((1, 6, 6, 4), Q), weights, bias, activation=Activation.RELU)
    x = layer(b, x, random.integers(1, 128, (1, 3, 3, 16)), np.zeros(16), Op.DEPTHWISE_CONV_2D, padding)
    graph = optimized(b.finish(layer(b, x, random.integers(-50, 50, (4, 1, 1, 16)), np.zeros(4))), "mcxn94x")
    assert [node.output.shape[3] for node in graph.nodes] == [left, left, 4]


def test_the_reshapes_between_1d_layers_cancel():
    b, weights = Builder(), np.ones((4, 1, 1, 4))
    x = layer(b, b.input((1, 1, 16, 4), Q), weights, np.zeros(4))
    x = b.windowed(
        Op.MAX_POOL_2D, b.reshape(b.reshape(x, (1, 16, 4)), (1, 16, 1, 4)), windows=[Window(3, 2), Window(1)]
    )
    graph = optimized(b.finish(layer(b, b.reshape(x, (1, 1, 7, 4)), weights, np.zeros(4))))
    assert [node.op for node in graph.nodes] == [Op.CONV_2D, Op.MAX_POOL_2D, Op.CONV_2D]

import numpy as np
import pytest

from nxp_backend.ir import Activation, Op, Quantization, Window
from nxp_backend.ir.ops import WEIGHTED

from .checks import TO_NCHW, TO_NHWC, centred, ops, rewritten, start


def weight_count(nodes):
    return sum(node.inputs[1].size for node in nodes if node.op in WEIGHTED)


def test_flatten_order_folds_into_the_linear_layer_after():
    b, x = start((2, 3, 5, 4))
    assert ops(rewritten(b, b.linear(b.reshape(b.transpose(x, TO_NCHW), (2, 60)), 8))) == "RESHAPE FULLY_CONNECTED"


def test_unflatten_order_folds_into_the_linear_layer_before():
    b, x = start((2, 8))
    assert (
        ops(rewritten(b, b.transpose(b.reshape(b.linear(x, 60), (2, 4, 3, 5)), TO_NHWC))) == "FULLY_CONNECTED RESHAPE"
    )


def test_a_transpose_across_rows_stays():
    b, x = start((6, 4))
    assert "TRANSPOSE" in ops(rewritten(b, b.linear(b.reshape(b.transpose(x, (1, 0)), (2, 12)), 8)))


@pytest.mark.parametrize("cut", [(3, 5), (1, 4, 3)])
def test_a_slice_folds_into_the_layer_before_through_whatever_keeps_channels_apart(cut):
    b, x = start((1, 6, 6, 4))
    y = b.conv(b.unary(Op.HARD_SWISH, b.conv(x, 16)), None, centred(3, 2))
    y = b.windowed(Op.MAX_POOL_2D, b.emit(Op.MUL, y, b.values((16,), y.q)), windows=[Window(2)] * 2)
    after = rewritten(b, b.narrow(y, 3, *cut))
    assert ops(after) == "CONV_2D HARD_SWISH PAD DEPTHWISE_CONV_2D MUL MAX_POOL_2D"
    assert after.nodes[0].output.shape[3] == cut[1]


def test_a_gate_gets_a_convolution_for_each_half():
    b, x = start((1, 1, 16, 16))
    y = b.conv(x, 32)
    gated = b.emit(Op.MUL, b.unary(Op.TANH, b.narrow(y, 3, 0, 16)), b.unary(Op.LOGISTIC, b.narrow(y, 3, 16, 16)))
    assert sorted(ops(rewritten(b, gated)).split()) == ["CONV_2D", "CONV_2D", "LOGISTIC", "MUL", "TANH"]


@pytest.mark.parametrize(("channels", "expected"), [(4, "CONV_2D"), (256, "SLICE CONV_2D")])
def test_a_slice_of_an_input_folds_into_the_layer_after_if_it_drops_little(channels, expected):
    b, x = start((1, 8, 8, channels))
    assert ops(rewritten(b, b.conv(b.narrow(x, 3, 1, 3), 8, centred(3)))) == expected


def test_a_grouped_convolution_gains_no_weights():
    b, x = start((1, 4, 4, 8))
    after = rewritten(b, b.concatenate([b.conv(b.narrow(x, 3, at, 4), 4) for at in (0, 4)], 3))
    assert weight_count(after.nodes) == weight_count(b.nodes)


def test_reorderings_fold_into_the_layer_after():
    b, x = start((1, 4, 4, 12))
    flipped = b.emit(Op.GATHER, x, b.constant(np.arange(12, dtype=np.int32)[::-1]), axis=3)
    swapped = b.concatenate([b.narrow(flipped, 3, 5, 7), b.narrow(flipped, 3, 0, 5)], 3)
    after = rewritten(b, b.conv(b.conv(b.shuffle(swapped, 3), None, centred(3)), 8))
    assert ops(after) == "DEPTHWISE_CONV_2D CONV_2D"


def test_a_shuffle_folds_into_the_layer_before():
    b, x = start((1, 4, 4, 4))
    assert ops(rewritten(b, b.shuffle(b.unary(Op.TANH, b.conv(x, 12)), 3))) == "CONV_2D TANH"


def test_a_shuffle_with_no_layer_beside_it_stays():
    b, x = start((1, 4, 4, 128))
    assert ops(rewritten(b, b.shuffle(x, 2))) == "RESHAPE TRANSPOSE RESHAPE"


def shuffle_stage(b, x, channels, blocks):
    def branch(y, stride):
        y = b.conv(b.conv(y, channels, activation=Activation.RELU), None, centred(3, stride))
        return b.conv(y, channels, activation=Activation.RELU)

    x = b.shuffle(b.concatenate([b.conv(b.conv(x, None, centred(3, 2)), channels), branch(x, 2)], 3), 2)
    for _ in range(blocks):
        x = b.shuffle(b.concatenate([b.narrow(x, 3, 0, channels), branch(b.narrow(x, 3, channels, channels), 1)], 3), 2)
    return x


@pytest.mark.parametrize("target", ["imxrt700", "imx93"])
@pytest.mark.parametrize("channels", [24, 58])
def test_shufflenet_keeps_no_shuffle_and_no_slice_and_gains_no_weights(target, channels):
    b, x = start((1, 56, 56, 8))
    after = rewritten(b, b.conv(shuffle_stage(b, shuffle_stage(b, x, channels, 3), 2 * channels, 7), 16), target=target)
    assert set(ops(after).split()) == {"CONV_2D", "DEPTHWISE_CONV_2D", "CONCATENATION", "PAD"}
    assert weight_count(after.nodes) == weight_count(b.nodes)


def test_shuffles_before_an_output_are_made_up_for_once():
    b, x = start((1, 28, 28, 8))
    assert "TRANSPOSE" not in ops(rewritten(b, shuffle_stage(b, x, 24, 3)))


def test_a_shuffle_between_grouped_convolutions_goes():
    b, x = start((1, 14, 14, 48))

    def grouped(y):
        return b.concatenate([b.conv(b.narrow(y, 3, at, 24), 24) for at in (0, 24)], 3)

    assert "TRANSPOSE" not in ops(rewritten(b, grouped(b.conv(b.shuffle(grouped(x), 2), None, centred(3)))))


def test_a_linear_layer_with_a_scale_for_each_channel_is_not_cut_down_to_one():
    b, x = start((4, 8))
    y = b.emit(Op.FULLY_CONNECTED, x, *b.weights(x, (8, 8), 0, x.q, per_channel=True))
    assert ops(rewritten(b, b.narrow(y, 1, 2, 2))) == "FULLY_CONNECTED"
    assert ops(rewritten(b, b.narrow(y, 1, 2, 1))) == "FULLY_CONNECTED SLICE"


def test_int16_channels_fold_too():
    wide = Quantization.of(0.0002, bits=16)
    b, x = start((1, 4, 4, 8), q=wide)
    y = b.windowed(Op.CONV_2D, x, b.values((12, 1, 1, 8), Quantization.of(0.002)), windows=[Window(1)] * 2)
    assert ops(rewritten(b, b.shuffle(y, 3), target="imx93")) == "CONV_2D"


@pytest.mark.parametrize(("block", "window"), [(2, centred(3)), (2, centred(3, 2)), (2, Window(1)), (3, Window(2))])
def test_a_strided_slice_stem_folds_into_its_convolution(block, window):
    b, x = start((1, 12, 24, 3))
    after = rewritten(b, b.conv(b.space_to_depth(x, block), 8, window))
    assert ops(after) in ("CONV_2D", "PAD CONV_2D")
    assert after.nodes[-1]["stride"] == (block * window.stride,) * 2
    assert weight_count(after.nodes) == weight_count(b.nodes)


def test_a_stem_that_drops_a_row_stays():
    b, x = start((1, 9, 8, 3))
    assert ops(rewritten(b, b.conv(b.space_to_depth(x), 8, centred(3)))).count("SLICE") == 4


@pytest.mark.parametrize("perm", [(0, 1, 2, 3, 4), (2, 0, 3, 1, 4)])
def test_queries_keys_and_values_get_a_layer_each(perm):
    b, x = start((1, 10, 16))
    stacked = b.transpose(b.reshape(b.linear(x, 48), (1, 10, 3, 2, 8)), perm)
    after = rewritten(b, *(b.narrow(stacked, perm.index(2), at, 1) for at in range(3)))
    assert ops(after).count("FULLY_CONNECTED") == 3
    assert "SLICE" not in ops(after)

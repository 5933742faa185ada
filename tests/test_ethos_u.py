"""The Ethos-U simulator on Vela's output, against TFLite Micro on Vela's input."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from nxp_backend import FileFormatError, Simulator
from nxp_backend.ir import Op, Quantization, Window
from nxp_backend.targets import get_target
from nxp_backend.tflite import write
from nxp_backend.vendor.agreement import STEPS
from testkit import fuzz_streams
from testkit.judge import IMX93
from testkit.micro import run_micro
from testkit.random_graphs import SCALES, LayerBuilder, assert_same, random_inputs
from testkit.single_operators import CASES, reference
from testkit.tflite_files import Foreign, pack
from testkit.vela import Editable, accepted_cases, compiled_by_vela, shipped_file

TARGET = get_target("imx93")


def on_npu(tflite, options=IMX93):
    simulator = Simulator(compiled_by_vela(tflite, options))
    assert {node.op for node in simulator.graph.nodes} == {"ethos-u"}
    return simulator


@pytest.mark.parametrize(("op", "bits"), [case for case in CASES if accepted_cases(*case, 1)])
def test_operator(op, bits):
    # Vela gets many forms of some operators wrong, unless they are rewritten.
    for graph, arrays in accepted_cases(op, bits, 8 if TARGET.operators[op].proven or op is Op.BATCH_MATMUL else 2):
        simulator = Simulator(shipped_file(graph))
        assert {node.op for node in simulator.graph.nodes} == {"ethos-u"}
        for want, have in zip(reference(op)(write(graph), *arrays), simulator.run(*arrays), strict=True):
            np.testing.assert_allclose(have, want.astype(int), rtol=0, atol=STEPS.get((op, bits), 0))


@pytest.mark.parametrize("op", [Op.CONV_2D, Op.FULLY_CONNECTED])
def test_an_int16_layer_with_an_int32_bias(op):
    """Other converters write these, and TFLite Micro rounds them otherwise than those with an int64 bias."""
    graph, arrays = accepted_cases(op, 16, 3)[2]
    (layer,) = graph.nodes
    x, weights, bias = layer.inputs
    narrow = replace(layer, inputs=(x, weights, LayerBuilder.constant(bias.values.astype(np.int32))))
    data = write(replace(graph, nodes=(narrow,)))
    assert_same(run_micro(data, *arrays), on_npu(data).run(*arrays), "on the NPU")


def network(size=12):
    """With two kernel orders, a table, a residual sum and a softmax."""
    b = LayerBuilder()
    w = Window(3).same(size)
    x = b.conv(b.input((1, size, size, 3), SCALES[0]), 40, w)
    y = b.conv(b.unary(Op.HARD_SWISH, b.conv(x, None, w)), 40, out=SCALES[1])
    y = b.windowed(Op.MAX_POOL_2D, b.emit(Op.ADD, x, y), windows=[Window(2, 2)] * 2)
    return b.finish(y, b.emit(Op.SOFTMAX, b.linear(y, 5), beta=1.0, quantization=Quantization.of(1 / 256, -128)))


@pytest.mark.parametrize(
    "options",
    [
        IMX93,
        IMX93.replace("Performance", "Size"),  # Cascades of stripes, in rolling buffers.
        f"{IMX93} --debug-force-legacy-core",
        "--accelerator-config ethos-u55-64",
        "--accelerator-config ethos-u55-128 --optimise Size",
    ],
)
def test_a_network_under_each_configuration(options):
    graph = network(48)
    arrays = random_inputs(graph)
    assert_same(run_micro(write(graph), *arrays), on_npu(write(graph), options).run(*arrays), options)


def test_a_kernel_of_several_sub_kernels():
    b = LayerBuilder()
    x = b.input((1, 20, 20, 40), SCALES[0])
    graph = b.finish(b.conv(x, 20, Window(11), Window(5, 1, 2)), b.conv(x, None, Window(9), Window(10)))
    arrays = random_inputs(graph)
    assert_same(run_micro(write(graph), *arrays), on_npu(write(graph)).run(*arrays), "large kernels")


def test_bytes_from_a_camera():
    file = Foreign()
    file.operator("QUANTIZE", [file.input(1, 16, 16, 1, dtype="uint8", zero=3)], [file.tensor(1, 16, 16, 1)])
    frame = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    assert_same(run_micro(pack(file.model), frame), on_npu(pack(file.model)).run(frame), "uint8")


@pytest.mark.parametrize("repeats", [(1, 1, 1, 3), (1, 2, 3, 2)])
def test_transfers_with_strides(repeats):
    file, shape = Foreign(), (1, 2, 3, 16)
    file.operator("TILE", [file.input(*shape), file.constant(repeats)], [file.tensor(*np.multiply(shape, repeats))])
    x = np.arange(96, dtype=np.int8).reshape(shape)
    np.testing.assert_array_equal(on_npu(pack(file.model)).run(x)[0], np.tile(x, repeats))


def test_cpu_operators_between_npu_operators():
    b = LayerBuilder()
    x = b.conv(b.emit(Op.QUANTIZE, b.input((1, 4, 4, 8), None, np.float32), quantization=SCALES[0]), 8)
    picked = b.emit(Op.GATHER, x, b.constant(np.int32([7, 0, 0, 3, 2, 5, 1, 1])), axis=3)
    graph = b.finish(b.emit(Op.DEQUANTIZE, b.emit(Op.ADD, b.conv(picked, 8), x)))
    simulator = Simulator(compiled_by_vela(write(graph)))
    assert [node.op for node in simulator.graph.nodes] == ["QUANTIZE", "ethos-u", "GATHER", "ethos-u", "DEQUANTIZE"]
    floats = np.random.default_rng(0).normal(0, 2, (3, 1, 4, 4, 8)).astype(np.float32)
    expected = np.stack([run_micro(write(graph), sample)[0] for sample in floats])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(simulator)).run_batch(floats)[0], expected)
    np.testing.assert_array_equal(simulator.trace(floats[0])[simulator.outputs[0]], expected[0])


def test_a_result_that_vela_leaves_in_the_arena_for_a_later_call():
    b = LayerBuilder()
    x, state = b.input((1, 16), SCALES[0]), b.input((1, 16), SCALES[0])
    early, kept = b.linear(x, 16), b.linear(state, 16)
    picked = b.emit(Op.GATHER, early, b.constant(np.arange(16, dtype=np.int32)[::-1].copy()), axis=1)
    graph = b.finish(b.emit(Op.ADD, b.linear(picked, 16), kept))
    simulator, arrays = Simulator(compiled_by_vela(write(graph))), random_inputs(graph)
    assert [len(node.inputs) for node in simulator.graph.nodes if node.op == "ethos-u"] == [2, 1]
    assert_same(run_micro(write(graph), *arrays), simulator.run(*arrays), "two calls")


@pytest.fixture(scope="module")
def compiled():
    return compiled_by_vela(write(network()))


def set_parameter(name, value):
    def edit(file):
        file.words.view("<u2")[2 * file.find(name) + 1] = value

    return edit


def add_to_word(name, amount, offset=1):
    def edit(file):
        file.words.view("<i4")[file.find(name) + offset] += amount

    return edit


def spoil_weights(file):
    file.constants[:] = 0x36


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (add_to_word("NPU_OP_CONV", 2, offset=0), r"word \d+ is the unknown command 0x0004"),
        (add_to_word("NPU_OP_STOP", 1, offset=0), "ends without NPU_OP_STOP"),
        (add_to_word("NPU_SET_IFM_UPSCALE", 2, offset=0), "needs the register IFM_UPSCALE"),
        (add_to_word("NPU_SET_IFM_BASE0", 1 << 20), r"NPU_OP_CONV at word \d+ has its input, .* of region 1"),
        (add_to_word("NPU_SET_OFM_BASE0", 1 << 20), "has its output, .* which has"),
        (add_to_word("NPU_SET_DMA0_LEN", 1 << 20), "NPU_OP_DMA_START .* has its source"),
        (set_parameter("NPU_SET_IFM_REGION", 5), "region 5, which does not exist"),
        (set_parameter("NPU_SET_OFM_REGION", 0), r"writes its output to region 0 \(the constants\)"),
        (set_parameter("NPU_SET_OFM_HEIGHT_M1", 10), r"reads its input from byte \d+ .* nothing has written"),
        (set_parameter("NPU_SET_ACTIVATION", 23), "reads its table .* nothing has written"),
        (set_parameter("NPU_OP_ELEMENTWISE", 12), "unknown elementwise mode 12"),
        (set_parameter("NPU_SET_KERNEL_STRIDE", 0), "weights, too few"),
        (spoil_weights, "weights that do not decode"),
    ],
)
def test_a_faulty_stream_is_refused(compiled, edit, message):
    file = Editable(compiled)
    edit(file)
    with pytest.raises(FileFormatError, match=message):
        Simulator(file.data)
    Simulator(compiled)  # The decoder has survived, or starts again.


@pytest.mark.parametrize("npu", ["ethos-u55-32", "ethos-u65-512"])
def test_another_npu_is_refused(npu):
    with pytest.raises(FileFormatError, match=f"Ethos-U{npu[7:9]} with {npu[10:]} MACs"):
        Simulator(compiled_by_vela(write(network()), f"--accelerator-config {npu}"))


def test_mutated_streams(compiled):
    files = [compiled, *fuzz_streams.corpus([(Op.SOFTMAX, 16), (Op.TRANSPOSE_CONV, 8), (Op.PAD, 8)], graphs=0)]
    outcomes = [fuzz_streams.outcome(files, seed) for seed in range(100)]
    assert min(outcomes.count("ran"), outcomes.count("refused")) > 10

"""What is given to Vela, and the check of what it gives back."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nxp_backend
from nxp_backend import Simulator, ToolError, UnsupportedError, testing, write_board_files
from nxp_backend.ir import Activation, Op, Origin, Quantization, Window
from nxp_backend.targets import get_target
from nxp_backend.tflite import read, write
from nxp_backend.vendor import agreement, vela
from nxp_backend.vendor.model import VendorModel
from nxp_backend.vendor.preparation import prepare
from testkit import fuzz_shipped
from testkit.firmware import macros
from testkit.harness import Function, assert_equal, channels_last, compile_fast
from testkit.micro import run_micro
from testkit.random_graphs import SCALES, LayerBuilder, assert_same, random_inputs
from testkit.vela import Editable, compiled_by_vela, shipped_file

from . import programs

TARGET = get_target("imx93")
SAME = Window(3, before=1, after=1)


def assert_ships_right(graph):
    """Gives the operators that Vela saw."""
    arrays = random_inputs(graph)
    assert_same(run_micro(write(graph), *arrays), Simulator(shipped_file(graph)).run(*arrays), "from Vela's output")
    return [node.op for node in prepare(graph, TARGET).graph.nodes]


def silu(b, x, out=SCALES[0]):
    return b.emit(Op.MUL, x, b.unary(Op.LOGISTIC, x), quantization=out)


@pytest.mark.parametrize("function", [F.silu, F.gelu, F.mish, lambda x: x.sin() * 2 + 1])
def test_a_pointwise_function_is_one_table(function):
    compiled, _ = compile_fast(Function(lambda f, x: function(f(x)), nn.Linear(16, 64)), [(8, 16)], target="imx93")
    assert assert_ships_right(compiled.partitions[0].plan.graph) == [Op.FULLY_CONNECTED, Op.LEAKY_RELU]


@pytest.mark.parametrize("source", [SCALES[0], SCALES[2]], ids=["signed", "never negative"])
def test_tables_between_equal_scales_stay_apart(source):
    b = LayerBuilder()
    x = b.input((1, 256), source)
    gates = [b.unary(op, x) for op in (Op.LOGISTIC, Op.TANH, Op.HARD_SWISH)]
    graph = b.finish(*(b.emit(Op.MUL, x, gate, quantization=SCALES[1]) for gate in gates))
    assert len(assert_ships_right(graph)) == 3


def test_a_table_takes_in_an_activation_and_goes_before_moves():
    b = LayerBuilder()
    x = b.input((1, 8, 8, 8), SCALES[0])
    parts = [b.reshape(b.conv(x, 16, activation=each), (1, 8, 16, 8)) for each in (Activation.RELU6, Activation.NONE)]
    graph = b.finish(silu(b, b.concatenate(parts, 1), SCALES[1]))
    assert [op for op in assert_ships_right(graph) if op is not Op.MAXIMUM] == [
        *[Op.CONV_2D, Op.LEAKY_RELU, Op.RESHAPE] * 2,
        Op.CONCATENATION,
    ]


def test_a_chain_ends_where_another_operator_reads_it():
    b = LayerBuilder()
    x = b.conv(b.input((1, 8, 8, 8), SCALES[0]), 8)
    gate = b.unary(Op.LOGISTIC, x)
    graph = b.finish(b.emit(Op.MUL, x, gate), b.conv(gate, 8))
    assert assert_ships_right(graph) == [Op.CONV_2D, Op.LEAKY_RELU, Op.MUL, Op.CONV_2D]


def test_equalization_leaves_each_gate_a_table_for_each_block_of_channels():
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 48, 1), nn.SiLU(), nn.Conv2d(48, 48, 3, padding=1, groups=48), nn.SiLU(), nn.Conv2d(48, 8, 1)
    sizes = torch.tensor([1.0, 6.0, 40.0]).repeat(16).view(-1, 1, 1, 1)
    layers[0].weight.data *= sizes
    layers[4].weight.data /= sizes.transpose(0, 1)
    options = {"target": "imx93", "effort": "accurate", "activations": "int8", "layout": channels_last}
    compiled, data = compile_fast(nn.Sequential(*layers), [(1, 8, 24, 24)], **options)
    testing.assert_fidelity(compiled, data, min_sqnr_db=25)
    ops = assert_ships_right(compiled.partitions[0].plan.graph)
    assert Op.MUL not in ops
    assert ops.count(Op.LEAKY_RELU) == 6


def test_chains_that_start_alike_do_not_repeat_the_layer_before():
    b = LayerBuilder()
    y = silu(b, b.conv(b.input((1, 8, 8, 8), SCALES[0]), 8))
    assert assert_ships_right(b.finish(b.unary(Op.TANH, y), b.unary(Op.LOGISTIC, y))).count(Op.CONV_2D) == 1


def equalized_silu(b, x, gains):
    weights = b.constant(np.full((1, 1, 1, len(gains)), 127, np.int8), Quantization.of(1 / 127 / gains, axis=3))
    plain = b.windowed(Op.DEPTHWISE_CONV_2D, x, weights, windows=[Window(1)] * 2)
    return b.emit(Op.MUL, x, b.unary(Op.LOGISTIC, plain))


@pytest.mark.parametrize("is_output", [False, True])
def test_blocks_are_sorted_through_slices_sums_and_concatenations(is_output):
    b = LayerBuilder()
    gains = np.concatenate([b.rng.permutation(np.repeat(each, 16)) for each in ([1.0, 2.0], [3.0, 4.0])])
    x = equalized_silu(b, b.conv(b.input((1, 8, 8, 8), SCALES[0]), 64), gains)
    left, right = b.narrow(x, 3, 0, 32), b.narrow(x, 3, 32, 32)
    total = b.emit(Op.ADD, right, equalized_silu(b, b.conv(right, 32), gains[32:]))
    shifted = b.emit(Op.SUB, left, b.values((32,), SCALES[0]))
    joined = b.concatenate([b.conv(left, 8), shifted, right, total], 3)
    ops = assert_ships_right(b.finish(joined if is_output else b.conv(joined, 8)))
    assert (ops.count(Op.LEAKY_RELU), ops.count(Op.MUL)) == ((2, 2) if is_output else (6, 0))


def images_with_sums(sums, height, width):
    """One channel for each sum."""
    count = height * width
    return (sums // count + (np.arange(count)[:, None] < sums % count)).astype(np.int8).reshape(1, height, width, -1)


@pytest.mark.parametrize(("sides", "zero_point"), [((7, 7), -128), ((25, 6), 0), ((14, 14), -37), ((128, 127), 90)])
def test_an_average_by_columns_rounds_as_a_pooling_does_at_every_tie(sides, zero_point):
    count, b = math.prod(sides), LayerBuilder()
    sums = (np.arange(-128, 127)[:, None] * count + count // 2 + [-1, 0, 1]).ravel()
    x = b.input((1, *sides, len(sums)), Quantization.of(0.0371, zero_point))
    graph, image = (
        b.finish(b.windowed(Op.AVERAGE_POOL_2D, x, windows=[*map(Window, sides)])),
        images_with_sums(sums, *sides),
    )
    assert Op.AVERAGE_POOL_2D not in [node.op for node in prepare(graph, TARGET).graph.nodes]
    assert_same(run_micro(write(graph), image), Simulator(shipped_file(graph)).run(image), "from Vela's output")


def test_averages_that_differ_only_in_their_zero_points():
    b = LayerBuilder()
    images = [b.input((1, 6, 6, 16), Quantization.of(0.1, zero_point)) for zero_point in (-121, -120, 9)]
    assert_ships_right(b.finish(*(b.windowed(Op.AVERAGE_POOL_2D, x, windows=[Window(6)] * 2) for x in images)))


def test_a_depthwise_average_goes_by_columns_too():
    b = LayerBuilder()
    x = b.input((1, 9, 12, 40), SCALES[1])
    row, bias = b.weights(x, (1, 1, 12, 40), 3, Quantization.of(0.01), True)
    mean = b.windowed(Op.DEPTHWISE_CONV_2D, x, row.take(1, [0] * 9), bias, windows=[Window(9), Window(12)])
    assert assert_ships_right(b.finish(silu(b, mean))) == [Op.DEPTHWISE_CONV_2D] * 2 + [Op.LEAKY_RELU]


def doubled(b, x, window=SAME):
    weights = b.weights(x, (1, 3, 3, 2 * x.shape[3]), 3, x.q, True)
    return b.windowed(Op.DEPTHWISE_CONV_2D, x, *weights, windows=[window] * 2)


def beside_another(b, x):
    return b.concatenate([b.input(x.shape, x.q), x], 1)


MISCOMPILED = {
    "steps, then a sum": lambda b, x: b.emit(Op.ADD, b.narrow(x(1), 2, 0, 4, 2), b.input((1, 6, 4, 8), SCALES[0])),
    "steps, then padding": lambda b, x: b.conv(b.narrow(x(1), 1, 0, 3, 2), 8, Window(3, before=1, after=1)),
    "rows of a batch": lambda b, x: b.conv(b.narrow(x(2), 1, 1, 2), 8, Window(2, before=1, after=1), Window(1)),
    "a slice, then a multiplier": lambda b, x: doubled(b, b.narrow(x(1), 3, 2, 4)),
    "a slice, padding, then a multiplier": lambda b, x: doubled(b, b.narrow(x(1), 1, 0, 4), Window(3, before=2)),
    "a reshape, then a sum that broadcasts both": lambda b, x: (
        b.reshape(y := b.input((2, 16), SCALES[0]), (2, 16, 1)),
        b.emit(Op.ADD, b.reshape(y, (2, 1, 16)), b.input((1, 2, 16), SCALES[0])),
    ),
    "columns as channels, then their mean": lambda b, x: b.emit(
        Op.MEAN, b.reshape(b.conv(x(1), 1), (6, 7)), axes=(1,), keep_dims=True
    ),
    "a mean of rank 5": lambda b, x: b.emit(Op.MEAN, b.input((1, 1, 1, 5, 4), SCALES[0]), axes=(4,), keep_dims=False),
    "a dilated kernel, twice": lambda b, x: (
        b.conv(x(1), 4, Window(2, 1, 3)),
        b.like(b.nodes[0], x(1), *b.nodes[0].inputs[1:]),
    ),
    "equal layers but for the bias": lambda b, x: (
        b.conv(x(1), 4),
        b.like(b.nodes[0], x(1), b.nodes[0].inputs[1], b.constant(-b.nodes[0].inputs[2].values)),
    ),
    "a slice, then a product": lambda b, x: b.emit(
        Op.BATCH_MATMUL,
        b.reshape(b.narrow(x(2), 0, 1, 1), (6, 7, 8)),
        b.input((6, 5, 8), SCALES[0]),
        adjoint=(False, True),
        quantization=Quantization.of(1),
    ),
    "a multiplier, then a concatenation": lambda b, x: beside_another(b, doubled(b, x(1))),
    "a resize, then a concatenation": lambda b, x: beside_another(
        b, b.emit(Op.RESIZE_BILINEAR, x(1), size=(12, 14), align_corners=False, half_pixel_centers=True)
    ),
    "a mirror, then a reshape": lambda b, x: b.reshape(
        b.emit(Op.MIRROR_PAD, x(1), pads=((0, 0), (0, 0), (2, 2), (0, 0)), symmetric=False), (66, 8)
    ),
    "a reshape that is an output": lambda b, x: (y := b.reshape(x(1), (6, 7, 8)), b.transpose(y, (0, 2, 1))),
}


@pytest.mark.parametrize("name", MISCOMPILED)
def test_a_form_that_vela_gets_wrong(name, in_this_process):
    b = LayerBuilder()
    outputs = MISCOMPILED[name](b, lambda batch: b.input((batch, 6, 7, 8), SCALES[0]))
    graph = b.finish(*(outputs if isinstance(outputs, tuple) else [outputs]))
    assert_ships_right(graph)
    with pytest.raises(ToolError, match="miscompiled"):  # If a later Vela gets it right, the copy can go.
        in_this_process(graph).run(*random_inputs(graph))


def test_padding_is_kept_from_a_wide_stride():
    b = LayerBuilder()
    x = b.pad(b.input((1, 1, 16, 8), SCALES[0]), [(0, 0), (0, 0), (1, 1), (0, 0)])
    assert_ships_right(b.finish(b.conv(b.emit(Op.RESHAPE, x, shape=x.shape), 6, Window(1), Window(2, 4))))


def test_the_padding_of_a_grey_image_goes_next_to_its_convolution():
    compiled, _ = compile_fast(nn.Conv2d(1, 8, (10, 4), 2, (5, 1)), [(1, 1, 49, 10)], layout=channels_last)
    assert assert_ships_right(compiled.partitions[0].plan.graph)[:3] == [Op.RESHAPE, Op.PAD, Op.CONV_2D]


def gated_graph():
    b = LayerBuilder()
    return b.finish(b.conv(silu(b, b.conv(b.input((1, 8, 8, 8), SCALES[0]), 16)), 8, Window(3)))


def wrong_weight(graph, data):
    first, *others = graph.nodes
    weights = first.inputs[1].values.copy()
    weights[3, 0, 0, 5] ^= 8
    inputs = first.inputs[0], replace(first.inputs[1], data=weights), first.inputs[2]
    return shipped_file(replace(graph, nodes=(replace(first, inputs=inputs), *others)))


def wrong_table_byte(graph, data):
    file, (table,) = bytearray(data), prepare(graph, TARGET).tables.true
    file[data.index(table.tobytes()) + 130] ^= 4
    return bytes(file)


def wrong_address(graph, data):
    file = Editable(data)
    file.words[file.find("NPU_SET_IFM_STRIDE_Y") + 1] -= 8
    return bytes(file.data)


@pytest.mark.parametrize("fault", [wrong_weight, wrong_table_byte, wrong_address])
def test_a_planted_fault_stops_the_deployment(fault, tmp_path, monkeypatch):
    def faulty(payload, target, frugal):
        source = read(payload)
        data = shipped_file(source.graph)
        is_whole = len(source.graph.nodes) == len(graph.nodes)
        return VendorModel("Vela", vela.OPERATOR, fault(source.graph, data) if is_whole else data, source)

    graph = gated_graph()
    pte = programs.program(programs.delegate(graph), *map(programs.example, graph.inputs))
    monkeypatch.setattr(vela, "run", faulty)
    monkeypatch.setitem(nxp_backend.vendor._COMPILERS, "Vela", faulty)
    for runtime in TARGET.runtimes:
        with pytest.raises(ToolError, match="miscompiled the model"):
            write_board_files(pte, tmp_path / "board", runtime=runtime)
    assert not (tmp_path / "board").exists()


@pytest.fixture
def in_this_process(monkeypatch):
    """Vela, given the payload as it is."""

    def run(payload, target=TARGET, frugal=False):
        return VendorModel("Vela", vela.OPERATOR, compiled_by_vela(payload), read(payload))

    monkeypatch.setattr(vela, "run", run)
    return lambda graph: agreement.Shipped(run(write(graph)), TARGET)


def test_the_error_names_the_layer_that_vela_gets_wrong(in_this_process):
    b = LayerBuilder()
    x = b.conv(b.conv(b.input((1, 4, 4, 8), SCALES[0]), 8), 8)
    b.origin = Origin("aten.sum", "head")
    total = b.emit(Op.SUM, x, axes=(1, 2), keep_dims=True, quantization=Quantization.of(0.2))
    b.origin = Origin()
    graph = b.finish(b.conv(total, 8))
    with pytest.raises(ToolError, match=r"starts at SUM \(aten.sum in head\)"):
        in_this_process(graph).run(*random_inputs(graph))


def test_a_documented_step_may_grow_but_no_other_may_pass(in_this_process, monkeypatch):
    b = LayerBuilder()
    total = b.emit(Op.SUM, b.input((64, 4), SCALES[0]), axes=(1,), keep_dims=True, quantization=Quantization.of(0.19))
    graph = b.finish(b.requantize(total, Quantization.of(0.06)))
    arrays = [each // 8 for each in random_inputs(graph)]
    (result,), (exact,) = in_this_process(graph).run(*arrays), run_micro(write(graph), *arrays)
    assert np.abs(result.astype(int) - exact).max() > 1
    monkeypatch.setitem(agreement.STEPS, (Op.SUM, 8), 0)
    with pytest.raises(ToolError, match="by 1 steps"):
        in_this_process(graph).run(*arrays)


class Stream(nn.Module):
    """With state, and a CPU operator between two partitions."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 4)
        self.register_buffer("total", torch.zeros(2, 8))

    def forward(self, x):
        self.total.copy_(self.total / 2 + F.silu(self.first(x)))
        return self.second(torch.atan2(self.total, x))


def test_a_shipped_pte_gives_what_the_compiled_model_gives(tmp_path):
    compiled, data = compile_fast(Stream(), [(2, 8)], target="imx93", min_sqnr_db=None)
    shipped = write_board_files(compiled, tmp_path).files[0]
    loaded = nxp_backend.load(shipped)
    assert_equal([compiled.run(*sample) for sample in data], [loaded.run(*sample) for sample in data])
    report = nxp_backend.inspect(shipped)
    assert (report.target, len(report.partitions)) == ("imx93", 2)
    assert [left.operator for left in report.cpu_operators if "quantize" not in left.operator] == ["aten::atan2.out"]
    assert report.to_text(full=True) and report.to_html() and report.to_dict()
    with pytest.raises(UnsupportedError, match="already compiled"):
        write_board_files(shipped, tmp_path / "again")


def test_a_pte_of_the_arm_backend_gives_what_arms_reference_model_gives():
    """Both files are from `python -m benchmarks.arm_backend --save tests/golden sampler`."""
    pte = Path(__file__).parent / "golden" / "arm_sampler.pte"
    x, *expected = map(torch.from_numpy, np.load(pte.with_suffix(".npz")).values())
    testing.assert_fully_delegated(pte)
    assert_equal([expected], [nxp_backend.load(pte).run(x)])


def test_shipped_files_keep_their_ports(tmp_path):
    compiled, _ = compile_fast(nn.Linear(8, 4), [(2, 8)], target="imx93", io="int8")
    for runtime in ("executorch", "tflite-micro"):
        shipped = write_board_files(compiled, tmp_path, runtime=runtime).files[0]
        ports = [(port.scale, port.zero_point) for port in nxp_backend.inspect(shipped).outputs]
        assert ports == [(port.scale, port.zero_point) for port in compiled.report.outputs]
        testing.assert_fully_delegated(shipped)
    assert macros(tmp_path / "model.h")["MODEL_OUTPUT0_TOLERANCE"] == "0"


def test_random_graphs_ship_right():
    graphs = [graph for _, graph in fuzz_shipped.graphs(12, 0)]
    assert max(map(fuzz_shipped.steps, graphs)) == 0

import pytest

from nxp_backend.ir import Activation, Op, Window
from nxp_backend.passes import optimize, tune
from nxp_backend.program.payload import MemoryGoal, plan_partitions, write_payload
from nxp_backend.targets import get_target
from nxp_backend.tflite import write
from nxp_backend.vendor import compile_for_npu
from testkit.judge import vela

from .checks import centred, ops, rewritten, start


def tuned(b, *outputs, target="imx93"):
    return rewritten(b, *outputs, target=target, by=tune)


def stem(b, x):
    return b.conv(x, 8, centred(3, 2))


def pooled_stem(b, x):
    return b.windowed(Op.MAX_POOL_2D, b.conv(x, 24, centred(3, 2)), windows=[centred(3, 2)] * 2)


def narrow_output(b, x):
    return b.conv(b.conv(x, None), 2)


def ghost(b, x):
    x = b.conv(x, 4, activation=Activation.RELU)
    return b.conv(b.concatenate([x, b.conv(x, None, centred(3), activation=Activation.RELU)], 3), 16, Window(1, 3))


def pyramid(b, x):
    return b.conv(b.windowed(Op.MAX_POOL_2D, b.conv(x, 64), windows=[centred(5)] * 2), 16)


def fire(b, x):
    joined = b.concatenate([b.conv(x, 64), b.conv(x, 64, centred(3))], 3)
    return b.conv(b.windowed(Op.MAX_POOL_2D, joined, windows=[Window(3, 2)] * 2), 16)


def patches(b, x):
    return b.conv(b.conv(x, 32, Window(4, 4)), 16)


def frames(b, x):
    return b.conv(x, 16, Window(1), Window(40, 16))


def dilated(b, x):
    return b.unary(Op.TANH, b.conv(x, 64, Window(1), Window(3, 1, 8)))


EXAMPLES = [
    (stem, (1, 96, 96, 3), 2),
    (pooled_stem, (1, 224, 224, 3), 2),
    (narrow_output, (1, 96, 96, 8), 1.3),
    (ghost, (1, 56, 56, 8), 1.3),
    (pyramid, (1, 12, 12, 16), 1.3),
    (fire, (1, 56, 56, 16), 1.1),
    (patches, (1, 32, 32, 3), 2),
    (frames, (1, 1, 1024, 1), 2),
    (dilated, (1, 1, 32, 64), 1.25),
]


@pytest.mark.parametrize(("build", "shape", "speedup"), EXAMPLES)
def test_vela_finds_it_faster(build, shape, speedup, tmp_path):
    b, x = start(shape)
    y = build(b, x)
    estimates = []
    for graph in (b.finish(y), tuned(b, y)):
        (tmp_path / "model.tflite").write_bytes(write(graph))
        estimates.append(vela(tmp_path / "model.tflite"))
    before, after = estimates
    assert after["cpu_operators"] == 0
    assert after["cycles"] * speedup < before["cycles"]


@pytest.mark.parametrize("slow", [(), (Op.SLICE,), (Op.MAX_POOL_2D,), (Op.SLICE, Op.MAX_POOL_2D)])
def test_an_estimate_keeps_only_the_rules_that_lower_it(slow):
    def counts(graph):
        return {op: sum(node.op is op for node in graph.nodes) for op in (Op.SLICE, Op.MAX_POOL_2D)}

    def estimate(graph):
        return sum(count if op in slow else -count for op, count in counts(graph).items())

    b, x = start((1, 56, 56, 3))
    graph = b.finish(pyramid(b, b.conv(x, 8, centred(3))))
    found = counts(tune(graph, get_target("imx93"), estimate))
    assert found == {Op.SLICE: 0 if Op.SLICE in slow else 2, Op.MAX_POOL_2D: 1 if Op.MAX_POOL_2D in slow else 2}


def test_vela_turns_down_bands_that_it_could_have_kept_in_its_fast_memory():
    b, x = start((1, 128, 128, 2))
    graph, target = b.finish(b.conv(b.conv(b.conv(x, 16, centred(3)), None, centred(3, 2)), 16)), get_target("imx93")
    plans = [plan_partitions([graph], target, MemoryGoal(is_thorough=asks))[0] for asks in (False, True)]
    by_rule, chosen = compile_for_npu([*map(write_payload, plans)], target)
    assert chosen.cycles * 2 < by_rule.cycles


@pytest.mark.parametrize("target", ["imxrt700", "mcxn94x"])
@pytest.mark.parametrize(("build", "shape"), [example[:2] for example in EXAMPLES])
def test_neutron_gets_only_what_its_own_cycle_model_favours(build, shape, target):
    b, x = start(shape)
    y, cycles = build(b, x), get_target(target).cycle_model.cycles
    before, after = b.finish(y), tuned(b, y, target=target)
    assert ops(after) == ops(before) or sum(map(cycles, after.nodes)) < sum(map(cycles, before.nodes))
    assert ops(after) != ops(before) or build is not frames


@pytest.mark.parametrize("window", [centred(3), centred(3, 2), Window(3, 2), centred(7, 2), Window(6, 2, 1, 2, 2)])
@pytest.mark.parametrize("shape", [(1, 56, 56, 3), (1, 57, 50, 3), (1, 97, 96, 2), (1, 47, 48, 4)])
def test_narrow_images_are_read_as_words(shape, window):
    b, x = start(shape)
    after = tuned(b, b.conv(x, 8, window))
    assert [node.op for node in after.users[x]] == [Op.RESHAPE]


@pytest.mark.parametrize("shape", [(1, 32, 32, 3), (1, 56, 56, 8), (2, 56, 56, 3)])
def test_other_images_are_read_as_they_are(shape):
    b, x = start(shape)
    assert ops(tuned(b, b.conv(x, 8, centred(3)))) == "CONV_2D"


@pytest.mark.parametrize(
    ("channels", "target", "second", "carried"),
    [
        (4, "imxrt700", Activation.RELU, True),
        (8, "imxrt700", Activation.RELU, False),
        (20, "imx93", Activation.NONE, True),
        (21, "imx93", Activation.NONE, False),
        (4, "imx93", Activation.RELU6, False),
    ],
)
def test_a_depthwise_convolution_carries_its_input_if_that_is_few_channels_it_does_not_clamp(
    channels, target, second, carried
):
    b, x = start((1, 6, 6, 8))
    x = b.conv(x, channels, activation=Activation.RELU)
    after = tuned(b, b.concatenate([x, b.conv(x, None, centred(3), activation=second)], 3), target=target)
    assert ops(after) == "CONV_2D DEPTHWISE_CONV_2D" + " CONCATENATION" * (not carried)


@pytest.mark.parametrize(("length", "dilation", "left"), [(16, 4, 1), (18, 4, 4), (16, 2, 2)])
def test_a_dilation_that_divides_the_sequence_becomes_its_rows(length, dilation, left):
    b, x = start((1, 1, length, 4))
    after = tuned(b, b.conv(x, 8, Window(1), Window(3, 1, dilation, 2 * dilation, 0)))
    assert [max(node["dilation"]) for node in after.nodes if node.op is Op.CONV_2D] == [left]


@pytest.mark.parametrize("shape", [(32, 32), (96, 96), (32, 1), (1, 32)])
def test_vela_takes_a_padded_convolution_of_a_wide_stride(shape, tmp_path):
    b, x = start((1, *shape, 3))
    y = b.conv(x, 8, *(Window(11, 4, 1, 2, 2) if size > 1 else Window(1) for size in shape))
    graph = rewritten(b, y, target="imx93", by=lambda graph, target: tune(optimize(graph, target), target))
    (tmp_path / "model.tflite").write_bytes(write(graph))
    assert vela(tmp_path / "model.tflite")["cpu_operators"] == 0

"""The stand-ins for unsafe and assumed forms, against TFLite Micro's reference kernels."""

import numpy as np
import pytest

from nxp_backend.errors import UnsupportedError
from nxp_backend.ir import Builder, Op, Padding, Quantization, Window
from nxp_backend.passes import safe_forms
from nxp_backend.targets import TARGETS, get_target, micro_refusal, unsafe_form
from nxp_backend.targets.libraries import LIBRARY_LIMITS
from nxp_backend.tflite import write
from testkit.micro import run_micro
from testkit.random_graphs import assert_same
from testkit.single_operators import random_array, random_case

from .checks import Q, centred, ops


def made_safe(graph, target="imxrt700"):
    chip = get_target(target)
    after = safe_forms(graph, chip)
    assert not any(map(unsafe_form, after.nodes)), str(after)
    if not any(map(chip.refusal, graph.nodes)):
        assert not any(chip.refusal(node) for node in after.nodes if node.op is not Op.RESHAPE), str(after)
    arrays = [random_array(np.random.default_rng(index), x) for index, x in enumerate(graph.inputs)]
    assert_same(run_micro(write(graph), *arrays), run_micro(write(after), *arrays), str(after))
    return after


def one(op, *shapes, q=Q, **options):
    b = Builder()
    return b.finish(b.emit(op, *(b.input(shape, q, np.float32) for shape in shapes), **options))


def pool(shape, window, op=Op.MAX_POOL_2D):
    b = Builder()
    return b.finish(b.windowed(op, b.input(shape, Q), windows=[window] * 2))


@pytest.mark.parametrize("op", [*sorted(LIBRARY_LIMITS), Op.QUANTIZE, Op.REDUCE_MAX])
def test_every_form_keeps_every_bit(op):
    changed = 0
    for seed in range(60):
        graph, _ = random_case(op, seed, 16 if seed % 4 == 0 and op is not Op.PRELU else 8)
        if not micro_refusal(graph.nodes[0]):
            changed += made_safe(graph, list(TARGETS)[seed % 3]) is not graph
    assert changed


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (one(Op.TRANSPOSE, (1, 2, 3, 4, 5), perm=(0, 1, 3, 4, 2)), "TRANSPOSE"),
        (one(Op.TRANSPOSE, (2, 3, 2, 3, 2), perm=(4, 2, 0, 3, 1)), "TRANSPOSE " * 3),
        (one(Op.TRANSPOSE, (2, 70000), perm=(1, 0)), "TRANSPOSE"),
        (one(Op.PAD, (2, 3, 2, 3, 2), pads=((0, 0), (1, 2), (0, 0), (1, 0), (0, 1)), value=3), "PAD"),
        (one(Op.PAD, (2, 3, 2, 3, 2), pads=((1, 2),) * 5, value=3), "PAD " * 5),
        (one(Op.MINIMUM, (3, 2), (2, 3, 4, 3, 2)), "MINIMUM"),
        (one(Op.MAXIMUM, (2, 3, 4, 3, 2), (2, 1, 4, 1, 2)), "SLICE SLICE MAXIMUM " * 2 + "CONCATENATION"),
        (one(Op.MAXIMUM, (4, 5, 6), (4, 1, 1)), "MAXIMUM"),
        (one(Op.MEAN, (2, 3, 4, 5), axes=(0, 1, 2), keep_dims=False), "MEAN"),
        (one(Op.SUM, (2, 3, 2, 3, 2), axes=(0, 2, 4), keep_dims=True), "TRANSPOSE TRANSPOSE SUM"),
        (one(Op.REDUCE_MIN, (3, 40), axes=(1,), keep_dims=False), "MUL REDUCE_MAX MUL"),
        (one(Op.REDUCE_MIN, (3, 40), q=None, axes=(1,), keep_dims=False), "MUL REDUCE_MAX MUL"),
        (one(Op.MAXIMUM, (1,), (9,), q=None), "MAXIMUM"),
        (one(Op.PAD, (9,), q=None, pads=((1, 2),), value=0.5), "PAD"),
        (pool((30, 4, 4, 3), Window(2, 2)), "MAX_POOL_2D"),
        (pool((30, 4, 4, 3), Window(4), Op.AVERAGE_POOL_2D), "AVERAGE_POOL_2D"),
        (pool((2, 4, 4, 3), centred(3)), "SLICE MAX_POOL_2D " * 2 + "CONCATENATION"),
        (pool((11, 4, 4, 3), centred(3), Op.AVERAGE_POOL_2D), "TRANSPOSE AVERAGE_POOL_2D TRANSPOSE"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_form_takes_few_operators(graph, expected):
    assert [op for op in ops(made_safe(graph)).split() if op != "RESHAPE"] == expected.split()


@pytest.mark.parametrize(
    ("graph", "target"),
    [
        (one(Op.QUANTIZE, (4, 64), quantization=Quantization.of(0.013, 9)), "imxrt700"),
        (one(Op.MAXIMUM, (1, 1, 67, 8), (1, 5, 67, 8)), "imxrt700"),
        (one(Op.PRELU, (36, 409), (409,), quantization=Quantization.of(0.03, -20)), "imxrt700"),
        (one(Op.MINIMUM, (9, 64), (9, 64)), "mcxn94x"),
        (one(Op.REDUCE_MIN, (3, 4, 5, 6), axes=(0, 2), keep_dims=True), "mcxn94x"),
    ],
)
def test_an_assumed_form_gives_way_to_documented_ones(graph, target):
    assumes = get_target(target).assumes
    assert assumes(graph.nodes[0]) and not any(map(assumes, made_safe(graph, target).nodes))


def test_a_safe_graph_is_left_as_it_is():
    graph = one(Op.AVERAGE_POOL_2D, (1, 4, 4, 3), kernel=(2, 2), stride=(1, 1), padding=Padding.SAME)
    assert safe_forms(graph, get_target("imx93")) is graph


def test_a_form_with_no_stand_in_is_refused():
    with pytest.raises(UnsupportedError, match="PRELU on a board's CPU needs int8 or float"):
        safe_forms(random_case(Op.PRELU, 0, 16)[0], get_target("imxrt700"))

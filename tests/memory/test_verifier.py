"""Plans made by hand, with one fault each."""

import pytest

from nxp_backend.errors import GraphError
from nxp_backend.ir import Accessor, Arena, Op
from nxp_backend.memory import verify_arena

from .nets import Net

SHAPE = (1, 4, 4, 4)


def check(graph, *places, size=1024, contiguous=True):
    """A place for each input and then each node: an offset, or an accessor."""
    tensors = [*graph.inputs, *(node.output for node in graph.nodes)]
    pairs = zip(tensors, places, strict=True)
    accessors = {t: at if isinstance(at, Accessor) else Accessor.dense(at, t.shape) for t, at in pairs}
    verify_arena(graph, Arena(size, accessors), contiguous)


def residual():
    net = Net()
    x = net.image(4, 4, 4)
    return net.finish(net.emit(Op.ADD, x, net.conv(net.emit(Op.ABS, x), 4)))


def test_sound_plans_pass():
    check(residual(), 0, 64, 128, 64)
    check(residual(), 0, 64, 128, 128)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ((0, 0, 128, 64), r"operator 0 \(ABS\) overwrites"),  # in place over a tensor with a later reader
        ((0, 64, 64, 128), r"operator 1 \(CONV_2D\) overwrites"),
        ((0, 64, 128, 144), r"operator 2 \(ADD\) overwrites"),  # in place, but shifted
        ((0, 64, 128, 976), "outside the arena"),
        ((0, 64, 136, 64), "contiguous and aligned"),
        ((0, Accessor.dense(64, (64,)), 128, 64), "no accessor that fits"),
    ],
)
def test_faults_are_named(places, message):
    with pytest.raises(GraphError, match=message):
        check(residual(), *places)


def test_interleaved_views_are_told_from_overlapping_ones():
    def wide(offset):
        return Accessor(offset, SHAPE, (0, 32, 8, 1))

    check(residual(), 0, wide(64), wide(68), 256, contiguous=False)
    with pytest.raises(GraphError, match="operator 1"):
        check(residual(), 0, wide(64), wide(67), 256, contiguous=False)
    with pytest.raises(GraphError, match="overlaps itself"):
        check(residual(), 0, Accessor(64, SHAPE, (0, 8, 4, 1)), 128, 256, contiguous=False)


def test_a_view_keeps_its_bytes_alive_after_its_source():
    net = Net()
    x = net.image(4, 4, 4)
    rows = net.narrow(x, 1, 2, 2)
    graph = net.finish(net.emit(Op.ADD, rows, net.conv(rows, 4)))
    check(graph, 0, 32, 0, 64)
    with pytest.raises(GraphError, match="operator 1"):
        check(graph, 0, 32, 16, 64)


def test_a_concatenation_does_not_copy_over_its_other_input():
    net = Net()
    graph = net.finish(net.concatenate([net.image(4, 4, 4), net.image(4, 4, 4)], 1))
    check(graph, 0, 64, 0)
    with pytest.raises(GraphError, match="CONCATENATION"):
        check(graph, 64, 0, 0)
    with pytest.raises(GraphError, match="input 1"):
        check(graph, 0, 48, 128)


def test_a_pad_needs_a_whole_row_of_lead():
    net = Net()
    graph = net.finish(net.pad(net.image(4, 4, 4), [(0, 0), (0, 0), (1, 0), (0, 0)]))
    check(graph, 32, 0)
    with pytest.raises(GraphError, match="PAD"):
        check(graph, 16, 0)

"""The routes that an export script takes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

import nxp_backend
from nxp_backend.runtime import read
from testkit import zoo
from testkit.harness import (
    Function,
    assert_close,
    assert_equal,
    channels_last,
    compile_fast,
    export_script,
    float_results,
    quantized_by_pt2e,
)

from .pitfalls import cases, skewed

IMAGE = [(1, 4, 8, 8)]
TOP_K = torch.ops.aten.topk
both_routes = pytest.mark.parametrize("route", ["lower", "to_backend"])


def check(model, data, pte):
    loaded = nxp_backend.load(pte)
    assert_close(float_results(model, data), [loaded.run(*sample) for sample in data], decibels=22)
    return read(pte).methods["forward"]


def classifier():
    torch.manual_seed(0)
    features = nn.Conv2d(4, 8, 3, 2, 1), nn.ReLU(), nn.Dropout(), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardtanh()
    return nn.Sequential(*features, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 6)).eval()


@both_routes
@pytest.mark.parametrize("layout", [tuple, channels_last])
def test_a_cnn_is_one_partition(route, layout):
    model = nn.Sequential(classifier(), nn.Hardswish(), nn.Linear(6, 6), nn.SiLU(), nn.Softmax(1)).eval()
    data = [layout(sample) for sample in zoo.samples(IMAGE, 8)]
    pte, partitioner = export_script(model, data, route)
    method = check(model, data, pte)
    assert (len(method.partitions), list(method.cpu_operators), partitioner.cpu_operators) == (1, [], [])
    transposes = [node for node in method.partitions[0].model.graph.nodes if node.op == "TRANSPOSE"]
    assert len(transposes) == (layout is tuple)


@both_routes
@pytest.mark.parametrize("per_channel", [False, True])
def test_another_quantizers_graph_is_taken(route, per_channel):
    model, data = classifier(), zoo.samples(IMAGE, 8)
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=per_channel))
    pte, partitioner = export_script(model, data, route, quantizer=quantizer)
    assert partitioner.cpu_operators == []
    assert len(check(model, data, pte).partitions) == 1


@both_routes
@pytest.mark.parametrize("layout", [tuple, channels_last])
def test_a_second_partitioner_gets_the_rest(route, layout):
    model, data = classifier()[:6].eval(), [layout(sample) for sample in zoo.samples(IMAGE, 8)]
    quantizer = nxp_backend.NxpQuantizer(keep_on_cpu="3")
    pte, partitioner = export_script(model, data, route, quantizer=quantizer, after=[XnnpackPartitioner()])
    method = check(model, data, pte)
    assert (len(method.partitions), set(method.other_delegates)) == (2, {"XnnpackBackend"})
    assert [(left.module, left.reason) for left in partitioner.cpu_operators] == [("3", "keep_on_cpu names 3")]


@both_routes
def test_a_cpu_operator_inside_a_residual_makes_no_cycle(route):
    model = Function(lambda f, g, x: (y := f(x)) + g(y.topk(8)[0]), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))
    data = zoo.samples(IMAGE, 8)
    pte, partitioner = export_script(model, data, route, quantizer=nxp_backend.NxpQuantizer(keep_on_cpu=TOP_K))
    assert len(check(model, data, pte).partitions) == 2
    (left,) = partitioner.cpu_operators
    assert (left.operator, left.source.split(":")[0]) == ("aten.topk", "harness.py")
    assert "keep_on_cpu" in left.reason


def test_branches_that_do_not_depend_on_each_other_share_partitions():
    def body(f, g, x):
        return tuple(layer(layer(x).topk(8)[0]) for layer in (f, g))

    model = Function(body, nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))
    compiled, data = compile_fast(model, IMAGE, keep_on_cpu=TOP_K)
    assert len(check(model, data, compiled.pte).partitions) == 2


@both_routes
def test_no_partition_holds_only_reshapes(route):
    class Reshapes(nn.Module):
        def forward(self, x):
            encoding, ops = (0.02, 0, -128, 127, torch.int8), torch.ops.quantized_decomposed
            x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *encoding), *encoding).flatten()
            return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *encoding), *encoding)

    program, partitioner = torch.export.export(Reshapes(), zoo.samples(IMAGE, 1)[0]), nxp_backend.NxpPartitioner()
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner] if route == "lower" else None)
    edge = edge if route == "lower" else edge.to_backend(partitioner)
    assert not read(edge.to_executorch().buffer).methods["forward"].partitions
    assert "does no work" in partitioner.cpu_operators[0].reason


def test_a_float_graph_stays_on_the_cpu_with_that_reason():
    partitioner = nxp_backend.NxpPartitioner()
    program = torch.export.export(nn.Linear(4, 4).eval(), (torch.randn(1, 4),))
    to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert "quantized" in partitioner.cpu_operators[0].reason


@pytest.mark.parametrize(
    ("rest", "operator"), [(lambda y: F.pad(y, (1, 2)), torch.ops.aten.pad), (lambda y: y.topk(2, 1)[0], TOP_K)]
)
def test_to_backend_refuses_to_leave_a_cpu_kernel_that_would_give_wrong_values(rest, operator):
    model = Function(lambda f, x: rest(f(x)), nn.Conv2d(4, 4, 1))
    data = [channels_last(sample) for sample in zoo.samples(IMAGE, 8)]
    quantizer = nxp_backend.NxpQuantizer(keep_on_cpu=operator)
    with pytest.raises(nxp_backend.ModelError, match="to_edge_transform_and_lower"):
        export_script(model, data, "to_backend", quantizer=quantizer)
    check(model, data, export_script(model, data, "lower", quantizer=quantizer)[0])


def test_a_global_average_of_a_channels_last_image_is_delegated_by_to_backend():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4)).eval()
    data = [channels_last(sample) for sample in zoo.samples(IMAGE, 8)]
    pte, partitioner = export_script(model, data, "to_backend")
    assert (len(check(model, data, pte).partitions), partitioner.cpu_operators) == (1, [])


def test_a_partitioner_can_be_used_again_after_an_error():
    data, partitioner = zoo.samples([(2, 4)], 2), nxp_backend.NxpPartitioner()
    good = torch.export.export(quantized_by_pt2e(nn.Linear(4, 4), data), data[0])
    bad = torch.export.export(nn.Linear(4, 4), data[0], dynamic_shapes=({0: torch.export.Dim("batch")},))
    with pytest.raises(nxp_backend.ModelError, match="dynamic"):
        to_edge_transform_and_lower({"good": good, "bad": bad}, partitioner=[partitioner])
    assert read(to_edge(good).to_backend(partitioner).to_executorch().buffer).methods["forward"].partitions


def test_a_partitions_first_result_may_be_a_scalar():
    model, data = Function(lambda x: (x.relu().mean(), x.tanh())), zoo.samples([(2, 5)], 4)
    assert not check(model, data, export_script(model, data)[0]).cpu_operators


def test_several_methods():
    models, data = {"forward": classifier(), "features": classifier()[:2].eval()}, zoo.samples(IMAGE, 8)
    programs = {
        name: torch.export.export(nxp_backend.quantize(m, data, effort="fast"), data[0]) for name, m in models.items()
    }
    pte = to_edge_transform_and_lower(programs, partitioner=[nxp_backend.NxpPartitioner()]).to_executorch().buffer
    for name, model in models.items():
        assert len(read(pte).methods[name].partitions) == 1
        compiled = nxp_backend.compile(model, data, effort="fast")
        assert_equal(compiled.run(*data[0]), nxp_backend.load(pte).run(*data[0], method=name))


def test_the_edge_program_runs_in_pytorch_as_the_pte_does():
    data = zoo.samples(IMAGE, 2)
    program = torch.export.export(quantized_by_pt2e(classifier(), data), data[0])
    before = str(program.graph)
    edge = to_edge_transform_and_lower(program, partitioner=[nxp_backend.NxpPartitioner()])
    assert str(program.graph) == before
    eager = edge.exported_program().module()(*data[0])
    assert_equal([eager], nxp_backend.load(edge.to_executorch().buffer).run(*data[0]))


def test_calibration_in_an_export_script_leaves_the_models_state_alone():
    model, shapes = cases()["state_updated_through_cat"]
    before, (sample,) = copy.deepcopy(model.state_dict()), zoo.samples(shapes, 1)
    prepare_pt2e(torch.export.export(model, sample).module(), nxp_backend.NxpQuantizer())(*sample)
    assert_equal(before, model.state_dict())


@pytest.mark.parametrize(
    "layers",
    [
        (nn.Conv2d(4, 4, 1), lambda f, n, m, x: n(f(x)) + m(f(x.relu()))),
        (nn.ConvTranspose2d(4, 4, 2, groups=2), lambda f, n, m, x: n(f(x))),
    ],
    ids=["shared_weights", "grouped_transposed"],
)
def test_batch_norm_is_folded_only_where_that_is_right(layers):
    model = Function(layers[1], layers[0], skewed(nn.BatchNorm2d(4)), skewed(nn.BatchNorm2d(4)))
    data = zoo.samples(IMAGE, 4)
    for quantized in (quantized_by_pt2e(model, data), nxp_backend.quantize(model, data, effort="fast")):
        assert_close(float_results(model, data), float_results(quantized, data))


def test_a_clamp_does_not_set_the_range_of_a_sum_that_is_read_whole():
    def rounded(x, scale):
        settings = scale, 0, -128, 127, torch.int8
        integers = torch.ops.quantized_decomposed.quantize_per_tensor(x, *settings)
        return torch.ops.quantized_decomposed.dequantize_per_tensor(integers, *settings)

    def body(x, y):
        total = rounded(x, 1 / 32) + rounded(y, 1 / 32)
        fine = total.clamp(-0.25, 0.25)
        return rounded(fine, 1 / 512), rounded(total - fine, 1 / 16)

    compiled, data = compile_fast(Function(body), [(1, 64), (1, 64)])
    assert_close(float_results(Function(body), data), [compiled.run(*sample) for sample in data])

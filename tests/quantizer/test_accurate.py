"""`effort="accurate"`."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import nxp_backend
from nxp_backend.quantizer import pipeline
from nxp_backend.quantizer.encodings import held_by, nearest
from nxp_backend.quantizer.equalization import step as equalization
from nxp_backend.quantizer.layers import find_layers
from nxp_backend.quantizer.rounding import compensated
from nxp_backend.quantizer.tuning import tuned
from nxp_backend.targets import get_target
from testkit.harness import (
    Function,
    assert_close,
    assert_equal,
    assert_equals_micro,
    assert_whole,
    compile_fast,
    float_results,
    operators,
)
from testkit.zoo import samples

from .models import IMAGE, decibels, excited, separable, skew, without_rounding


def between(body, decades=0.5):
    """Skewed channels go through `body`, which must keep them in place."""
    torch.manual_seed(0)
    first, last = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1, bias=False)
    skew(first, last, decades=decades)
    return Function(lambda first, last, x: last(body(first(x))), first, last)


def residual():
    torch.manual_seed(0)
    first, branch, last = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 4, 1, bias=False)
    factors = skew(first, branch, last)
    with torch.no_grad():
        branch.weight.transpose(0, -1).mul_(factors), branch.bias.mul_(factors)
    return Function(lambda first, branch, last, x: last(((y := first(x)) + branch(y)).relu()), first, branch, last)


def shuffled():
    torch.manual_seed(0)
    left, right, last = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1), nn.Conv2d(8, 4, 1, bias=False)
    with torch.no_grad():
        right.weight.div_(100), right.bias.div_(100), last.weight[:, 1::2].mul_(100)

    def body(left, right, last, x):
        joined = torch.cat([left(x).relu(), right(x).relu()], 1)
        return last(joined.view(1, 2, 4, 10, 10).transpose(1, 2).reshape(1, 8, 10, 10))

    return Function(body, left, right, last)


def stack(first, last, activation=nn.ReLU):
    skew(first, last)
    return nn.Sequential(first, activation(), last).eval()


def saturating():
    """The largest channels sit at ReLU6's bound much of the time, and the others are tiny."""
    model = separable(nn.ReLU6(), decades=3)
    with torch.no_grad():
        model[0].weight.mul_(12), model[2].weight.div_(12)
    return model


torch.manual_seed(0)
SKEWED = {
    "relu": separable(nn.ReLU()),
    "relu6": saturating(),
    "prelu": separable(nn.PReLU(16)),
    "hardswish": separable(nn.Hardswish()),
    "silu": separable(nn.SiLU()),
    "residual": residual(),
    "shuffled": shuffled(),
    "excited": excited(),
    "pooled_and_padded": between(lambda x: F.pad(F.avg_pool2d(F.max_pool2d(x, 2), 2, 1), (1, 0, 0, 1)), 2),
    "split_and_joined": between(lambda x: torch.cat([part.relu() for part in x.split([3, 5], 1)], 1), 2),
    "transposed": stack(nn.ConvTranspose2d(3, 8, 2, 2), nn.ConvTranspose2d(8, 2, 2, 2, bias=False)),
    "linear": stack(nn.Linear(10, 12), nn.Linear(12, 10, bias=False), nn.LeakyReLU),
}
# No equalization scale propagates through these.
PINNED = {
    "offset": between(lambda x: x + 0.01),
    "padded_with_a_value": between(lambda x: F.pad(x, (1, 1), value=0.01)),
    "two_sided_clamp": between(lambda x: x.clamp(-0.1, 0.1)),
    "square": between(lambda x: x * x),
    "mean_over_channels": between(lambda x: x - x.mean(1, keepdim=True)),
    "sum_across_axes": between(lambda x: x + x.transpose(1, 2)),
    "layer_on_another_axis": between(lambda x: F.linear(x, torch.eye(8).flip(0))),
    "read_on_the_cpu": between(lambda x: x + x.cumprod(3) * 0.01),
    "clamp_as_a_gate": between(lambda x: x.relu() * (x.mean((2, 3), keepdim=True) + 0.5).clamp(0, 1)),
    "also_an_output": Function(lambda a, b, x: (y := a(x).relu(), b(y)), nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1)),
}


def compiled_for(model, shapes=IMAGE, count=16, **options):
    return nxp_backend.compile(model, samples(shapes, count), **options)


@pytest.mark.parametrize("name", SKEWED)
def test_equalization_recovers_skewed_channels(name):
    model = SKEWED[name]
    fast, compiled = compile_fast(model, IMAGE, min_sqnr_db=None)[0], compiled_for(model)
    assert_whole(compiled)
    assert decibels(model, compiled) > max(decibels(model, fast) + 8, 27)
    extra = {"hardswish": 1, "silu": 1, "excited": 1}.get(name, 0)
    assert len(operators(compiled)) <= len(operators(fast)) + extra
    assert_equals_micro(compiled)
    compiled.validate(samples(IMAGE, 1))


@pytest.mark.parametrize("name", [*PINNED, "relu6", "hardswish", "excited"])
def test_without_its_rounding_the_equalized_graph_computes_the_same(name, monkeypatch):
    """The integers of the weights still round, so this is checked to their precision, with activations in float."""
    monkeypatch.setattr(pipeline, "_ALLOWANCE_DB", torch.inf)
    monkeypatch.setattr(pipeline, "tuned", lambda recipe, *_: recipe)
    model, data = {**SKEWED, **PINNED}[name], samples(IMAGE, 8)
    runner = without_rounding(nxp_backend.quantize(model, data, min_sqnr_db=None))
    assert_close(float_results(model, data), [runner(sample) for sample in data], decibels=35)


def test_no_operator_is_spent_where_channels_are_alike():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Hardswish(), nn.Conv2d(8, 8, 3), nn.SiLU(), nn.Conv2d(8, 4, 1)).eval()
    assert operators(compiled_for(model)) == operators(compile_fast(model, IMAGE)[0])


def test_an_average_of_sparse_values_gets_its_own_scale():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4, False))
    nn.init.constant_(model[0].bias, -0.8)
    fast, compiled = compile_fast(model, IMAGE)[0], compiled_for(model)
    assert "AVERAGE_POOL_2D" in {*operators(fast)} - {*operators(compiled)}
    assert decibels(model, compiled) > decibels(model, fast) + 8


def test_linear_weights_get_a_scale_for_each_channel_only_where_that_pays():
    def scales(model):
        nodes = compiled_for(model, [(1, 64)]).partitions[0].plan.graph.nodes
        return [len(node.inputs[1].q.scales) for node in nodes if node.op == "FULLY_CONNECTED"]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 4)).eval()
    assert scales(model) == [1, 1]
    with torch.no_grad():
        model[0].weight[0] *= 100
    assert scales(model) == [16, 1]


def test_tensors_that_add_little_noise_get_headroom_for_louder_data():
    model, louder = SKEWED["relu"], [(x * 1.25,) for (x,) in samples(IMAGE, 16)]
    fast, compiled = compile_fast(model, IMAGE, 16, min_sqnr_db=None)[0], compiled_for(model)
    clipped = [sum(layer.clipped for layer in each.diagnose(louder).layers[1:]) for each in (fast, compiled)]
    assert clipped[1] < clipped[0] / 4


def ranges_for_rare_inputs(model, monkeypatch):
    """For each layer's result, how many times as high it may go for them."""
    recipe, calibration = plain_recipe(model, samples([(1, 3, 6, 6)], 32))

    def tops():
        result = equalization.equalized(recipe, calibration.data, get_target("imxrt700"), calibration)
        return torch.tensor([held_by(result.encoding(layer.node))[1] for layer in recipe.layers])

    wider = tops()
    monkeypatch.setattr(equalization, "for_rare_inputs", lambda *_: ())
    return (wider + 1e-3) / (tops() + 1e-3)


@pytest.mark.parametrize("is_pooled", [True, False])
def test_small_images_get_room_for_rare_inputs_only_before_an_average(is_pooled, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.GELU(), *[nn.AdaptiveAvgPool2d(1)] * is_pooled, nn.Conv2d(8, 4, 1))
    hidden, output = ranges_for_rare_inputs(model, monkeypatch)
    assert (1.2 < hidden < 2.01 if is_pooled else hidden == 1) and output == 1


def test_an_activation_that_never_fired_has_room_to_wake(monkeypatch):
    torch.manual_seed(0)
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 4, 1), nn.SiLU(), nn.Conv2d(4, 3, 1), nn.Sigmoid())
    nn.init.constant_(gate[1].bias, -4)
    hidden, _ = ranges_for_rare_inputs(Function(lambda gate, x: x * gate(x), gate), monkeypatch)
    assert hidden > 1000


def test_a_channel_that_rests_at_one_value_gets_a_step_there(monkeypatch):
    torch.manual_seed(0)
    first, last = nn.Conv2d(1, 8, 1), nn.Conv2d(8, 8, 1)
    model = nn.Sequential(first, nn.ReLU(), last)
    nn.init.uniform_(first.bias, 0.02, 0.1), nn.init.ones_(first.weight)
    data = [(x * (x > 2.5),) for (x,) in samples([(1, 1, 20, 20)], 12)]  # flat, but for a few spikes
    recipe, calibration = plain_recipe(model, data)
    tensor = recipe.layers[1].source

    def miss():
        tuned = equalization.equalized(recipe, calibration.data, get_target("imx93"), calibration)
        return (tuned.rounded(tensor, rest := first.bias.detach().view(1, -1, 1, 1)) - rest).norm()

    with_tuning = miss()
    monkeypatch.setattr(equalization, "aligned", lambda module, model, gains, *_: gains)
    assert with_tuning < miss() / 2


def test_headroom_never_takes_a_variance_below_zero(monkeypatch):
    monkeypatch.setattr(pipeline, "_ALLOWANCE_DB", torch.inf)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 32), nn.LayerNorm(32), nn.Linear(32, 4)).eval()
    (root,) = (node for node in compiled_for(model).partitions[0].plan.graph.nodes if node.op == "RSQRT")
    assert root.inputs[0].q.zero_point == -128


def test_weights_that_are_used_many_times_are_still_stored_once():
    torch.manual_seed(0)
    model = Function(lambda layer, x: layer(layer(layer(x).relu()).relu()), nn.Linear(64, 64))
    assert len(compiled_for(model, [(1, 64)]).partitions[0].tflite) < 2 * 64 * 64


def plain_recipe(model, data):
    quantized = nxp_backend.compile(model.eval(), data, effort="fast", min_sqnr_db=None)._job
    recipe = quantized.recipe
    return replace(recipe, layers=find_layers(recipe.scheme, recipe.constants)), quantized.calibration


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(8, 8, 5, 2, 2, groups=8), (1, 8, 9, 9)),
        (nn.Conv2d(16, 6, (2, 5), padding="same", dilation=(2, 1), groups=2), (1, 16, 6, 6)),
        (nn.Conv1d(400, 4, 3), (400, 40)),
        (nn.Linear(100, 7), (3, 5, 100)),
    ],
)
def test_rounding_makes_up_for_its_own_errors(layer, shape):
    data = [(x * 0.1 + number % 5,) for number, (x,) in enumerate(samples([shape], 24))]  # inputs that move together
    recipe, calibration = plain_recipe(nn.Sequential(layer), data[:20])
    rounded = compensated(recipe, calibration.data).real_weights()[recipe.layers[0].weight]
    errors = [
        sum((torch.func.functional_call(layer, {"weight": weight}, x) - layer(x)).square().sum() for (x,) in data[20:])
        for weight in (rounded, nearest(layer.weight, recipe.scheme.weights[recipe.layers[0].weight]).real)
    ]
    assert errors[0] < errors[1] / 5


def test_bias_correction_removes_the_error_in_the_mean():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 8, 1))
    data = [(x + 20,) for (x,) in samples(IMAGE, 8)]
    recipe, calibration = plain_recipe(model, data)
    rounded = compensated(recipe, calibration.data)
    errors = [
        torch.cat([each.runner()(sample)[0] - model(*sample) for sample in data]).mean((0, 2, 3)).norm()
        for each in (recipe, replace(rounded, shifts={}), rounded)
    ]
    assert errors[2] < min(errors[:2]) / 4


def test_bias_tuning_cancels_errors_that_add_up_in_the_outputs():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU(), nn.Conv2d(8, 16, 12))
    model[2].weight.data = torch.randn(16, 8, 1, 1).repeat(1, 1, 12, 12) / 144
    data = samples([(1, 1, 12, 12)], 96)
    recipe, calibration = plain_recipe(model, data[:64])
    first, last = recipe.layers
    recipe = replace(recipe, shifts={first.node: torch.full((8,), recipe.encoding(last.source).scale / 8)})
    errors = [
        torch.cat([each.runner()(sample, each.observe)[0] - model(*sample) for sample in data[64:]]).mean(0).norm()
        for each in (recipe, tuned(recipe, calibration.data))
    ]
    assert errors[1] < errors[0] / 1.5
    assert all(parameter.grad is None for parameter in model.parameters())


def test_tuning_goes_on_past_a_root_of_zero():
    torch.manual_seed(0)
    model = Function(lambda a, b, x: b(a(x).square().sqrt()), nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1))
    recipe, calibration = plain_recipe(model, samples(IMAGE, 8))
    shifts = tuned(recipe, calibration.data).shifts
    assert all(shift.isfinite().all() for shift in shifts.values()) and shifts[recipe.layers[1].node].any()


def test_a_summand_is_clipped_where_the_relu_after_the_sum_hides_it():
    torch.manual_seed(0)
    skip, branch, last = nn.Conv2d(3, 8, 1), nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1)
    with torch.no_grad():  # it goes far below zero, and is above for one value in six
        branch.weight.mul_(10), branch.bias.copy_(-branch.weight.flatten(1).norm(dim=1))
    model = Function(lambda skip, branch, last, x: last((skip(x).relu() + branch(x)).relu()), skip, branch, last)
    compiled = compiled_for(model, count=32)
    assert_whole(compiled)
    (total,) = (node for node in compiled.partitions[0].plan.graph.nodes if node.op == "ADD")
    assert total.inputs[1].q.zero_point < -40
    assert decibels(model, compiled) > 30
    (layer,) = (layer for layer in compiled.diagnose().layers if layer.module == "layers.1")
    assert layer.clipped == 0 and layer.sqnr_db > 30


def test_a_step_that_hurts_is_dropped(monkeypatch):
    model = SKEWED["relu"]
    without = compiled_for(model, leave_out=["tune"]).partitions[0].tflite
    monkeypatch.setattr(pipeline, "tuned", lambda r, *_: replace(r, shifts={r.layers[-1].node: torch.ones(4)}))
    assert compiled_for(model).partitions[0].tflite == without


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.cell = nn.Sequential(nn.Linear(6, 8), nn.ReLU()), nn.GRUCell(8, 8)
        self.register_buffer("state", torch.zeros(1, 8))

    def forward(self, x):
        self.state.copy_(self.cell(self.enter(x), self.state))
        return self.state * 2


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 4), nn.Linear(4, 2)
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        y = self.head(x + self.table(self.position))
        self.position.add_(1)
        return y


torch.manual_seed(0)
UNUSUAL = {
    "counting": (Positioned(), samples([(1, 4)], 16)),
    "an_empty_image": (
        Function(lambda a, x, none: a(torch.cat([x, none], 1)), nn.Conv2d(3, 4, 3)),
        samples([(1, 3, 16, 16), (1, 0, 16, 16)], 8),
    ),
    "stateful": (Smoother(), samples([(1, 6)], 12)),
    "transformer": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), samples([(1, 5, 8)], 8)),
    "tokens": (
        nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)),
        [*torch.randint(9, (8, 1, 1, 6))],
    ),
    "one_sample": (separable(nn.ReLU())[2:], samples([(1, 16, 5, 5)], 1)),
    "the_same_sample": (SKEWED["relu6"], samples(IMAGE, 1) * 8),
    "all_zero": (nn.Sequential(nn.Linear(4, 4, False), nn.ReLU(), nn.Linear(4, 2, False)), [(torch.zeros(1, 4),)] * 8),
    "no_layers": (Function(lambda x: x.relu() + x), samples([(5,)], 8)),
    "images_and_more": (
        Function(lambda a, x, mask, gain: a(x * mask).mean((2, 3)) * gain, nn.Conv2d(3, 4, 3)),
        [(x, (x[:, :1] > 0).float(), x[0, 0, 0, :4]) for (x,) in samples([(1, 3, 16, 17)], 8)],
    ),
    "unbatched": (nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)), samples([(4,)], 8)),
    "nothing_for_the_npu": (Function(lambda x: torch.atan2(x, x)), samples([(5,)], 8)),
    "no_derivative": (
        Function(lambda a, x: torch.heaviside(a(x) + 9, x) * a(x), nn.Linear(4, 4)),
        samples([(1, 4)], 8),
    ),
}


@pytest.mark.parametrize(("name", "activations"), [(name, "mixed") for name in UNUSUAL] + [("stateful", "int8")])
def test_unusual_models_and_data(name, activations):
    model, data = UNUSUAL[name]
    data = [tuple(sample) for sample in data]
    compiled = nxp_backend.compile(model.eval(), iter(data), "imx93", activations=activations)
    assert_close(float_results(model, data), [compiled.run(*sample) for sample in data])
    assert sum(layer.loss for layer in compiled.diagnose().layers) == pytest.approx(
        int(name not in ("all_zero", "nothing_for_the_npu"))
    )


def test_the_same_data_gives_the_same_bytes_in_any_grad_mode():
    first = compiled_for(SKEWED["silu"]).partitions[0].tflite
    torch.rand(3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert compiled_for(SKEWED["silu"]).partitions[0].tflite == first


@pytest.mark.parametrize(("name", "activations"), [("excited", "int8"), ("hardswish", "mixed")])
def test_an_export_script_gets_the_same_from_one_call(name, activations):
    model, data = SKEWED[name], samples(IMAGE, 16)
    quantized = nxp_backend.quantize(model, data, "imx93", activations=activations)
    partitioner = nxp_backend.NxpPartitioner(target="imx93")
    edge = to_edge_transform_and_lower(torch.export.export(quantized, data[0]), partitioner=[partitioner])
    loaded = nxp_backend.load(edge.to_executorch().buffer)
    assert_equal(compiled_for(model, target="imx93", activations=activations).run(*data[0]), loaded.run(*data[0]))


def test_any_step_can_be_left_out():
    model, names = SKEWED["relu"], [step.__name__ for step in pipeline.STEPS]
    compiled_for = partial(nxp_backend.compile, calibration=samples(IMAGE, 16), activations="int8")
    fast = compiled_for(model, effort="fast", min_sqnr_db=None).partitions[0].tflite
    assert compiled_for(model, leave_out=names, min_sqnr_db=None).partitions[0].tflite == fast
    assert compiled_for(model, leave_out={*names} - {"equalize"}, min_sqnr_db=None).partitions[0].tflite != fast
    with pytest.raises(nxp_backend.OptionError, match="'tune', not 'tuning'"):
        compiled_for(model, leave_out=["tuning"])


@pytest.mark.parametrize(("offsets", "is_tuned"), [(0, False), (300, True)])
def test_only_a_model_that_is_good_stops_early(offsets, is_tuned, monkeypatch):
    calls, model = [], nn.Linear(8, 2).eval()
    model.bias.data = torch.tensor([-1.0, 1]) * offsets
    monkeypatch.setattr(pipeline, "tuned", lambda recipe, *_: calls.append(recipe) or recipe)
    data = [torch.rand(1, 8) - 0.5 for _ in range(64)]
    nxp_backend.compile(model, data, activations="int8", min_sqnr_db=None)
    assert bool(calls) == is_tuned

"""Code that looks as if it needed the CPU, and does not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nxp_backend
from nxp_backend import OptionError
from testkit.harness import Function, assert_close, assert_whole, compile_fast, export_script, float_results, operators
from testkit.zoo import samples

KEEP, PLACES = torch.arange(16) % 3 == 0, torch.tensor([5, 0, 9])


def between_layers(function, width=16):
    torch.manual_seed(0)
    return Function(lambda f, g, x: g(function(f(x) * 3)), nn.Linear(8, 16), nn.Linear(width, 4))


def assigned(index, value):
    def assign(y):
        y[index(y)] = value(y) if callable(value) else value
        return y

    return assign


def check(model, shapes=((4, 8),), decibels=25, **options):
    compiled, data = compile_fast(model, shapes, **options)
    assert_whole(compiled)
    compiled.validate(data[:2])
    assert_close(float_results(model, data), [compiled.run(*sample) for sample in data], decibels)
    return [name for name in operators(compiled) if name not in ("FULLY_CONNECTED", "RESHAPE")]


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (assigned(lambda y: y < 0, 0), []),
        (lambda y: torch.where(y >= 0, y, torch.zeros_like(y)), []),
        (lambda y: y.masked_fill(y > 1.5, 1.5), []),
        (lambda y: torch.where(y < 0, 0.1 * y, y), ["LEAKY_RELU"]),
        (lambda y: torch.where(y > (z := y.roll(1, 0)), y, z), ["CONCATENATION", "MAXIMUM", "SLICE"]),
    ],
)
def test_a_choice_that_is_an_activation_becomes_one(function, left):
    assert sorted(set(check(between_layers(function)))) == left


PIECEWISE = {
    "elu": lambda y: torch.where(y > 0, y, y.exp() - 1),
    "huber": lambda y: torch.where(y.abs() < 1, 0.5 * y * y, y.abs() - 0.5),
    "gated": lambda y: y * (y > 0).float(),
    "dead_zone": assigned(lambda y: (y > -0.2) & (y < 0.2), 0),
}


@pytest.mark.parametrize(("name", "target"), [*zip(PIECEWISE, ["imxrt700", "imx93", "mcxn94x", "imx93"])])
def test_a_piecewise_function_is_one_table(name, target):
    check(between_layers(PIECEWISE[name]), decibels=22, target=target, effort="accurate")


def test_an_export_script_keeps_a_piecewise_function_whole():
    assert export_script(between_layers(PIECEWISE["huber"]), samples([(4, 8)], 8))[1].cpu_operators == []


def test_a_piecewise_function_may_be_undefined_on_the_side_that_it_does_not_choose():
    check(between_layers(lambda y: torch.where(y > 1, y.log(), y - 1)))


@pytest.mark.parametrize(
    ("function", "width"),
    [
        (lambda y: y[:, KEEP], 6),
        (lambda y: y[:, KEEP.nonzero()[:, 0]], 6),
        (lambda y: y.view(4, 4, 4)[:, KEEP.view(4, 4)].view(4, -1), 6),
        (assigned(lambda y: (slice(None), KEEP), 1.0), 16),
        (assigned(lambda y: (slice(None), PLACES), lambda y: y[:, :3].tanh()), 16),
        (lambda y: y.index_fill(1, PLACES, 2.0), 16),
        (lambda y: y.index_copy(1, PLACES, y[:, 3:6]), 16),
    ],
)
def test_constant_masks_and_indices(function, width):
    check(between_layers(function, width))


@pytest.mark.parametrize(("size", "stride", "padding"), [(8, 2, 0), (7, 2, 1), (9, 3, 0), (9, 2, 0)])
def test_a_fold_of_blocks_that_do_not_overlap(size, stride, padding):
    def body(f, x):
        return F.fold(f(F.unfold(x, 2, 1, padding, stride)), size, 2, 1, padding, stride)

    check(Function(body, nn.Conv1d(12, 12, 1)), [(1, 3, size, size)])


class Attending(nn.MultiheadAttention):
    def forward(self, x, padding):
        return super().forward(x, x, x, key_padding_mask=padding)[0]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", ["encoder", "with_weights"])
def test_a_padding_mask_costs_a_few_cpu_operators(kind, batch):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, enable_nested_tensor=False
    )
    model = Function(lambda f, x, padding: f(x, src_key_padding_mask=padding), encoder)
    model = model if kind == "encoder" else Attending(8, 2, batch_first=True).eval()
    data = [(x, torch.arange(5) >= torch.randint(2, 6, (batch, 1))) for (x,) in samples([(batch, 5, 8)], 8)]
    compiled = nxp_backend.compile(model, data, effort="fast")
    assert len(compiled.partitions) == 1
    assert len(compiled.lowered.cpu_operators) <= (3 if kind == "encoder" or batch == 1 else 5)
    assert_close(float_results(model, data), [compiled.run(*sample) for sample in data], 20)


LEAST = torch.finfo().min
# For each way to add a mask: what the model is given for the visible keys, and what it makes of that.
ADDED_MASKS = {
    "chosen": (lambda sees: sees, lambda sees: torch.where(sees, 0.0, LEAST)),
    "filled": (lambda sees: sees, lambda sees: torch.zeros(sees.shape).masked_fill(~sees, -1e9)),
    "times the least float": (lambda sees: sees.long(), lambda sees: (1 - sees.float()) * LEAST),
    "times ten thousand": (lambda sees: sees.float(), lambda sees: (sees - 1) * 1e4),
    "given": (lambda sees: ~sees * -1e4, lambda mask: mask),
    "given as the least float": (lambda sees: ~sees * LEAST, lambda mask: mask),
}


@pytest.mark.parametrize("length", [9, 72])
@pytest.mark.parametrize("name", ADDED_MASKS)
def test_a_finite_mask_made_from_an_input_is_prepared_ahead_of_the_one_partition(name, length):
    def attend(f, x, given):
        q, k, v = f(x).chunk(3, -1)
        return (q @ k.mT / 2 + added(given)[:, None]).softmax(-1) @ v

    torch.manual_seed(0)
    (given, added), model = ADDED_MASKS[name], Function(attend, nn.Linear(8, 24))
    seen = [0, *torch.randint(2, length, (7,))]  # one sample's keys are all hidden
    data = [(x, given(torch.arange(length)[None] < n)) for (x,), n in zip(samples([(1, length, 8)], 8), seen)]
    compiled = nxp_backend.compile(model, data, effort="fast", activations="int8", min_sqnr_db=None)
    assert len(compiled.partitions) == 1 and {"SOFTMAX", "BATCH_MATMUL"} <= set(operators(compiled))
    for sample in data:
        assert_close(float_results(model, [sample]), [compiled.run(*sample)], 15)


def test_the_least_float_is_given_no_scale():
    model = Function(lambda f, x, mask: (f(x) + mask * LEAST).amax(-1), nn.Linear(8, 8))
    data = [(x, (torch.arange(8) > 5).float()) for (x,) in samples([(4, 8)], 8)]
    compiled = nxp_backend.compile(model, data, effort="fast")
    assert "FULLY_CONNECTED" in operators(compiled)
    assert_close(float_results(model, data), [compiled.run(*sample) for sample in data])


def test_parts_that_are_sliced_apart_again_keep_their_own_scales():
    def body(f, g, x):
        levels = [torch.cat([f(each) * 300, g(each)], 1).flatten(2) for each in (x, F.max_pool2d(x, 2))]
        boxes, scores = torch.cat(levels, 2).transpose(1, 2).split([4, 2], 2)
        return boxes, scores[..., 0].sigmoid()

    check(Function(body, nn.Conv2d(3, 4, 1), nn.Conv2d(3, 2, 1)), [(1, 3, 4, 4)], 30)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda f, x: f(x.floor().view(4)), r"reads inputs_0\.\n +aten\.floor .*py:\d+\): it jumps.*\n +Move it out"),
        (
            lambda f, x: f(x).floor().view(2, 2),
            r"output is made.*\n +aten\.floor .*py:\d+\): it jumps.*\n +Move it out",
        ),
    ],
)
def test_a_boundary_that_cannot_be_int8_says_why(body, message):
    with pytest.raises(OptionError, match=message + '.*\nOr use io="float"'):
        compile_fast(Function(body, nn.Linear(4, 4)), [(1, 4)], io="int8", min_sqnr_db=None)

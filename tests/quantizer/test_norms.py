"""Equalization scales through norms, attention and embeddings, in a residual stream that has one huge channel."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import nxp_backend
from nxp_backend.quantizer import pipeline
from nxp_backend.quantizer.equalization import step as equalization
from testkit.harness import Function, assert_equal, assert_equals_micro, assert_whole, compile_fast, operators
from testkit.zoo import samples

from .models import decibels, skew

TOKENS, WIDTH = [(1, 6, 8)], 16


def with_outlier(writer, *readers, size=60):
    """The readers ignore the huge channel, and make up for how it shrinks the others in a norm."""
    with torch.no_grad():
        writer.bias[0] = size
        for reader in readers:
            reader.weight[:, 0] = 0
            reader.weight.mul_(max(size / WIDTH**0.5, 1))


def stream(norm, size=60):
    torch.manual_seed(0)
    layers = nn.Linear(8, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4, bias=False)
    with_outlier(*layers, size=size)
    with torch.no_grad():  # nor do they see the mean that the huge channel adds
        for reader in layers[1:]:
            reader.weight[:, 1:] -= reader.weight[:, 1:].mean(1, keepdim=True)

    def body(first, branch, last, x):
        x = first(x)
        return last(norm(x + branch(norm(x))))

    return Function(body, *layers)


def by_hand(x, axis=-1):
    x = x - x.mean(axis, keepdim=True)
    return x / (x.pow(2).mean(axis, keepdim=True) + 1e-6).sqrt()


def layer_norm(x):
    return F.layer_norm(x, [WIDTH])


def embedded():
    torch.manual_seed(0)
    first, last = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 4, bias=False)
    factors = skew(first, last)
    token, positions = torch.randn(1, 1, WIDTH) * factors / 2, torch.randn(7, WIDTH) * factors / 2
    return Function(lambda first, last, x: last(torch.cat([token, first(x)], 1) + positions), first, last)


def attending():
    torch.manual_seed(0)
    keys, values, last = nn.Linear(8, WIDTH), nn.Linear(8, WIDTH), nn.Linear(WIDTH, 4, bias=False)
    skew(values, last)

    def body(keys, values, last, x):
        k, v = (layer(x).unflatten(2, (2, -1)).transpose(1, 2) for layer in (keys, values))
        return last(F.scaled_dot_product_attention(k, k, v).transpose(1, 2).flatten(2))

    return Function(body, keys, values, last)


MODELS = {
    "layer_norm": stream(layer_norm),
    "rms_norm": stream(lambda x: F.rms_norm(x, [WIDTH])),
    "by_hand": stream(by_hand),
    "channels_first": stream(lambda x: by_hand(x.transpose(1, 2), 1).transpose(1, 2)),
    "embedded": embedded(),
    "attending": attending(),
}


@pytest.mark.parametrize("target", ["imxrt700", "imx93"])
@pytest.mark.parametrize("name", MODELS)
def test_gains_recover_the_small_channels(name, target):
    model, data = MODELS[name], samples(TOKENS, 32)
    fast = compile_fast(model, TOKENS, target=target, min_sqnr_db=None, leave_out=["rotate_streams"])[0]
    compiled = nxp_backend.compile(model, data, target)
    assert_whole(compiled)
    assert decibels(model, compiled, TOKENS) > max(decibels(model, fast, TOKENS) + 8, 25)
    assert_equals_micro(compiled)
    compiled.validate(data[:2])


@pytest.mark.parametrize("name", ["layer_norm", "by_hand", "channels_first"])
def test_with_int16(name):
    model, data = MODELS[name], samples(TOKENS, 32)
    narrow, compiled = (nxp_backend.compile(model, data, "imx93", activations=each) for each in ("int8", "mixed"))
    assert_whole(compiled)
    assert decibels(model, compiled, TOKENS) > decibels(model, narrow, TOKENS) + 1
    assert_equals_micro(compiled)
    compiled.validate(data[:2])


@pytest.mark.parametrize("activations", ["int8", "mixed"])
@pytest.mark.parametrize("centre", [layer_norm, lambda x: (x - x.mean(-1, keepdim=True)).relu()])
def test_with_a_large_mean_the_model_is_as_good_as_the_recipe_that_was_judged(centre, activations, monkeypatch):
    monkeypatch.setattr(equalization._CostBenefit, "_pays", lambda *_, **__: True)
    monkeypatch.setattr(pipeline, "_ALLOWANCE_DB", torch.inf)
    torch.manual_seed(0)
    first, last = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 4, bias=False)
    skew(first, last)
    first.bias.data += 2
    model = Function(lambda first, last, x: last(centre(first(x))), first, last)
    compiled = nxp_backend.compile(model, samples(TOKENS, 64), "imx93", activations=activations)
    assert_whole(compiled)
    recipe = compiled._job.recipe
    assert recipe.rescalings
    fresh, runner = samples(TOKENS, 128, seed=7), recipe.runner()
    want, got = (
        torch.cat([run(x)[0] for x in fresh]) for run in (lambda x: [model(*x)], lambda x: runner(x, recipe.observe))
    )
    judged = float(20 * torch.log10(want.norm() / (want - got).norm()))
    assert decibels(model, compiled, TOKENS, 128) == pytest.approx(judged, abs=0.7)


def test_an_export_script_lowers_the_same_graph():
    model, data = MODELS["layer_norm"], samples(TOKENS, 32)
    program = torch.export.export(nxp_backend.quantize(model, data), data[0])
    edge = to_edge_transform_and_lower(program, partitioner=[nxp_backend.NxpPartitioner()])
    loaded = nxp_backend.load(edge.to_executorch().buffer)
    assert_equal(nxp_backend.compile(model, data).run(*data[0]), loaded.run(*data[0]))


def test_no_operator_is_spent_on_a_norm_whose_channels_are_alike():
    model = stream(layer_norm, size=0)
    assert operators(nxp_backend.compile(model, samples(TOKENS, 32))) == operators(compile_fast(model, TOKENS)[0])


@pytest.mark.parametrize(("offset", "is_small"), [(0.3, True), (30, False)])
def test_rows_are_evened_out_before_their_means_are_taken_out_if_those_are_small(offset, is_small):
    torch.manual_seed(0)
    model, sizes = Function(lambda x: F.layer_norm(x, [256])), torch.tensor([1.0] * 11 + [12])[:, None]
    data = [x * sizes + offset * torch.randn(12, 1) for (x,) in samples([(12, 256)], 8)]
    compiled = nxp_backend.compile(model, data, effort="fast", min_sqnr_db=None)
    assert_whole(compiled)
    assert (operators(compiled).index("ABS") < operators(compiled).index("SUB")) == is_small
    assert compiled.fidelity[0].sqnr_db > (19 if is_small else 10)  # taking a small one out first gives 17 dB

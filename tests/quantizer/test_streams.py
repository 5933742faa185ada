"""Transformers: the rotated stream, huge tokens, and long rows of attention."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nxp_backend
from nxp_backend.frontend.capture import capture
from nxp_backend.frontend.normalize import simplified
from nxp_backend.fx.functional import functionalized
from nxp_backend.fx.nodes import aten, family
from nxp_backend.fx.runner import Runner
from nxp_backend.partitioner.options import KeepOnCpu
from nxp_backend.quantizer import pipeline
from nxp_backend.quantizer.precision import bargains
from nxp_backend.quantizer.streams.heavy_rows import shrink_rows
from nxp_backend.quantizer.streams.rotation import _even_basis, rotate_streams
from nxp_backend.quantizer.subsets import Subset
from testkit.harness import Function, assert_close, assert_equals_micro, assert_whole, compile_fast, float_results
from testkit.zoo import samples

from .models import decibels

WIDTH, TOKENS = 32, [(1, 12, 8)]
MARK = torch.tensor([1.0, -1]).repeat(WIDTH // 2) / WIDTH**0.5


class Marked(nn.Linear):
    """The third token has a mark of its own."""

    def forward(self, x):
        return super().forward(x) + 8 * torch.eye(x.shape[1])[2, :, None] * MARK


def fire_on_the_mark(norm, first, second):
    with torch.no_grad():
        norm.weight.fill_(1)
        first.weight[0], first.bias[0] = 100 * MARK, -400
        second.weight[3, 0] = 2


def encoder(norm_first, activation="gelu"):
    """One hidden unit is huge for one token."""
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 2, 128, activation=activation, batch_first=True, norm_first=norm_first)
        for _ in range(2)
    ]
    ending = [nn.LayerNorm(WIDTH)] * norm_first
    model = nn.Sequential(Marked(8, WIDTH), *layers, *ending, nn.Linear(WIDTH, 4, bias=False))
    with torch.no_grad():
        for norm in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
            norm.weight.uniform_(0.5, 1.5), norm.bias.normal_(0, 0.2)
    fire_on_the_mark(layers[0].norm2 if norm_first else layers[0].norm1, layers[0].linear1, layers[0].linear2)
    return model.eval()


class Branches(nn.Module):
    """A stream of patches, with `start` before it and `end` after it."""

    def __init__(self, start=lambda x: x, end=lambda x: x, norm=nn.LayerNorm, last=WIDTH, huge=300):
        super().__init__()
        torch.manual_seed(0)
        self.start, self.end, self.patches = start, end, nn.Conv1d(12, WIDTH, 2, 2)
        self.branches = nn.ModuleList(
            nn.Sequential(norm(WIDTH), nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, WIDTH)) for _ in range(2)
        )
        self.head = nn.Sequential(norm(last), nn.Linear(last, 4))
        with torch.no_grad():
            self.branches[0][1].weight[0] *= 2 * huge
            self.branches[0][1].bias[0] = -huge
        self.eval()

    def forward(self, x):
        x = self.start(self.patches(x).transpose(1, 2))
        for branch in self.branches:
            x = x + branch(x)
        ends = self.end(x)
        return (self.head(ends[0]), *ends[1:]) if isinstance(ends, tuple) else self.head(ends)


class WrittenOut(nn.LayerNorm):
    def __init__(self, body, width):
        super().__init__(width)
        self.body = body
        nn.init.uniform_(self.weight, 0.5, 1.5), nn.init.normal_(self.bias, 0, 0.1)

    def forward(self, x):
        return self.body(x, x.mean(-1, keepdim=True), self.weight, self.bias)


def written_out(body):
    return Branches(norm=partial(WrittenOut, body))


TOKEN = torch.linspace(-0.2, 0.4, WIDTH).view(1, 1, WIDTH)
# Each with whether its layer norms lose their means.
STREAMS = {
    "norm first": (encoder(True), True),
    "norm last": (encoder(False, "relu"), False),
    "class token": (Branches(lambda x: torch.cat([TOKEN, x], 1) + TOKEN.flip(2), lambda x: x[:, 0]), True),
    "rms": (Branches(norm=nn.RMSNorm), True),
    "as in Llama": (written_out(lambda x, _, w, b: w * (x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt())), True),
    "as in BERT": (
        written_out(lambda x, m, w, b: (x - m) / ((x - m).pow(2).mean(-1, True) + 1e-6).sqrt() * w + b),
        True,
    ),
    "with var": (written_out(lambda x, m, w, b: (x - m) * (x.var(-1, False, True) + 1e-5).rsqrt() * w + b), True),
    "written by an activation": (Branches(F.gelu, lambda x: x.mean(1)), True),
    "also returned": (Branches(end=lambda x: (x, x)), False),
    "read channel by channel": (Branches(end=lambda x: (x, x[..., :5].relu())), False),
    "merged tokens": (Branches(end=lambda x: x.reshape(1, 2, 2 * WIDTH), last=2 * WIDTH), False),
    "rolled channels": (Branches(end=lambda x: x.roll(1, 2) + x.roll(1, 1)), False),
}


def prepared(model, data):
    module, given = capture(model, data, None, None)
    module = simplified(functionalized(module), KeepOnCpu())
    return module, Subset.of(given, module), KeepOnCpu()


def families(module):
    return [family(node) for node in module.graph.nodes]


@pytest.mark.parametrize("name", STREAMS)
def test_the_rewritten_stream_computes_the_same(name):
    (model, loses_means), fresh = STREAMS[name], samples(TOKENS, 4, seed=7)
    module, data, keep = prepared(model, samples(TOKENS, 16))
    rotated = rotate_streams(module, data, keep)
    assert rotated is not module
    assert (aten.layer_norm not in families(rotated)) == loses_means
    assert_close(float_results(model, fresh), list(map(Runner(rotated), fresh)), decibels=90)
    shrunk = shrink_rows(rotated, data, keep)
    assert aten.reciprocal in families(shrunk)
    assert_close(float_results(model, fresh), list(map(Runner(shrunk), fresh)), decibels=70)


def test_a_stream_that_few_layers_read_is_left_as_it_is():
    model = Function(lambda norm, head, x: head(norm(x + x.sin())), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4))
    module, data, keep = prepared(model, samples([(1, 5, WIDTH)], 4))
    assert rotate_streams(module, data, keep) is module


def test_no_token_is_shrunk_where_none_is_huge():
    assert aten.reciprocal not in families(shrink_rows(*prepared(Branches(huge=0), samples(TOKENS, 8))))


@pytest.mark.parametrize(("name", "target"), [("norm first", "imxrt700"), ("norm last", "imx93")])
def test_huge_tokens_cost_the_others_little(name, target):
    model = STREAMS[name][0]
    plain, compiled = (
        compile_fast(model, TOKENS, 32, target=target, min_sqnr_db=None, leave_out=steps)[0]
        for steps in (["shrink_rows"], [])
    )
    assert_whole(compiled)
    assert decibels(model, compiled, TOKENS) > max(decibels(model, plain, TOKENS) + 6, 20)
    assert_equals_micro(compiled)


def test_no_weight_of_a_rotation_stands_out():
    rows = torch.randn(1000, 384, generator=torch.Generator().manual_seed(1))
    basis, level = _even_basis(rows.T @ rows), torch.ones(384).double()
    assert basis.abs().max() < 6 * basis.square().mean().sqrt()
    torch.testing.assert_close(level @ basis, level)
    torch.testing.assert_close(basis @ basis.T, level.diag())


@pytest.mark.parametrize("channel", [0, 7, 100])
def test_rotation_spreads_a_huge_channel(channel):
    """The stream is wide, since at 32 channels the gain is anywhere from 0 to 5 dB, by the weights' luck."""
    torch.manual_seed(channel)
    first, branch, last, norm = nn.Linear(8, 256), nn.Linear(256, 256), nn.Linear(256, 16), nn.LayerNorm(256)
    model = Function(lambda f, g, h, n, x: h(n((y := f(x)) + g(n(y)))), first, branch, last, norm)
    with torch.no_grad():
        first.bias[channel] = 30
        for reader in (branch, last):
            reader.weight[:, channel] = 0
    plain, compiled = (
        compile_fast(model, TOKENS, 32, min_sqnr_db=None, leave_out=steps)[0] for steps in (["rotate_streams"], [])
    )
    assert_whole(compiled)
    assert decibels(model, compiled, TOKENS) > decibels(model, plain, TOKENS) + 3


MASK = torch.arange(150) < torch.arange(60, 150, 10)[:, None]
# With the row's length, and the dB to reach. One softmax for the whole row gives 14, 21, 9 and 21.
ATTENTIONS = {
    "fused": (197, 21, F.scaled_dot_product_attention),
    "fused, masked": (150, 23.5, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, MASK)),
    "by hand": (600, 19, lambda q, k, v: (q @ k.mT / 8**0.5).softmax(-1) @ v),
    "by hand, masked": (150, 23.5, lambda q, k, v: (q @ k.mT / 8**0.5).masked_fill(~MASK, -torch.inf).softmax(-1) @ v),
}


@pytest.mark.parametrize(("name", "target"), [*zip(ATTENTIONS, ["imxrt700", "imx93", "imx93", "mcxn94x"])])
def test_long_rows_of_attention_keep_their_small_weights(name, target):
    length, least_db, attend = ATTENTIONS[name]
    model, shapes = Function(attend), [(1, 2, 9, 8), (1, 2, length, 8), (1, 2, length, 8)]
    compiled, data = compile_fast(model, shapes, 16, target=target, min_sqnr_db=None)
    assert_whole(compiled)
    assert_close(float_results(model, data), [compiled.run(*sample) for sample in data], decibels=least_db)
    assert_equals_micro(compiled)
    compiled.validate(data[:1])


def test_hidden_values_change_nothing_in_a_long_row():
    model, shapes = Function(ATTENTIONS["fused, masked"][2]), [(1, 1, 9, 8), (1, 1, 150, 8), (1, 1, 150, 8)]
    compiled, ((query, keys, values), *_) = compile_fast(model, shapes, min_sqnr_db=None)
    other = torch.cat([values[:, :, :140], -values[:, :, 140:]], 2)
    assert torch.equal(compiled.run(query, keys, values)[0], compiled.run(query, keys, other)[0])


def test_a_padded_encoder_is_judged_on_the_rows_that_vary():
    torch.manual_seed(0)
    layer, positions = nn.Linear(8, WIDTH), torch.randn(128, WIDTH)
    model = Function(lambda layer, x: F.layer_norm(layer(x) + positions, [WIDTH]), layer)
    data = [(x * torch.where(torch.arange(128) < 8, 1, 0.003)[:, None],) for (x,) in samples([(1, 128, 8)], 16)]
    compiled = nxp_backend.compile(model, data, effort="fast")
    assert_whole(compiled)
    assert compiled.fidelity[0].sqnr_db > 20


def test_a_noisy_transformer_gets_int16_where_it_adds_no_time(monkeypatch):
    monkeypatch.setattr(pipeline, "_NOISY_DB", torch.inf)
    monkeypatch.setattr(bargains, "_MOST_CYCLES", 0.5)
    model, data = STREAMS["norm last"][0], samples(TOKENS, 24)
    narrow, compiled = (
        nxp_backend.compile(model, data, "imx93", activations=each, leave_out=["tune"]) for each in ("int8", "auto")
    )
    assert_whole(compiled)
    assert [each.change for each in compiled.widenings] == ["in int16"] and not narrow.widenings
    assert decibels(model, compiled, TOKENS, 64) > decibels(model, narrow, TOKENS, 64) + 0.5
    assert_equals_micro(compiled)
    compiled.validate(data[:1])

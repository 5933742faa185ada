"""Transformers whose result is read from one token."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nxp_backend.fx.nodes import aten, example, family
from nxp_backend.fx.runner import Runner
from nxp_backend.quantizer.streams.class_token import focus_on_class_token
from testkit.harness import assert_close, assert_equals_micro, assert_whole, compile_fast, float_results
from testkit.zoo import samples

from .models import decibels
from .test_streams import prepared

WIDTH, LENGTH = 16, 96
TOKENS = [(1, LENGTH, 8)]
NEAR = (torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)).abs() < 40


class Block(nn.Module):
    def __init__(self, attend, width):
        super().__init__()
        self.attend, self.projections = attend, nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 24), nn.GELU(), nn.Linear(24, width))

    def forward(self, x):
        q, k, v = self.projections(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.attend(q, k, v).transpose(1, 2).flatten(2)
        return x + self.feed(x)


class Classifier(nn.Module):
    def __init__(self, attend=F.scaled_dot_product_attention, read=lambda x: x[:, 0], width=WIDTH, depth=2, spread=1):
        super().__init__()
        torch.manual_seed(0)
        self.read, self.embedding = read, nn.Linear(8, width)
        self.positions = nn.Parameter(torch.randn(1, LENGTH, width) * spread) if spread else 0
        layers = (Block(attend, width) if attend else torch_layer(width) for _ in range(depth))
        self.blocks, self.head = nn.Sequential(*layers, nn.LayerNorm(width)), nn.Linear(width, 64)
        self.eval()

    def forward(self, x):
        return self.head(self.read(self.blocks(self.embedding(x) + self.positions)))


def torch_layer(width):
    return nn.TransformerEncoderLayer(width, 2, 24, batch_first=True)


def sharp(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, scale=3)


# Each with the rows that its last block's hidden layer is left with.
CLASSIFIERS = {
    "fused": (Classifier(), 4),
    "nn.TransformerEncoderLayer": (Classifier(None), 4),
    "by hand": (Classifier(lambda q, k, v: (q @ k.mT / 3).softmax(-1) @ v), 4),
    "masked": (Classifier(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, NEAR)), 4),
    "masked by hand": (Classifier(lambda q, k, v: (q @ k.mT).masked_fill(~NEAR, -torch.inf).softmax(-1) @ v), 4),
    "causal": (Classifier(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), lambda x: x[:, -1]), 4),
    "one tensor thrice": (Classifier(lambda q, k, v: sharp(q, q, q)), 4),
    "tokens mixed in other ways": (Classifier(lambda q, k, v: q.cumsum(2) / 9 + k.flip(2) + v.softmax(2)), 4),
    "as wide as it is long": (Classifier(sharp, lambda x: x[:, 5:6], width=LENGTH), 4),
    "views": (Classifier(lambda q, k, v: q + v.transpose(1, 2).view(1, LENGTH, -1)[:, None, :, :8].flip(2)), 4),
    "squeezed": (Classifier(lambda q, k, v: sharp(q, k, v).squeeze()[None], spread=0), 1),
    "no positions": (Classifier(spread=0), 1),
    "two tokens": (Classifier(read=lambda x: x[:, 0] + x[:, 1]), LENGTH),
    "one channel": (Classifier(read=lambda x: x[..., 0], width=LENGTH), LENGTH),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_last_block_computes_only_the_token_that_is_read(name):
    (model, rows), data = CLASSIFIERS[name], samples(TOKENS, 2)
    module, _, keep = prepared(model, data)
    module = focus_on_class_token(module, keep)
    hidden = [example(node) for node in module.graph.nodes if family(node) in (aten.gelu, aten.relu)][-1]
    assert hidden.numel() == rows * 24
    assert_close(float_results(model, data), list(map(Runner(module), data)), decibels=55)


@pytest.mark.parametrize(("name", "target"), [("nn.TransformerEncoderLayer", "imx93"), ("causal", "mcxn94x")])
def test_the_copies_run_on_the_npu(name, target):
    model = CLASSIFIERS[name][0]
    compiled, data = compile_fast(model, TOKENS, 16, target=target, min_sqnr_db=None)
    assert_whole(compiled)
    assert decibels(model, compiled, TOKENS) > 20
    assert_equals_micro(compiled)
    compiled.validate(data[:1])


def test_the_copies_rounding_errors_average_out():
    model = Classifier(depth=4, spread=3)
    plain, compiled = (
        compile_fast(model, TOKENS, 16, min_sqnr_db=None, leave_out=steps)[0]
        for steps in (["focus_on_class_token"], [])
    )
    assert_whole(compiled)
    assert decibels(model, compiled, TOKENS) > decibels(model, plain, TOKENS) + 2

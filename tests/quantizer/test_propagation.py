"""Seeded chains of operators between two layers, with every extra operator that equalization could use taken."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nxp_backend
from nxp_backend.quantizer import pipeline
from nxp_backend.quantizer.equalization import step as equalization
from testkit.chips import TARGETS
from testkit.harness import Function, assert_close, assert_whole, float_results
from testkit.zoo import samples

from .models import skew, without_rounding

SIDE = 6  # of every axis, so that no mistaken axis shows up as a wrong shape alone


def random_step(r, rank):
    axis, other = r.randrange(1, rank), r.randrange(1, rank)
    constant = torch.randn([r.choice([1, SIDE]) for _ in range(r.randrange(rank))]) / 4
    token = torch.randn([1 if each == axis else SIDE for each in range(rank)]) / 4
    return r.choice(
        [
            lambda x: F.layer_norm(x, [SIDE], eps=0.1),
            lambda x: F.rms_norm(x, [SIDE], eps=0.1),
            lambda x: F.group_norm(x, 2, eps=0.1),
            lambda x: x - x.mean(axis, keepdim=True),
            lambda x: x.sum(axis, keepdim=True) / 4 - x,
            lambda x: x + x.amax(axis, keepdim=True),
            lambda x: x / (x.abs().amax(axis, keepdim=True) + 0.5),
            lambda x: x * (x.square().mean(axis, keepdim=True) + 0.5).rsqrt(),
            lambda x: x + constant,
            lambda x: constant - x,
            lambda x: torch.maximum(x, constant),
            lambda x: torch.cat([token, x], axis).narrow(axis, 0, SIDE),
            lambda x: x.transpose(axis, other),
            lambda x: x.tanh() @ x,
            lambda x: x + x.relu(),
        ]
    )


def random_chain(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    rank, kind = r.choice(
        [(2, nn.Linear), (3, nn.Linear), (3, nn.Linear), (4, nn.Linear), (3, nn.Conv1d), (4, nn.Conv2d)]
    )
    first, last = (kind(SIDE, SIDE, 1) for _ in range(2))
    skew(first, decades=0.7)
    steps = [random_step(r, rank) for _ in range(r.randint(1, 3))]

    def body(first, last, x):
        x = first(x)
        for step in steps:
            x = step(x)
        return last(x)

    return Function(body, first, last), [(SIDE,) * rank], r.choice(list(TARGETS))


@pytest.mark.parametrize("seed", range(24))
def test_gains_leave_the_function_as_it_was(seed, monkeypatch):
    monkeypatch.setattr(pipeline, "_ALLOWANCE_DB", torch.inf)
    monkeypatch.setattr(pipeline, "tuned", lambda recipe, *_: recipe)
    monkeypatch.setattr(equalization._CostBenefit, "_pays", lambda *_, **__: True)
    model, shapes, target = random_chain(seed)
    data = samples(shapes, 8)
    compiled = nxp_backend.compile(model, data, target, activations="int8", min_sqnr_db=None)
    assert_whole(compiled)
    compiled.validate(data[:1])
    runner = without_rounding(compiled.lowered.quantized)
    assert_close(float_results(model, data), [runner(sample) for sample in data], decibels=30)

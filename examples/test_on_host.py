"""Tests that a firmware team can run in CI with no board: pytest examples/test_on_host.py --nxp-target mcxn94x"""

import pytest
import torch
from torch import nn

from nxp_backend.testing import assert_close, assert_cycles_within, assert_fully_delegated, assert_sram_within

# Needed only in a checkout that is not installed.
pytest_plugins = ["nxp_backend.testing"]


def spectrograms(count, seed):
    return torch.randn(count, 1, 49, 10, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="session")
def model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, (10, 4), stride=2),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Conv2d(16, 16, 3, padding=1, groups=16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 20 * 4, 12),
    ).eval()


@pytest.fixture(scope="session")
def compiled(model, nxp_compile):
    return nxp_compile(model, spectrograms(64, seed=0), effort="fast")


def test_all_of_it_runs_on_the_npu(compiled):
    assert_fully_delegated(compiled)


def test_each_operator_matches_pytorch(compiled):
    compiled.validate(spectrograms(2, seed=1))


def test_it_stays_close_to_the_float_model(compiled, model):
    assert_close(compiled, model, spectrograms(4, seed=1), steps=5)


def test_it_leaves_room_for_the_firmware(compiled):
    assert_sram_within(compiled, 16 * 1024)


def test_it_keeps_up_with_the_microphone(compiled):
    assert_cycles_within(compiled, 100_000)

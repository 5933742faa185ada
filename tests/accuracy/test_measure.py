"""The measure of fidelity, on arrays whose right figure is known."""

import numpy as np
import pytest

from nxp_backend.accuracy.comparison import Comparison, compare, is_white_noise
from nxp_backend.frontend.outliers import far_samples


@pytest.fixture
def normal():
    return np.random.default_rng(0).standard_normal


def measured(expected, got, step=None):
    comparison = Comparison("y", step)
    for want, have in zip(expected, got):
        comparison.add(want, have)
    return comparison.result()


@pytest.mark.parametrize("shape", [(1,), (1, 10), (1, 1000), (1, 8, 80, 80)])
@pytest.mark.parametrize("offset", [0, 1013])
def test_even_noise_gives_its_own_ratio_whatever_the_offset(normal, shape, offset):
    expected = normal((100, *shape)) + offset * normal(shape)
    assert measured(expected, expected + 0.1 * normal(expected.shape)).sqnr_db == pytest.approx(20, abs=1.2)


@pytest.mark.parametrize(
    ("shape", "part", "named"),
    [((1, 5), np.s_[..., 3], "index 3 of axis 1"), ((1, 84, 50), np.s_[:, :, 4:], "of axis 1")],
)
def test_a_large_part_does_not_hide_a_ruined_small_one(normal, shape, part, named):
    expected = 300 * normal((64, *shape))
    expected[part] /= 300
    found = measured(expected, expected + normal(expected.shape))
    assert found.sqnr_db < 3 and named in found.worst_part


@pytest.mark.parametrize(("function", "step"), [(lambda x: x.clip(0), None), (np.tanh, 2.0**-7)])
def test_nor_does_a_large_column_after_an_activation(normal, function, step):
    expected = function(normal((64, 2)) * (1, 0.002))
    assert measured(expected, (expected * 128).round() / 128, step).sqnr_db < 5


def test_an_absent_class_is_no_ruined_column(normal):
    scores = np.exp(normal((64, 4)) * (1, 1, 1, 0.1) - (0, 0, 0, 7))
    expected = scores / scores.sum(1, keepdims=True)
    assert measured(expected, (expected * 256).round() / 256, 2.0**-8).sqnr_db > 35


def test_features_that_move_together_are_not_white_noise(normal):
    assert is_white_noise([[x] for x in normal((8, 256))])
    assert not is_white_noise([[x] for x in normal((8, 3)) @ normal((3, 256))])


def test_boxes_do_not_hide_sparse_scores_but_rare_classes_are_no_fault(normal):
    boxes, scores = 100 * normal((32, 50, 4)), np.exp(2 * normal((32, 50, 80)) - 6 - 3 * abs(normal(80))).clip(max=1)
    expected = np.concatenate([boxes, scores], -1)
    assert measured(expected, expected.round()).sqnr_db < 6
    assert measured(expected, (expected * 256).round() / 256).sqnr_db > 20


@pytest.mark.parametrize(("noise", "decibels"), [(1, 0), (0.01, 40)])
def test_no_single_sample_carries_the_figure_and_the_worst_is_named(normal, noise, decibels):
    expected = normal((40, 4))
    got = expected + noise * normal(expected.shape)
    expected[7], got[7] = 65535, 65000
    found = measured(expected, got)
    assert found.sqnr_db == pytest.approx(decibels, abs=2)
    assert (found.worst_sample, found.worst_error) == (7, 535)


def test_several_far_samples_are_named_and_do_not_count(normal):
    inputs = normal((40, 4))
    inputs[[3, 9, 20, 21]] *= [[40], [200], [1e3], [1e4]]
    (found,) = compare([Comparison("y", None)], (([x], [x], [(x / 100).round() * 100]) for x in inputs))
    assert found.far_samples == (3, 9, 20, 21) and found.sqnr_db < 1


def test_loud_and_quiet_samples_are_not_far_apart(normal):
    assert far_samples(10 ** (2 * np.linspace(0, 1, 40))[:, None]) == []
    assert far_samples(np.array([0.0] * 38 + [1, 2])[:, None]) == []


def test_a_value_that_is_not_finite_must_match(normal):
    expected = normal((8, 4))
    expected[:, 0] = -np.inf
    assert measured(expected, expected).sqnr_db == 99
    assert measured(expected, np.nan_to_num(expected, neginf=-9)).sqnr_db == -99


def test_always_saying_no_is_not_agreement(normal):
    expected = normal((400, 1)) > 1.7
    found = measured(expected, np.zeros_like(expected))
    assert found.sqnr_db is None and found.agreement < 0.6
    assert "below 90.0%" in found.shortfall(10)


def test_one_near_tie_among_a_few_samples_refuses_nothing():
    found = measured(np.arange(8)[:, None], np.arange(8).clip(1)[:, None])
    assert found.agreement == 7 / 8 and not found.shortfall(10)


def test_the_top_few_may_swap_their_later_places(normal):
    expected = normal((20, 1, 100)).argsort()[..., :5]
    assert measured(expected, expected[..., [0, 2, 1, 4, 3]]).agreement == 1
    assert measured(expected, expected[..., ::-1]).agreement == 0


def test_pixels_are_quantities_though_they_are_integers(normal):
    expected = (128 + 30 * normal((8, 16, 16))).astype(np.uint8)
    assert measured(expected, expected ^ 1).sqnr_db == pytest.approx(29.5, abs=1)


@pytest.mark.parametrize(("fault", "decibels"), [("none", 20), ("input ignored", 6), ("padding ruined", 0)])
def test_features_that_are_mostly_padding(normal, fault, decibels):
    pattern, is_speech = normal((1, 200, 80)), (np.arange(200) < 10)[:, None]
    expected = pattern + normal((32, 1, 200, 80)) * np.where(is_speech, 1, 0.01)
    got = {
        "none": expected + 0.1 * normal(expected.shape),
        "input ignored": np.broadcast_to(pattern, expected.shape),
        "padding ruined": expected * is_speech,
    }[fault]
    comparison = Comparison("y", None, is_features=True)
    for want, have in zip(expected, got):
        comparison.add(want, have)
    assert comparison.result().sqnr_db == pytest.approx(decibels, abs=1.5)

"""The search for precision, on one model for each way in which int8 fails."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nxp_backend
from nxp_backend import FidelityError, OptionError
from nxp_backend.fx.runner import Runner
from nxp_backend.quantizer.precision.repairs import Action, find_repairs
from nxp_backend.quantizer.precision.rewriting import repaired
from nxp_backend.quantizer.precision.trials import Score, Trials
from testkit.harness import Function, assert_close, assert_whole, operators

UNITS = torch.logspace(-2, 3, 8)


def network(inputs=8, outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs)).eval()


def rows(count, width=8):
    return torch.randn(count, width)


def loud_and_quiet(count, width=8):
    return rows(count, width) * 10 ** (-2.5 * torch.rand(count, 1))


def normalized():
    return Function(lambda net, x: net((x - 5 * UNITS) / UNITS), network()), lambda count: (rows(count) + 5) * UNITS


def folded():
    model = network()
    model[0].weight.data /= UNITS
    return model, lambda count: rows(count) * UNITS * (UNITS > 0.01)  # the first never varies


def offsets():
    model = network()
    model[2].weight.data *= torch.tensor([[4], [0.01], [100]])
    model[2].bias.data = torch.tensor([1013.0, -2, 0])
    return model, rows


def spectrum():
    def body(transform, net, x):
        real, imaginary = transform(x).chunk(2, 1)
        return net((real**2 + imaginary**2 + 1e-9).log() / 10)

    return Function(body, nn.Linear(8, 16, bias=False), network()), loud_and_quiet


def wide():
    """A layer that saturates, so the quiet samples matter as much as the loud ones."""
    model = network()
    model[0].weight.data *= 150
    model[1] = nn.Tanh()
    return model, lambda count: rows(count) * 10 ** (-2.5 * torch.rand(count, 1) ** 0.3)


class Baseline(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.register_buffer("mean", torch.zeros(1, 8))

    def forward(self, x):
        self.mean.copy_(0.998 * self.mean + 0.002 * x)
        return self.net(x - self.mean)


def decibels(model, compiled, data):
    """Of the worst column, on the loaded file."""
    with torch.no_grad():
        want, got = (
            torch.cat([run(x[None])[0].view(1, -1) for x in data])
            for run in (copy.deepcopy(model), nxp_backend.load(compiled.pte).run)
        )
    return float(10 * (want.var(0) / (want - got).square().mean(0)).log10().min())


@pytest.mark.parametrize(
    ("case", "target", "action", "layers"),
    [
        (normalized, "mcxn94x", Action.FLOAT, 2),
        (folded, "imxrt700", Action.INPUT, 2),
        (offsets, "imxrt700", Action.OUTPUT, 2),
        (spectrum, "imxrt700", Action.SPECTRUM, 2),
        (wide, "mcxn94x", Action.SPLIT, 3),
        (wide, "imx93", Action.INT16, 2),
        (lambda: (Baseline().eval(), lambda count: 3 + rows(count) / 4), "imxrt700", Action.FLOAT, 2),
    ],
)
def test_a_ruined_model_is_repaired_and_its_layers_stay_on_the_npu(case, target, action, layers):
    torch.manual_seed(0)
    model, sample = case()
    data = sample(200)
    plain = nxp_backend.compile(model, data, target, effort="fast", activations="int8", min_sqnr_db=None)
    compiled = nxp_backend.compile(model, data, target, effort="fast", min_sqnr_db=16)
    assert plain.fidelity[0].sqnr_db < 15 and not plain.widenings
    assert action.value in [each.change for each in compiled.widenings]
    assert operators(compiled).count("FULLY_CONNECTED") == layers
    fresh = decibels(model, compiled, sample(200))
    assert fresh > 16 and fresh == pytest.approx(compiled.fidelity[0].sqnr_db, abs=4)
    compiled.validate(data[:2])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(4, 6, bias=False), (3, 4)),
        (nn.Conv1d(4, 6, 3, groups=2), (4, 9)),
        (nn.Conv2d(4, 4, 3, padding=1, groups=4), (4, 5, 5)),
        (nn.Conv2d(4, 6, 2, padding="valid"), (4, 5, 5)),
    ],
)
def test_rewriting_a_layer_changes_no_result(layer, shape):
    torch.manual_seed(0)
    sizes = torch.tensor([100, 1, 0.1, 0.01]).view(-1, *[1] * (layer.weight.dim() - 2))
    layer.weight.data[0] *= 100
    model, data = nn.Sequential(layer, nn.ReLU()).eval(), (torch.randn(8, *shape) + 20) * sizes
    job = nxp_backend.compile(model, data, effort="fast", min_sqnr_db=None)._job
    repairs = [each for each in find_repairs(job.recipe, job.target, job.calibration.data, False) if each.spread]
    assert {each.action for each in repairs} == {Action.INPUT, Action.OUTPUT, Action.SPLIT}
    for chosen in (*zip(repairs), repairs):
        assert_close([[model(data[:1])]], [Runner(repaired(job.module, chosen).module)([data[:1]])], decibels=90)


def test_a_good_model_is_left_alone_and_a_higher_goal_costs_more():
    model, data = network(), rows(64)
    assert_whole(plain := nxp_backend.compile(model, data, "imx93", effort="fast"))
    goal = plain.fidelity[0].sqnr_db + 3
    better = nxp_backend.compile(model, data, "imx93", effort="fast", min_sqnr_db=goal)
    assert_whole(better)
    assert not plain.widenings and better.fidelity[0].sqnr_db >= goal
    assert better.widenings[0].change in better.report.to_text()
    with pytest.raises(FidelityError, match="below 90 dB") as refusal:
        nxp_backend.compile(model, data, effort="fast", min_sqnr_db=90)
    assert_whole(refusal.value.compiled)


def test_a_model_is_repaired_even_if_the_trials_flatter_it(monkeypatch):
    model, data, tried = network(), rows(64), Trials.__call__
    goal = nxp_backend.compile(model, data, "imx93", effort="fast").fidelity[0].sqnr_db + 0.5
    monkeypatch.setattr(Trials, "__call__", lambda *given: Score(*(each + 4 for each in tried(*given))))
    assert nxp_backend.compile(model, data, "imx93", effort="fast", min_sqnr_db=goal).fidelity[0].sqnr_db >= goal


def test_a_cheap_repair_is_made_without_a_goal_but_never_at_an_int8_boundary():
    model, sample = offsets()
    data = sample(24)
    assert nxp_backend.compile(model, data, min_sqnr_db=None).fidelity[0].sqnr_db > 25
    with pytest.raises(FidelityError, match='io="float"'):
        nxp_backend.compile(model, data, effort="fast", io="int8")


def test_a_repair_that_does_not_fit_is_dropped_unless_the_goal_needs_it():
    torch.manual_seed(0)
    model, data = nn.Conv2d(1, 2, 1).eval(), torch.randn(8, 1, 8, 8).cumsum(3)
    model.bias.data += 5
    plain = nxp_backend.compile(model, data, "mcxn94x", effort="fast", min_sqnr_db=None)
    tight = {"target": "mcxn94x", "effort": "fast", "sram_budget": plain.report.ram.total_bytes}
    assert nxp_backend.compile(model, data, effort="fast", min_sqnr_db=3).widenings
    assert_whole(nxp_backend.compile(model, data, min_sqnr_db=3, **tight))
    with pytest.raises(nxp_backend.BudgetError, match="Once repaired"):
        nxp_backend.compile(model, data, min_sqnr_db=15, **tight)


def test_the_user_fixes_the_precision_of_named_layers():
    model, data = nn.Sequential(network(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)).eval(), rows(8)
    compiled = nxp_backend.compile(model, data, "imx93", effort="fast", precision={"0.0": "int16", "2": "float"})
    layers = [node for node in compiled.partitions[0].plan.graph.nodes if node.op == "FULLY_CONNECTED"]
    assert {node.origin.module: node.output.q.bits for node in layers if node.origin.module != "0.2"} == {
        "0.0": 16,
        "1": 8,
    }
    assert [(left.module, left.reason) for left in compiled.report.cpu_operators] == [("2", "precision names 2")]
    for precision, target, message in [
        ({"1": "int4"}, "imx93", "'int4'"),
        ({"head": "int16"}, "imx93", "precision names head"),
        ({"0": "int8", "0.0": "int16"}, "imx93", "both"),
        ({"1": "int16"}, "mcxn94x", "lacks int16"),
    ]:
        with pytest.raises(OptionError, match=message):
            nxp_backend.compile(model, data, target, effort="fast", precision=precision)


@pytest.mark.parametrize("keep_on_cpu", [(), torch.ops.aten.log])
def test_a_logarithm_takes_its_epsilon_to_the_cpu_but_no_layer(keep_on_cpu):
    torch.manual_seed(0)
    model = Function(lambda conv, x: F.relu(conv(torch.log(x + 1e-6))), nn.Conv2d(3, 4, 3))
    compiled = nxp_backend.compile(model, torch.randn(8, 3, 8, 8) ** 2, effort="fast", keep_on_cpu=keep_on_cpu)
    assert [left.operator for left in compiled.report.cpu_operators] == ["aten.add", "aten.log"]
    assert not compiled.widenings and compiled.fidelity[0].sqnr_db > 25

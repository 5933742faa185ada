"""`compile` as a caller sees it: data, options, errors, state and structure."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nxp_backend
from nxp_backend import BudgetError, DataError, ModelError, OptionError
from testkit.harness import (
    Function,
    assert_close,
    assert_equal,
    assert_whole,
    channels_last,
    compile_fast,
    float_results,
    operators,
)
from testkit.zoo import samples

IMAGE = [(1, 3, 8, 8)]


def cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Conv2d(8, 4, 3), nn.ReLU6()
    return nn.Sequential(*layers).eval()


def fast(model, calibration, **options):
    return nxp_backend.compile(model, calibration, effort="fast", **options)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("total", torch.full((1, 4), 0.5))

    def forward(self, x):
        self.total.mul_(0.5).add_(self.layer(x))
        return self.total.tanh()


def test_channels_last_needs_no_transpose_and_contiguous_needs_them_only_at_the_ends():
    last, _ = compile_fast(cnn(), IMAGE, layout=channels_last)
    assert operators(last) == ["CONV_2D", "CONV_2D"]
    assert [str(node["activation"]) for node in last.partitions[0].plan.graph.nodes] == ["RELU", "RELU6"]
    assert operators(compile_fast(cnn(), IMAGE)[0]) == ["TRANSPOSE", "CONV_2D", "CONV_2D", "TRANSPOSE"]


def test_every_form_of_the_same_data_gives_the_same_bytes():
    images = torch.randn(6, 3, 8, 8)
    singles = list(images.split(1))
    expected = fast(cnn(), singles).pte
    forms = [
        ((x,) for x in singles),
        [x.double().numpy() for x in singles],
        images,
        DataLoader(TensorDataset(images, torch.arange(6)), batch_size=4),
    ]
    for calibration in forms:
        assert fast(cnn(), calibration).pte == expected
    assert fast(cnn(), images.split(3), example_inputs=(singles[0],)).pte == expected
    program = torch.export.export(cnn(), (singles[0],))
    assert fast(program, DataLoader(TensorDataset(images, torch.arange(6)), batch_size=4)).pte == expected


def test_labels_do_not_land_in_an_optional_argument():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x * mask)

    compiled = fast(Masked(4, 4).eval(), DataLoader(TensorDataset(torch.randn(6, 4), torch.arange(6)), batch_size=3))
    assert [spec.name for spec in compiled.inputs] == ["x"]


def test_run_takes_any_form_of_the_same_values():
    compiled, data = compile_fast(cnn(), IMAGE)
    (x,) = data[0]
    for form in (x.numpy(), x.double(), channels_last([x])[0], x.mT.contiguous().mT, x.clone().requires_grad_()):
        assert_equal(compiled.run(x), compiled.run(form))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), "takes 1 input .* not 0"),
        ((torch.zeros(1, 3, 8, 9),), r"shape \[1, 3, 8, 8\], not \[1, 3, 8, 9\]"),
        ((torch.zeros(IMAGE[0], dtype=torch.uint8),), "float32, not torch.uint8"),
        (("photo.png",), "not str"),
    ],
)
def test_run_names_a_wrong_input(inputs, message):
    with pytest.raises(DataError, match=message):
        compile_fast(cnn(), IMAGE)[0].run(*inputs)


def with_nan():
    data = samples(IMAGE, 3)
    data[2][0][0, 0, 0, 0] = float("nan")
    return data


def half_in_training():
    model = cnn()
    model[3].train()
    return model


def dynamic():
    return torch.export.export(cnn(), (torch.randn(2, 3, 8, 8),), dynamic_shapes=({0: torch.export.Dim("batch")},))


@pytest.mark.parametrize(
    ("model", "calibration", "options", "error", "message"),
    [
        (lambda: cnn().train(), None, {}, ModelError, r"model\.eval\(\)"),
        (half_in_training, None, {}, ModelError, r"dropout in 3 .*model\.eval\(\)"),
        (lambda: torch.export.export(cnn().train(), samples(IMAGE, 1)[0]), None, {}, ModelError, "training mode"),
        (dynamic, None, {}, ModelError, "dynamic shape .* without `dynamic_shapes`"),
        (lambda: Function(lambda x: x if x.sum() > 0 else -x), None, {}, ModelError, "could not trace"),
        (lambda: "model.pt", None, {}, ModelError, "not str"),
        (cnn, [], {}, DataError, "empty"),
        (cnn, 3, {}, DataError, "iterable"),
        (cnn, with_nan(), {}, DataError, "item 2 .* NaN"),
        (cnn, samples(IMAGE, 1) + samples([(1, 3, 9, 8)], 1), {}, DataError, r"item 1 .* \[1, 3, 9, 8\]"),
        (cnn, None, {"target": "imx8"}, OptionError, "imxrt700, .*imx93"),
        (cnn, None, {"io": "uint8"}, OptionError, "'float' or 'int8'"),
        (cnn, None, {"sram_budget": "1M"}, OptionError, "number of bytes"),
        (cnn, None, {"keep_on_cpu": "head"}, OptionError, "head, which the model does not run"),
        (cnn, None, {"sram_budget": 1000}, BudgetError, 'io="int8"'),
    ],
)
def test_bad_input_is_named(model, calibration, options, error, message):
    with pytest.raises(error, match=message):
        fast(model(), samples(IMAGE, 2) if calibration is None else calibration, **options)


@pytest.mark.parametrize(("build", "shapes"), [(cnn, IMAGE), (lambda: Counter().eval(), [(1, 4)])])
@pytest.mark.parametrize("effort", ["fast", "accurate"])
def test_the_callers_model_and_data_are_not_changed(build, shapes, effort):
    model, data = build(), samples(shapes, 8)
    before = copy.deepcopy((model.state_dict(), data))
    random_state = torch.get_rng_state()
    compiled = nxp_backend.compile(model, data, effort=effort)
    compiled.run(*data[0])
    compiled.validate(data)
    assert_equal(before, (model.state_dict(), data))
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert torch.equal(random_state, torch.get_rng_state())


class LastToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)
        self.register_buffer("last", torch.zeros(1, 4))

    def forward(self, token):
        result = self.head(self.last)
        self.last.copy_(self.table(token))
        return result


def test_a_parameter_may_flow_into_state_on_the_cpu():
    model, data = LastToken().eval(), [(torch.tensor([index]),) for index in range(9)]
    loaded = nxp_backend.load(nxp_backend.compile(model, data, effort="fast", keep_on_cpu=["table"]).pte)
    assert_close(float_results(model, data), [loaded.run(*sample) for sample in data])


def test_state_starts_from_the_models_carries_over_and_resets():
    model = Counter().eval()
    compiled, data = compile_fast(model, [(1, 4)])
    assert_whole(compiled)
    for runner in (compiled, nxp_backend.load(compiled.pte)):
        first = [runner.run(*sample) for sample in data]
        assert_close(float_results(model, data), first)
        runner.reset()
        assert_equal(first, [runner.run(*sample) for sample in data])
    graph = compiled.partitions[0].plan.graph
    assert graph.inputs[1].quantization == graph.outputs[1].quantization


def test_writes_through_views_mean_what_they_do_in_pytorch():
    def body(layer, x):
        y = layer(x)
        left = y[:, :2]
        y.relu_()
        y[:, 3:] *= 2
        return left + 1, y

    model = Function(body, nn.Linear(4, 4))
    compiled, data = compile_fast(model, [(1, 4)])
    assert_close(float_results(model, data), [compiled.run(*sample) for sample in data])


def test_nested_inputs_and_outputs_keep_their_order_and_names():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 2), nn.Linear(5, 3)

        def forward(self, sensors, gain):
            late = self.b(sensors["audio"]) * gain
            return {"scores": late, "boxes": (self.a(sensors["image"]), late.relu())}

    model = Heads().eval()
    data = [({"image": a, "audio": b}, c) for a, b, c in samples([(1, 4), (1, 5), (1, 3)], 8)]
    compiled = fast(model, data)
    assert_whole(compiled)
    graph = compiled.partitions[0].plan.graph
    assert [tensor.name for tensor in graph.inputs] == ["sensors_image", "sensors_audio", "gain"]
    assert [tensor.name for tensor in graph.outputs] == compiled.output_names == ["scores", "boxes_0", "boxes_1"]
    got = [compiled.run(*sample) for sample in data]
    assert_close([torch.utils._pytree.tree_leaves(model(*sample)) for sample in data], got)
    sensors, gain = data[0]
    for runner in (compiled, nxp_backend.load(compiled.pte)):
        assert_equal(got[0], runner.run(dict(reversed(sensors.items())), gain))
        assert_equal(got[0], runner.run(sensors["image"], sensors["audio"], gain))


@pytest.mark.parametrize("selector", ["4", nn.ReLU6, "ReLU6", torch.ops.aten.hardtanh, ["4", "5"]])
def test_keep_on_cpu(selector):
    model = cnn()
    compiled, data = compile_fast(model, IMAGE, layout=channels_last, keep_on_cpu=selector)
    left = compiled.report.cpu_operators
    assert [operator.module for operator in left] == (
        list(selector) if isinstance(selector, list | str) and "4" in selector else ["5"]
    )
    assert all("keep_on_cpu" in operator.reason for operator in left)
    loaded = nxp_backend.load(compiled.pte)
    assert_close(float_results(model, data), [loaded.run(*sample) for sample in data])


def test_int8_io_is_the_float_program_without_its_ends():
    floats, data = compile_fast(cnn(), IMAGE, layout=channels_last)
    compiled, _ = compile_fast(cnn(), IMAGE, layout=channels_last, io="int8")
    (entering,), (leaving,) = compiled.input_quantization, compiled.output_quantization
    x = entering.quantize(data[0][0])
    for runner in (compiled, nxp_backend.load(compiled.pte)):
        (y,) = runner.run(x)
        assert y.dtype == torch.int8
        np.testing.assert_array_equal(leaving.dequantize(y.numpy()), floats.run(*data[0])[0])
    method = nxp_backend.runtime.read(compiled.pte).methods["forward"]
    assert (method.inputs[0].quantization, method.outputs[0].quantization) == (entering, leaving)
    assert method.planned_bytes < nxp_backend.runtime.read(floats.pte).methods["forward"].planned_bytes / 2
    compiled.validate(data)


def test_int8_io_refuses_an_output_made_on_the_cpu():
    with pytest.raises(OptionError, match="made on the CPU"):
        compile_fast(cnn(), IMAGE, io="int8", keep_on_cpu="5")


def test_the_budget_covers_the_arena_and_executorchs_buffers():
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 2, 3, 2))
    options = {"shapes": [(1, 3, 64, 64)], "count": 1, "layout": channels_last}
    roomy, data = compile_fast(model, **options)
    tight, _ = compile_fast(model, **options, sram_budget=120_000)
    buffers = nxp_backend.runtime.read(tight.pte).methods["forward"].planned_bytes
    assert tight.partitions[0].plan.arena_bytes + buffers <= 120_000 < roomy.partitions[0].plan.arena_bytes
    assert_equal(roomy.run(*data[0]), tight.run(*data[0]))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    compiled, path = compile_fast(cnn(), IMAGE)[0], tmp_path / "model.pte"
    compiled.save(path)
    assert path.read_bytes() == compiled.pte
    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*model\.pte"):
        compiled.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_cpu_layer_keeps_its_weights_out_of_ram():
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64))
    compiled, data = compile_fast(model, [(1, 4)], keep_on_cpu="1")
    assert nxp_backend.runtime.read(compiled.pte).methods["forward"].planned_bytes < model[1].weight.nbytes / 4
    assert_close(float_results(model, data), [nxp_backend.load(compiled.pte).run(*sample) for sample in data])


def test_padding_that_crops_runs_on_the_cpu():
    model = Function(lambda f, x: nn.functional.pad(f(x), (-1, 2, 1, -2), value=1), nn.Conv2d(3, 3, 1))
    compiled, data = compile_fast(model, IMAGE, keep_on_cpu=torch.ops.aten.pad)
    assert_close(float_results(model, data), [nxp_backend.load(compiled.pte).run(*sample) for sample in data])

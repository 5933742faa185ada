"""Files from TensorFlow's converter: read, run, rewritten and deployed. testkit/keras_models.py makes them."""

import io
import re
import runpy
import subprocess
import zipfile
from functools import cache

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from nxp_backend import (
    BudgetError,
    FileFormatError,
    OptionError,
    Simulator,
    UnsupportedError,
    ValidationError,
    compile_tflite,
    inspect,
    testing,
    write_board_files,
)
from nxp_backend.ir import Graph, Node, Op, Quantization, Tensor
from nxp_backend.passes import imported
from nxp_backend.recompile.equivalence import differs
from nxp_backend.simulator import Evaluator
from nxp_backend.simulator.state import noise
from nxp_backend.tflite import read_any
from nxp_backend.tflite.tables import packed, unpack
from testkit.firmware import DOUBLES, Firmware
from testkit.fuzz_reader import check_with_custom_operators
from testkit.micro import run_litert, stream_micro
from testkit.tflite_files import KERAS, Foreign, around_a_custom_operator, convolution, lstm_file
from testkit.vela import compiled_by_vela

FILES = {name: path.read_bytes() for name, path in KERAS.items()} | {"custom": around_a_custom_operator()}
IN_MICRO = ["classifier", "gru", "lstm", "lstm_float", "shuffled", "streaming", "two_signatures"]


@cache
def compiled(name, target="mcxn94x", optimize="memory"):
    return compile_tflite(FILES[name], target, optimize=optimize)


def samples_for(data, count=5):
    random = np.random.default_rng(1)
    return [[noise(tensor, random) for tensor in read_any(data).graph.inputs] for _ in range(count)]


def used_by_micro(data, capfd):
    from tflite_micro import runtime

    runtime.Interpreter.from_bytes(data, arena_size=1 << 22).print_allocations()
    return [int(size) for size in re.findall(r"Arena allocation (?:total|head) (\d+)", "".join(capfd.readouterr()))]


def operator_names(data):
    return [nodes[0].name for nodes in read_any(data).decoded[0] if nodes]


@pytest.mark.parametrize("name", IN_MICRO)
def test_tflite_micro_gives_the_same_stream_in_no_more_arena(name, capfd):
    result, samples = compiled(name), samples_for(FILES[name])
    figures = result.report.rewriting
    expected = stream_micro(FILES[name], samples, figures.before.arena_bytes)
    np.testing.assert_equal(stream_micro(result.tflite, samples, figures.after.arena_bytes), expected)
    (before, head), (after, _) = (used_by_micro(data, capfd) for data in (FILES[name], result.tflite))
    assert inspect(FILES[name]).ram.activation_bytes == head
    assert after < before / 1.5 if name in ("classifier", "two_signatures") else after <= before
    assert bool(figures.kept) == (result.tflite == FILES[name]) == ("This is the original" in str(result.report))


@pytest.mark.parametrize(
    "data",
    [
        *(FILES[name] for name in ("streaming", "lstm", "lstm_float")),
        lstm_file(power=-14, time_major=True),
        lstm_file(power=-9, clip=0.7),
        lstm_file("int16", power=-12),
    ],
    ids=["variables", "bidirectional", "float", "time major", "clipped", "int16"],
)
def test_state_carries_over_as_in_tflite_micro(data):
    samples = samples_for(data, 8)
    samples[1] = samples[0]
    expected = np.array(stream_micro(data, samples))
    assert not np.array_equal(expected[0], expected[1])
    for runner in (Evaluator(read_any(data).graph), simulator := Simulator(data)):
        for _ in range(2):
            np.testing.assert_allclose([runner.run(*sample) for sample in samples], expected, atol=1e-6, rtol=0)
            runner.reset()
    simulator.trace(*samples[2])
    np.testing.assert_allclose(simulator.run_batch(np.array(samples)[:, 0])[0], expected[:, 0], atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["dilated", "heads"])
def test_shapes_that_the_converter_left_open_are_worked_out(name):
    assert "TFLite Micro cannot run this file" in str(inspect(FILES[name]))
    result, (sample,) = compiled(name), samples_for(FILES[name], 1)
    expected = run_litert(FILES[name], *sample)
    np.testing.assert_equal(run_litert(result.tflite, *sample), expected)
    for actual, wanted in zip(stream_micro(result.tflite, [sample])[0], expected, strict=True):
        # LiteRT's float ELU and its FULLY_CONNECTED round otherwise than TFLite Micro's.
        assert actual.shape == wanted.shape and np.abs(actual - wanted.astype(float)).max() <= np.ptp(wanted * 1.0) / 50
    assert "TFLite Micro cannot run this" not in str(result.report)


def test_ports_signatures_metadata_and_appended_files_are_kept():
    model = unpack(FILES["two_signatures"])
    model.buffers.append(schema.BufferT(np.frombuffer(b"about the model", np.uint8)))
    model.metadata.append(schema.MetadataT(b"TFLITE_METADATA", len(model.buffers) - 1))
    with zipfile.ZipFile(file := io.BytesIO(packed(model)), "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    original = file.getvalue()
    result = compile_tflite(original, "mcxn94x", optimize="memory").tflite

    def described(data):
        interpreter, tables = Interpreter(model_content=data), unpack(data)
        ports = [*interpreter.get_input_details(), *interpreter.get_output_details()]
        runners = [interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()]
        return (
            [[port[key] for key in ("name", "shape", "dtype", "quantization")] for port in ports],
            [run(x=np.full(run.get_input_details()["x"]["shape"], 77, np.int8)) for run in runners],
            {e.name: bytes(tables.buffers[e.buffer].data) for e in tables.metadata if b"Offline" not in e.name},
            zipfile.ZipFile(io.BytesIO(data)).read("labels.txt"),
        )

    assert len(operator_names(result)) > len(operator_names(original))
    np.testing.assert_equal(described(result), described(original))


def test_a_custom_operator_passes_through_while_the_rest_shrinks():
    result = compiled("custom")
    figures, (left,) = result.report.rewriting, result.report.cpu_operators
    assert figures.after.arena_bytes < figures.before.arena_bytes / 1.3 and left.operator == "custom 'Mystery'"

    def described(data):
        tables = unpack(data)
        (graph,) = tables.subgraphs
        (op,) = (op for op in graph.operators if tables.operatorCodes[op.opcodeIndex].customCode == b"Mystery")
        operands = [graph.tensors[index] if index >= 0 else None for index in (*op.inputs, *op.outputs)]
        return bytes(op.customOptions), [t and (t.type, t.shape, tables.buffers[t.buffer].data) for t in operands]

    np.testing.assert_equal(described(result.tflite), described(FILES["custom"]))
    with pytest.raises(FileFormatError, match="custom 'Mystery'"):
        result.run(*samples_for(FILES["custom"])[0])


def test_shuffles_by_gather_leave_the_cpu_and_the_graph():
    result, sample = compiled("shuffled", "imx93", "speed"), samples_for(FILES["shuffled"])[0]
    before, after = result.report.rewriting.before, result.report.rewriting.after
    assert (before.cpu_operators, after.cpu_operators) == (4, 0) and after.cycles < before.cycles
    assert not {"GATHER", "TRANSPOSE"} & set(operator_names(result.tflite))
    # It has no plan of ours, which Vela would keep.
    np.testing.assert_equal(Simulator(compiled_by_vela(result.tflite)).run(*sample), result.run(*sample))
    assert read_any(result.tflite).offline is None


def test_a_rewrite_that_changed_a_result_would_be_dropped(monkeypatch):
    moved = imported._moved

    def wrongly(move, x):
        return moved(move, x)[:, ::-1] if move.op is Op.GATHER else moved(move, x)

    monkeypatch.setattr(imported, "_moved", wrongly)
    with pytest.warns(UserWarning, match="other results"):
        assert "GATHER" in operator_names(compile_tflite(FILES["shuffled"], "mcxn94x").tflite)


def test_a_model_that_refuses_noise_is_still_compared():
    def root(scale):
        x, y = (Tensor((1, 64), np.dtype(np.int8), Quantization.of(each)) for each in (0.1, scale))
        return Graph((x,), (Node(Op.RSQRT, (x,), y, {}),), (y,))

    assert differs(root(0.02), root(0.03)) and not differs(root(0.02), root(0.02))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_with_custom_operators_keep_their_results_in_the_planned_arena(seed):
    check_with_custom_operators(seed)


def test_weights_outside_the_flatbuffer_come_inside_and_a_stale_plan_is_replaced():
    outside, tail, start = unpack(FILES["classifier"]), b"", 16384
    for buffer in (buffer for buffer in outside.buffers if buffer.data is not None):
        buffer.offset, buffer.size = start + len(tail), len(buffer.data)
        tail, buffer.data = tail + bytes(buffer.data), None
    stale = unpack(compiled("classifier").tflite)
    stale.subgraphs[0].tensors.append(stale.subgraphs[0].tensors[-1])
    samples = samples_for(FILES["classifier"], 1)
    for data in (packed(outside).ljust(start) + tail, packed(stale)):
        result = compile_tflite(data, "mcxn94x")
        np.testing.assert_equal(stream_micro(result.tflite, samples), stream_micro(FILES["classifier"], samples))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (FILES["open_size"], "size of its input 'serving_default_x:0' is not fixed"),
        (FILES["dynamic_range"], "no rewrite"),
        (lambda: compiled_by_vela(FILES["shuffled"]), "vendor's compiler"),
        (around_a_custom_operator("NeutronGraph"), "vendor's compiler"),
        (lambda: compiled("classifier").tflite, "no rewrite|more bytes"),
    ],
    ids=["open size", "not int8", "Vela's", "NXP's", "ours"],
)
def test_the_original_is_kept_with_the_reason(data, reason):
    data = data() if callable(data) else data
    result = compile_tflite(data, "mcxn94x", optimize="memory")
    assert result.tflite == data and re.search(reason, result.report.to_dict()["rewriting"]["kept"])
    assert "<svg" in result.report.to_html()


def test_a_budget_counts_what_kernels_keep_and_comes_before_speed():
    result = compile_tflite(FILES["classifier"], "mcxn94x", sram_budget=19_000)
    assert stream_micro(result.tflite, samples_for(result.tflite, 1), 19_000) and "over the budget, so" in str(
        result.report
    )
    least = compiled("custom").report.ram.total_bytes
    assert compile_tflite(FILES["custom"], "mcxn94x", sram_budget=least + 2000).report.ram.total_bytes <= least + 2000
    for name in ("classifier", "streaming", "open_size"):
        with pytest.raises(BudgetError, match="1,000"):
            compile_tflite(FILES[name], "mcxn94x", sram_budget=1000)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (FILES["lstm"][:4000], FileFormatError, "truncated"),
        (b"\x89HDF\r\n\x1a\n", FileFormatError, "not a .tflite"),
        (object(), OptionError, "bytes or the path"),
    ],
    ids=["cut short", "Keras's own", "a model"],
)
def test_what_is_no_whole_file_is_refused(source, error, message):
    with pytest.raises(error, match=message):
        compile_tflite(source)


def test_firmware_keeps_its_variables_and_sets_them_up_again(tmp_path):
    samples = samples_for(FILES["streaming"])
    write_board_files(compiled("streaming"), tmp_path, cpu=True, sample=samples[0])
    firmware, expected = Firmware(tmp_path), [y.ravel() for (y,) in stream_micro(FILES["streaming"], samples)]
    assert "MicroResourceVariables::Create(allocator, 1)" in (tmp_path / "model.cpp").read_text()
    for _ in range(2):
        np.testing.assert_equal([firmware.run(*sample) for sample in samples], expected)
        assert firmware.call("self_test") == 0
    write_board_files(FILES["streaming"], tmp_path, target="imx95", cpu=True, name="linux")
    model = runpy.run_path(str(tmp_path / "linux_runner.py"))["Model"]()
    model.run(*samples[0])
    assert model.self_test() == []


@pytest.mark.parametrize("name", ["streaming", "lstm"])
def test_velas_file_keeps_its_state_on_the_cpu(name, tmp_path):
    deployment, samples = write_board_files(compiled(name, "imx93", "speed"), tmp_path), samples_for(FILES[name])
    shipped = Simulator(tmp_path / "model.tflite")
    np.testing.assert_equal([shipped.run(*sample) for sample in samples], stream_micro(FILES[name], samples))
    assert deployment.runs_on != "CPU" and "CONV_2D" not in deployment.cpu_kernels


def test_firmware_supplies_a_custom_kernel_and_the_self_test_says_what_it_lacks(tmp_path):
    deployment = write_board_files(around_a_custom_operator('a"b'), tmp_path, target="imx93")
    assert deployment.cpu_kernels == ('a"b',)
    assert r'AddCustom("a\042b", model_register_a_22b())' in (tmp_path / "model.cpp").read_text()
    assert "only checks that the model runs" in (tmp_path / "README.md").read_text()
    for command in (["cc", "model_self_test.c"], ["c++", "model.cpp"]):
        subprocess.run([*command, "-fsyntax-only", "-Wall", "-Werror", f"-I{DOUBLES}"], cwd=tmp_path, check=True)


def test_two_cpu_operators_can_read_one_result_of_the_npu_in_two_shapes(tmp_path):
    f = Foreign()
    x = convolution(f, f.input(1, 4, 4, 2), 4)
    flat = f.operator("RESHAPE", [x, f.constant([16, 4])], [f.tensor(16, 4)])
    outputs = (
        f.operator("DEQUANTIZE", [flat], [f.tensor(16, 4, dtype="float32")]),
        f.operator("Mystery", [x], [f.tensor(3)]),
    )
    f.graph.outputs = list(outputs)
    assert write_board_files(f.bytes(), tmp_path, target="imx93").cpu_kernels == ("DEQUANTIZE", "Mystery", "RESHAPE")


def test_what_no_board_could_run_is_refused(tmp_path):
    f = Foreign()
    f.operator("GELU", [convolution(f, f.input(1, 4, 4, 2), 2)], [f.tensor(1, 4, 4, 2)])
    for data, message in [
        (f.bytes(), "no GELU"),
        (FILES["dynamic_range"], "dynamic-range"),
        (FILES["open_size"], "not fixed"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            write_board_files(data, tmp_path, target="mcxn94x", cpu=True)
    with pytest.raises(OptionError, match="ExecuTorch runs no"):
        write_board_files(compiled("classifier"), tmp_path, runtime="executorch")
    assert not any(tmp_path.iterdir())


def test_the_assertions_take_the_result(tmp_path):
    result, samples = compiled("streaming"), samples_for(FILES["streaming"])
    testing.assert_sram_within(result)
    testing.assert_cycles_within(result, 1000)
    testing.assert_fully_delegated(result, allow=["CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"])
    testing.assert_golden(result, samples, tmp_path / "golden.npz", update=True)
    testing.assert_golden(compiled("streaming", optimize="speed"), samples, tmp_path / "golden.npz")
    changed = unpack(FILES["streaming"])
    (weights,) = (t for t in changed.subgraphs[0].tensors if t.shape.tolist() == [8, 3, 1, 8])
    changed.buffers[weights.buffer].data = changed.buffers[weights.buffer].data[::-1].copy()
    with pytest.raises(ValidationError, match=r"first layer that differs is .*conv2d"):
        testing.assert_golden(compile_tflite(packed(changed)), samples, tmp_path / "golden.npz")
    real = (result.outputs[0].quantization.dequantize(y) for (y,) in stream_micro(FILES["streaming"], samples))
    testing.assert_close(result, lambda x: next(real), samples, steps=0)
    with pytest.raises(ValidationError, match="is off by"):
        testing.assert_close(result, lambda x: np.full((1, 4), 9.0), samples, steps=3)

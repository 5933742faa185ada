import ctypes
import errno
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

import nxp_backend
from nxp_backend import OptionError, tflite, write_board_files
from nxp_backend.deploy.golden import golden_values
from nxp_backend.deploy.interface import Interface
from nxp_backend.deploy.kernels import BUILTINS, kernel, kernels_for
from nxp_backend.errors import UnsupportedError
from nxp_backend.ir import Builder, Op, Quantization
from nxp_backend.runtime import read
from nxp_backend.tflite.tables import unpack
from nxp_backend.vendor.model import operators_of
from testkit.firmware import DOUBLES, Firmware, allocates
from testkit.micro import run_micro

from . import programs
from .programs import IMAGE, Accumulator, Q

ON_CPU = {"runtime": "tflite-micro", "cpu": True}


def test_the_header_describes_the_model_and_the_self_test_passes_on_the_given_sample(tmp_path):
    compiled = programs.convolution("mcxn94x")
    deployment = write_board_files(compiled, tmp_path, name="eye", sample=[IMAGE.contiguous().numpy()], **ON_CPU)
    assert set(deployment.files) == set(tmp_path.iterdir())
    assert json.loads(json.dumps(deployment.to_dict()))["runs_on"] == "CPU"
    assert "the CPU, not the NPU" in str(deployment)
    firmware = Firmware(tmp_path, "eye")
    assert firmware.kernels == {"CONV_2D"}
    assert (firmware.macros["EYE_INPUT0_SHAPE"], firmware.macros["EYE_OUTPUT0_SHAPE"]) == (
        "{1, 6, 5, 3}",
        "{1, 6, 5, 4}",
    )
    assert float(firmware.macros["EYE_INPUT0_SCALE"].rstrip("f")) == Q.scale
    numbers = ["RUNS_ON_NPU", "INPUT0_CHANNELS_LAST", "OUTPUT0_ZERO_POINT", "OUTPUT0_TOLERANCE"]
    assert list(map(firmware.number, numbers)) == [0, 1, 3, 0]
    assert firmware.call("self_test") == 0
    (expected,) = run_micro(firmware.data, Q.quantize(IMAGE.permute(0, 2, 3, 1).numpy()))
    assert np.array_equal(firmware.tensor("output0"), expected.ravel())


def test_state_is_fed_back_and_reset(tmp_path):
    write_board_files(programs.accumulator(), tmp_path, **ON_CPU)
    firmware, step = Firmware(tmp_path), np.full(4, 0.25)
    for _ in range(2):
        for runs in range(3):
            assert np.array_equal(
                Q.dequantize(firmware.run(Q.quantize(step))), Accumulator.INITIAL[0].numpy() + (runs - 1) * step
            )
        firmware.call("reset")
    firmware.run(Q.quantize(step))
    assert firmware.call("self_test") == 0
    assert not firmware.init(firmware.arena[:-1])
    assert firmware.call("self_test") == -1
    assert firmware.init(firmware.arena)
    assert firmware.call("self_test") == 0


def test_velas_file_gets_its_operator_an_arena_and_a_tolerance_that_is_enforced(tmp_path):
    deployment = write_board_files(programs.convolution(), tmp_path, runtime="tflite-micro")
    (partition,) = read(programs.convolution()).methods["forward"].partitions
    errors = np.zeros((1, 6, 5, 4), int)

    def npu(_, image):
        (exact,) = run_micro(partition.payload, image)
        return [exact - np.where(exact > 0, errors, -errors)]

    firmware = Firmware(tmp_path, npu=npu)
    assert (firmware.kernels, firmware.number("RUNS_ON_NPU"), deployment.cpu_kernels) == ({"ethos-u"}, 1, ())
    assert firmware.number("FAST_MEMORY_BYTES") == deployment.fast_memory_bytes
    assert deployment.cycles > 0
    assert firmware.data.count(b"OfflineMemoryAllocation") == 1 and b"NxpAccessors" not in firmware.data
    assert allocates(firmware.data, deployment.arena_bytes)
    assert (firmware.number("OUTPUT0_TOLERANCE"), firmware.call("self_test")) == (0, 0)
    errors[0, 2, 3, :2] += 1
    assert firmware.call("self_test") == 2


def test_an_npu_that_cannot_be_simulated_gets_a_tolerance():
    interface = Interface(read(programs.convolution("imxrt700")).methods["forward"])
    (tolerance,) = golden_values(interface, None, on_npu=True, shipped=None).tolerances
    assert 3 <= tolerance < 16


def test_the_self_test_says_which_value_failed_and_the_hooks_work(tmp_path):
    class Mismatch(ctypes.Structure):
        _fields_ = (
            *(("output", ctypes.c_int), ("name", ctypes.c_char_p), ("index", ctypes.c_size_t)),
            *(("got", ctypes.c_double), ("golden", ctypes.c_double)),
        )

    graph, errors = programs.accumulator_graph(), np.zeros((2, 1, 4), np.int8)
    inputs = map(programs.example, graph.inputs)
    write_board_files(programs.program(programs.delegate(graph), *inputs), tmp_path, **ON_CPU)
    firmware = Firmware(tmp_path, npu=lambda data, *arrays: run_micro(data, *arrays) ^ errors)
    assert firmware.call("self_test") == 0 and not firmware.call("self_test_mismatch", result=ctypes.c_void_p)
    errors[1, 0, 2:] = 1
    assert firmware.call("self_test") == 2
    first = firmware.call("self_test_mismatch", result=ctypes.POINTER(Mismatch)).contents
    assert (first.output, first.name, first.index, abs(first.got - first.golden)) == (1, b"sum", 2, 1)

    events = []
    hook = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_bool)(lambda *event: events.append(event))
    for given in (hook, hook, None):
        firmware.call("set_profiler", given)
        firmware.run()
    assert events == 2 * [(0, b"FIRST", False), (0, b"FIRST", True), (1, b"SECOND", False), (1, b"SECOND", True)]
    assert firmware.call("arena_used_bytes") == firmware.arena.size - 1


def test_an_int8_kernel_is_registered_only_if_every_use_is_int8():
    b, wide = Builder(), Quantization.of(1 / 4096, bits=16)
    x, y = b.input((4,), Q), b.input((4,), wide)
    graph = b.finish(b.emit(Op.MUL, x, x), b.emit(Op.ADD, x, x), b.emit(Op.ADD, y, y))
    calls = [found.call for found in kernels_for(operators_of(unpack(tflite.write(graph))))]
    assert calls == ["AddAdd()", "AddMul(tflite::Register_MUL_INT8())"]


def test_the_firmwares_own_readme_and_build_file_are_kept_and_so_are_another_models(tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    for name in ("eye", "ear", "eye"):
        deployment = write_board_files(programs.convolution(), tmp_path, name=name, **ON_CPU)
    assert (tmp_path / "README.md").read_text() == "Mine" and tmp_path / "CMakeLists.txt" in deployment.files
    assert "ear.cpp" in (tmp_path / "ear.cmake").read_text() and not (tmp_path / "eye.cmake").exists()
    assert "`ear.cmake`" in (tmp_path / "ear_README.md").read_text()
    assert "Never give `eye.tflite` to Vela" in (tmp_path / "eye_README.md").read_text()


_HOSTS = {
    "a_target": "add_library(tflm INTERFACE)\ntarget_include_directories(tflm INTERFACE {0})\nset(TFLITE_MICRO tflm)",
    "a_library_file": "set(TFLITE_MICRO m)\nset(TFLITE_MICRO_DIR {0})",
    "zephyr": "function(zephyr_compile_definitions)\nendfunction()\ntarget_include_directories(app PRIVATE {0})",
    "mcuxpresso": "set(MCUX_SDK_PROJECT_NAME app)\ntarget_include_directories(app PRIVATE {0})",
}


@pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed")
@pytest.mark.parametrize("host", _HOSTS)
def test_cmake_builds_and_links_the_files(tmp_path, host):
    write_board_files(programs.accumulator(), tmp_path / "my board", **ON_CPU)
    (tmp_path / "main.c").write_text('#include "model.h"\nint main(void) { return model_self_test(); }\n')
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nset(CMAKE_C_COMPILER_WORKS 1)\nset(CMAKE_CXX_COMPILER_WORKS 1)\n"
        f"project(firmware C CXX)\nadd_executable(app main.c)\n{_HOSTS[host].format(DOUBLES)}\n"
        'add_subdirectory("my board")\nif(TARGET model)\ntarget_link_libraries(app model)\nendif()\n'
    )
    for arguments in (["-B", "build"], ["--build", "build"]):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
    assert (tmp_path / "build" / "app").exists()


def test_every_operator_is_added_by_the_name_that_tflite_micro_has_for_it():
    header = (DOUBLES / "tensorflow/lite/micro/micro_mutable_op_resolver.h").read_text()
    methods = {name: f"Add{method}()" for method, name in re.findall(r"KERNEL\((\w+), (\w+)\)", header)}
    for name in BUILTINS:
        assert kernel(name).call == methods[name]


def test_a_tensors_name_cannot_end_a_comment(tmp_path):
    b = Builder()
    graph = b.finish(b.emit(Op.RELU, b.input((4,), Q, name="*/ #error ??/\n")), names=["/* é \\"])
    write_board_files(programs.program(programs.Wrapped(graph), torch.zeros(4)), tmp_path, **ON_CPU)
    assert Firmware(tmp_path).call("self_test") == 0


def test_what_tflite_micro_cannot_run_is_named(tmp_path):
    b = Builder()
    exp = programs.Wrapped(b.finish(b.emit(Op.EXP, b.input((4,), Q))))
    for data, message in [
        (programs.program(exp, torch.zeros(4)), "TFLite Micro.*EXP|EXP.*TFLite Micro"),
        (programs.program(torch.nn.ReLU(), IMAGE), "no NxpBackend partition"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            write_board_files(data, tmp_path / "board", **ON_CPU)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"name": "../x"}, "goes into C"), ({"runtime": "zephyr"}, "no runtime 'zephyr'"), ({"cpu": True}, "only for")],
)
def test_bad_options_are_named(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        write_board_files(programs.convolution(), tmp_path, **options)


def test_a_full_disk_leaves_the_old_files(tmp_path, monkeypatch):
    write_board_files(programs.accumulator(), tmp_path, **ON_CPU)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    written = []

    def fsync(descriptor):
        written.append(descriptor)
        if len(written) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    for folder in (tmp_path, tmp_path / "new" / "board"):
        with pytest.raises(OSError, match="No space"):
            write_board_files(programs.convolution(), folder, **ON_CPU)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


class Smoother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Conv2d(5, 2, 3, padding=1)
        self.register_buffer("memory", torch.linspace(-1, 1, 60).reshape(1, 2, 6, 5))

    def forward(self, image):
        mixed = self.mix(torch.cat([image, self.memory], 1))
        self.memory.copy_(torch.tanh(mixed))
        return mixed


@pytest.mark.parametrize(("io", "image"), [("float", IMAGE.contiguous()), ("int8", IMAGE)])
def test_firmware_follows_a_compiled_model_with_state_call_for_call(tmp_path, io, image):
    torch.manual_seed(0)
    compiled = nxp_backend.compile(Smoother().eval(), [image, -image, image], "mcxn94x", io=io, effort="fast")
    write_board_files(compiled, tmp_path, **ON_CPU)
    firmware = Firmware(tmp_path)
    assert firmware.call("self_test") == 0

    def stored(tensor, label):
        values = (tensor.permute(0, 2, 3, 1) if firmware.number(f"{label}_CHANNELS_LAST") else tensor).numpy()
        q = Quantization.of(float(firmware.macros[f"MODEL_{label}_SCALE"][:-1]), firmware.number(f"{label}_ZERO_POINT"))
        return (q.quantize(values) if io == "float" else values).ravel()

    x = image if io == "float" else programs.quantize(image, compiled.input_quantization[0])
    outputs = [firmware.run(stored(x, "INPUT0")) for _ in range(3)]
    assert np.array_equal(outputs, [stored(compiled.run(x)[0], "OUTPUT0") for _ in range(3)])
    assert not np.array_equal(outputs[0], outputs[1])

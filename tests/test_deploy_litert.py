import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

from nxp_backend import Simulator, UnsupportedError, load, write_board_files
from nxp_backend.ir import Builder, Op
from nxp_backend.tflite.tables import unpack
from testkit.firmware import DOUBLES
from testkit.harness import channels_last, compile_fast

from . import programs
from .programs import IMAGE, Accumulator, Q

ON_CPU = {"runtime": "litert", "cpu": True}


def runner(folder):
    return runpy.run_path(str(folder / "model_runner.py"))


def test_the_runner_takes_and_gives_what_the_model_does(tmp_path):
    write_board_files(programs.convolution(), tmp_path, **ON_CPU)
    model = runner(tmp_path)["Model"]()
    (expected,) = load(programs.convolution()).run(IMAGE)
    for image in (IMAGE.numpy(), IMAGE.double().numpy(), Q.quantize(IMAGE)):
        np.testing.assert_allclose(model.run(image)[0], expected, atol=Q.scale, rtol=0)
    assert np.array_equal(model.run(IMAGE.numpy() * np.inf), model.run(np.sign(IMAGE.numpy()) * 100))
    for inputs, message in [
        ([], "takes 1 inputs"),
        ([IMAGE.permute(0, 2, 3, 1)], r"image must have shape \(1, 3, 6, 5\)"),
        ([IMAGE * np.nan], "NaN"),
        ([IMAGE.abs().byte()], "floats or int8, not uint8"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.run(*inputs)


def test_state_is_fed_back_and_the_self_test_names_what_is_wrong(tmp_path):
    write_board_files(programs.accumulator(), tmp_path, **ON_CPU)
    model, step = runner(tmp_path)["Model"](), np.full((1, 4), 0.25)
    for _ in range(2):
        for runs in range(3):
            assert np.array_equal(model.run(step)[0], Accumulator.INITIAL.numpy() + (runs - 1) * step)
        assert model.self_test() == []
    command = [sys.executable, tmp_path / "model_runner.py"]
    assert "passed" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    data = dict(np.load(tmp_path / "model_data.npz"))
    data["output0"][0, 1] ^= 64
    np.savez(tmp_path / "model_data.npz", **data)
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 1 and "output0 (difference): 1 of 4 values" in run.stderr


class Board:
    """LiteRT's interpreter with a delegate, which the Ethos-U simulator stands in for."""

    def __init__(self, model_path, experimental_delegates, **_):
        assert experimental_delegates == ["libethosu_delegate.so"]
        self.simulator, self.given = Simulator(model_path), {}

    def allocate_tensors(self):
        pass

    def get_input_details(self):
        return [{"index": i, "shape": t.shape, "dtype": t.dtype} for i, t in enumerate(self.simulator.inputs)]

    def get_output_details(self):
        return [{"index": index} for index in range(len(self.simulator.outputs))]

    def set_tensor(self, index, array):
        self.given[index] = array

    def invoke(self):
        self.get_tensor = self.simulator.run(*(array for _, array in sorted(self.given.items()))).__getitem__


def test_velas_file_runs_through_the_chips_delegate(tmp_path):
    deployment = write_board_files(programs.accumulator(), tmp_path, runtime="litert")
    assert (deployment.runs_on, deployment.cpu_kernels) == ("Ethos-U65-256", ())
    module = runner(tmp_path)
    with pytest.raises(SystemExit, match=r"does not load with .*no-delegate\.so"):
        module["main"](str(tmp_path / "no-delegate.so"))
    module["main"].__globals__.update(Interpreter=Board, load_delegate=str)
    assert module["Model"]().self_test() == []


def test_the_imx95_gets_the_neutron_compilers_file_and_its_own_delegate(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(DOUBLES)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Tanh())
    compiled, _ = compile_fast(model, [(1, 3, 8, 8)], layout=channels_last, target="imx95")
    assert {found.subject for found in compiled.report.assumptions} == {"TANH"} and not compiled.report.estimate
    with pytest.raises(UnsupportedError, match="Use litert"):
        write_board_files(compiled, tmp_path)
    deployment = write_board_files(compiled, tmp_path, runtime="litert")
    assert b"NeutronGraph" in deployment.files[0].read_bytes() and not deployment.model_in_sram
    assert runner(tmp_path)["DELEGATE"] == "libneutron_delegate.so"


def test_a_file_for_the_users_own_compiler_has_no_plan_whatever_the_chip(tmp_path):
    with pytest.raises(UnsupportedError, match="Use tflite-micro"):
        write_board_files(programs.convolution("mcxn54x"), tmp_path, runtime="litert")
    data = write_board_files(programs.convolution("mcxn54x"), tmp_path, **ON_CPU).files[0].read_bytes()
    assert {entry.name for entry in unpack(data).metadata} <= {b"NxpFormat", b"NxpOrigins"}
    assert "your own Vela or Neutron compiler" in (tmp_path / "README.md").read_text()


def test_a_tensors_name_stays_text(tmp_path):
    b, name = Builder(), '\'""") or exit(3) # é\n'
    graph = b.finish(b.emit(Op.RELU, b.input((4,), Q, name=name)))
    write_board_files(programs.program(programs.Wrapped(graph), torch.zeros(4)), tmp_path, **ON_CPU)
    assert runner(tmp_path)["INPUTS"][0].name == name

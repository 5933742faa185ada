import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn

import nxp_backend
from nxp_backend.cli import main
from nxp_backend.cli.arguments import parser
from nxp_backend.ir import Graph, Node, Op, Quantization, Tensor
from nxp_backend.targets import TARGETS
from nxp_backend.tflite import write
from testkit.harness import Function
from testkit.tflite_files import KERAS

ROOT = Path(__file__).parents[1]
FAST = "--effort fast"
MODELS = """
import logging, os, warnings
import torch
from torch import nn

class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.register_buffer("total", torch.ones(1, 4))

    def forward(self, ids, gain):
        self.total.copy_(self.total * 0.5 + self.embed(ids).mean(1) * gain)
        return {"file": self.total + gain, "order": gain.sort().values}

def streaming():
    torch.manual_seed(0)
    return Streaming()

def noisy():
    print("chatter"), os.write(2, b"chatter"), warnings.warn("chatter"), logging.warning("chatter")
    return nn.Linear(4, 2), torch.zeros(1, 4)

def broken():
    return {}["weights"]

def small():
    return nn.Linear(4, 2), torch.zeros(1, 4)

def mean_label(outputs, labels):
    return labels.float().mean()
"""


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 4 * 6, 5)).eval()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("cli"), np.random.default_rng(0)
    for name, seed in (("net", 0), ("other", 1)):
        torch.export.save(torch.export.export(network(seed), (torch.zeros(1, 3, 6, 8),)), folder / f"{name}.pt2")
    torch.save(network().state_dict(), folder / "checkpoint.pt")
    np.save(folder / "x.npy", rng.standard_normal((8, 3, 6, 8)))
    np.save(folder / "rows.npy", rng.standard_normal((8, 4)))
    np.savez(folder / "stream.npz", gain=rng.random((8, 4)), ids=rng.integers(0, 10, (8, 3)))
    (folder / "users_models.py").write_text(MODELS)
    assert main(f"compile {folder}/net.pt2 {folder}/x.npy -o {folder}/net.pte {FAST}".split()) == 0
    return folder


@pytest.fixture
def cli(folder, capfd, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, code=0):
        capfd.readouterr()
        got = main(line.split())
        out, err = capfd.readouterr()
        assert got == code, err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + err

    return run


def in_new_process(folder, line, *flags, **streams):
    command = [sys.executable, *flags, "-m", "nxp_backend", *line.split()]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm"}
    return subprocess.run(command, cwd=folder, env=environment, text=True, **streams)


def test_from_pt2_to_report_to_board_files(cli):
    text = cli(f"compile net.pt2 x.npy -o out/int8.pte --io int8 --channels-last -t mcxn94x --report out/r.html {FAST}")
    assert "All on the NPU" in text and all(word in Path("out/r.html").read_text() for word in ("NHWC", "<svg"))
    assert "TRANSPOSE" not in {layer.op for layer in nxp_backend.inspect("out/int8.pte").layers}
    assert cli("validate net.pt2 x.npy --pte out/int8.pte --min-sqnr 30 --max-steps 4 --json")["passed"]
    files = cli("deploy out/int8.pte -o board --runtime tflite-micro --cpu --sample x.npy --json")["files"]
    assert "board/model.tflite" in files
    cli("run out/int8.pte x.npy -o pte.npy")
    cli("run board/model.tflite x.npy -o tflite.npy")
    np.testing.assert_array_equal(np.load("pte.npy"), np.load("tflite.npy"))
    cli("run out/int8.pte x.npy -o integers.npy --integers")
    assert (np.load("pte.npy").dtype, np.load("integers.npy").dtype) == (np.float32, np.int8)


@pytest.mark.parametrize("shape", [(1, 6, 8, 3), (1, 6, 8, 5), (1, 3, 8, 5)])
def test_an_input_that_is_nhwc_already_stays_so(cli, shape):
    model = Function(lambda conv, x: conv(x.permute(0, 3, 1, 2)).mean((2, 3)), nn.Conv2d(shape[3], 4, 3))
    torch.export.save(torch.export.export(model, (torch.zeros(shape),)), "nhwc.pt2")
    np.save("nhwc.npy", np.random.default_rng(0).random((4, *shape[1:])))
    assert cli(f"compile nhwc.pt2 nhwc.npy {FAST} --json")["notes"] == []
    cli(f"compile nhwc.pt2 nhwc.npy {FAST} --channels-last -o flagged.pte")
    assert Path("flagged.pte").read_bytes() == Path("nhwc.pte").read_bytes()


@pytest.mark.parametrize(("camera", "model_order"), [("rgb", "--bgr"), ("bgr", ""), ("bgr", "--bgr")])
def test_preprocess_moves_the_normalizing_into_the_model(cli, camera, model_order):
    np.save("frames.npy", frames := np.random.default_rng(0).integers(0, 256, (8, 6, 8, 3), np.uint8))
    options = f"--mean 0.1,0.5,0.9 --std 0.2,0.3,0.4 --preprocess {camera} {model_order}"
    compiled = cli(f"compile net.pt2 frames.npy -o raw.pte {options} {FAST} --require-npu --json")
    assert [(x["shape"], x["dtype"]) for x in compiled["inputs"]] == [([1, 6, 8, 3], "uint8")]
    x = torch.tensor((frames / 255 - [0.1, 0.5, 0.9]) / [0.2, 0.3, 0.4]).float().permute(0, 3, 1, 2)
    expected = network()(x.flip(1) if model_order else x).detach()
    on_board = nxp_backend.load("raw.pte").run((frames[:1, ..., ::-1] if camera == "bgr" else frames[:1]).copy())[0]
    np.testing.assert_allclose(on_board, expected[:1], atol=0.05)
    assert cli(f"run raw.pte frames.npy {options} -o y.npy --json")["notes"] == []
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=0.05)
    cli(f"validate tests.test_cli:network frames.npy --pte raw.pte {options} --min-sqnr 25")


def test_precision_reaches_the_named_layers(cli):
    found = cli(
        f"compile net.pt2 x.npy -o wide.pte -t imx93 --precision 0=int16 --precision Linear=float {FAST} --json"
    )
    assert [item["operator"] for item in found["cpu_operators"] if item["module"] == "3"] == ["aten.linear"]
    assert ("CONV_2D", "int16") in {(layer.op, layer.dtype) for layer in nxp_backend.inspect("wide.pte").layers}


def test_preprocess_gives_a_float_model_pcm(cli):
    soundfile.write("sound.wav", np.random.default_rng(0).uniform(-1, 1, 64), 8000)
    options = "sound.wav --sample-rate 8000 --hop 4 --preprocess pcm"
    assert cli(f"compile users_models:small {options} -o pcm.pte {FAST} --json")["inputs"][0]["dtype"] == "int16"
    cli(f"validate users_models:small {options} --min-sqnr 25 {FAST}")


def test_a_tflite_that_takes_nchw_runs_on_images(cli):
    assert "--channels-last" in cli(f"compile net.pt2 x.npy -o planar.pte {FAST} --json")["notes"][0]
    cli("deploy planar.pte -o planar --runtime tflite-micro --cpu")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).save("photo.png")
    from_pte, from_tflite = (cli(f"run {file} photo.png x.npy --json") for file in ("net.pte", "planar/model.tflite"))
    assert from_pte == from_tflite


def test_a_tflite_that_takes_and_gives_uint8_runs(cli):
    unsigned, signed, uint8 = Quantization.of(1 / 255, 0), Quantization.of(1 / 255, -128), np.dtype("uint8")
    x, inner, y = Tensor((1, 4), uint8, unsigned), Tensor((1, 4), signed.dtype, signed), Tensor((1, 4), uint8, unsigned)
    nodes = Node(Op.QUANTIZE, (x,), inner, {}), Node(Op.QUANTIZE, (inner,), y, {})
    Path("bytes.tflite").write_bytes(write(Graph((x,), nodes, (y,))))
    np.save("unit.npy", values := np.array([[0, 0.2, 0.8, 1]]))
    cli("run bytes.tflite unit.npy -o same.npy")
    np.testing.assert_allclose(np.load("same.npy"), values, atol=1e-6)


def test_a_tflite_compiles_and_deploys_with_no_data_and_no_torch(cli, folder):
    Path("keras.tflite").write_bytes(KERAS["classifier"].read_bytes())
    np.save("pixels.npy", np.zeros((1, 32, 32, 3), np.uint8))
    for line in (
        "compile keras.tflite -t mcxn94x --optimize memory --report keras.html",
        "deploy keras_mcxn94x.tflite -t mcxn94x --cpu --sample pixels.npy -o keras",
    ):
        run = in_new_process(folder, line, "-X", "importtime")
        assert run.returncode == 0 and " torch\n" not in run.stderr and "nxp_backend.program" in run.stderr
    expected = nxp_backend.compile_tflite("keras.tflite", "mcxn94x", optimize="memory").tflite
    assert Path("keras/model.tflite").read_bytes() == expected != Path("keras.tflite").read_bytes()
    for line, message in [
        ("compile keras.tflite x.npy", "DATA does not apply"),
        ("compile keras.tflite --min-sqnr 20", "--min-sqnr does not apply"),
        ("compile keras.tflite -o keras.tflite", "among the files"),
        ("compile net.pt2", "Give DATA"),
        ("deploy keras.tflite", "which chip"),
    ]:
        assert message in cli(line, code=2)
    Path("gru.tflite").write_bytes(KERAS["gru"].read_bytes())
    assert "WHILE" in cli("inspect gru.tflite") and "was not written" in cli("compile gru.tflite --require-npu", code=1)
    np.save("steps.npy", np.zeros((1, 5, 4)))
    assert "(WHILE) is not supported" in cli("run gru.tflite steps.npy", code=3)


def test_the_command_does_what_the_library_does(cli):
    data = np.load("x.npy")
    compiled = nxp_backend.compile(torch.export.load("net.pt2"), data, effort="fast")
    assert compiled.pte == Path("net.pte").read_bytes()
    Path("labels.txt").write_text("a\nb\n[red]c\nd\ne\n")
    samples = cli("run net.pte x.npy --labels labels.txt --json")["samples"]
    for sample, x in zip(samples, data, strict=True):
        (expected,), got = compiled.run(x[None]), sample["outputs"]["output"]
        assert got["values"] == expected.tolist()
        assert got["top"][0]["index"] == expected.argmax()
    assert "[red]c (" in cli("run net.pte x.npy --labels labels.txt --top 5")


def test_a_callable_with_state_integers_and_named_outputs(cli):
    left = cli(
        f"compile users_models:streaming stream.npz {FAST} --keep-on-cpu aten.sort --require-npu --json", code=1
    )["cpu_operators"]
    assert [(item["operator"], item["source"]) for item in left] == [("aten.sort", "users_models.py:14")]
    assert not Path("streaming.pte").exists()
    cli(f"compile users_models.py:streaming stream.npz {FAST} --input-shape 1,3 --input-shape 1x4")
    assert cli("validate users_models:streaming stream.npz --pte streaming.pte --min-sqnr 30 --json")["samples"] == 8
    cli("run streaming.pte stream.npz -o y.npz")
    with np.load("y.npz") as saved:
        assert {name: saved[name].shape for name in saved} == {"file": (8, 4), "order": (8, 4)}


def test_the_file_that_ships_to_an_ethos_u_runs(cli):
    cli(f"compile net.pt2 x.npy --target imx93 --output ethos.pte {FAST}")
    for runtime in ("executorch", "tflite-micro"):
        cli(f"deploy ethos.pte --runtime {runtime} --output shipped")
    before, after = (cli(f"run {file} x.npy --json") for file in ("ethos.pte", "shipped/model_imx93.pte"))
    assert before == after
    assert cli("validate net.pt2 x.npy --pte shipped/model_imx93.pte --min-sqnr 30 --json")["passed"]
    assert cli("run shipped/model.tflite x.npy --json")["samples"] == after["samples"]
    assert cli("inspect shipped/model.tflite --target imx93 --json")["cpu_operators"] == []


def test_validate_tells_a_stale_file_from_a_good_one(cli):
    assert "Each NPU operator agrees" in cli(f"validate net.pt2 x.npy {FAST}")
    assert "byte for byte" in cli(f"validate net.pt2 x.npy --pte net.pte --calibration x.npy {FAST}")
    assert "made from this model" in cli("validate other.pt2 x.npy --pte net.pte", code=1)
    assert "--min-agreement 0.9" in cli("validate other.pt2 x.npy --pte net.pte --min-agreement 0.9", code=1)
    assert "is not what" in cli(f"validate other.pt2 x.npy --pte net.pte --calibration x.npy {FAST}", code=1)
    assert not cli(f"validate net.pt2 x.npy --min-sqnr 90 --activations int8 {FAST} --json", code=1)["passed"]
    assert "of the loss" in cli(f"validate net.pt2 x.npy --max-steps 0.1 {FAST}", code=1)


def test_validate_and_compile_give_one_figure_and_name_a_stray_sample(cli):
    np.save("stray.npy", np.load("x.npy")[0] * 1e4)
    compiled = cli(f"compile net.pt2 x.npy stray.npy -o stray.pte {FAST} --json")
    assert "Far outside" in compiled["notes"][0] and "stray.npy" in compiled["notes"][1]
    checked = cli("validate net.pt2 x.npy stray.npy --pte stray.pte --json")
    assert "stray.npy lies far outside" in checked["notes"][0]
    assert checked["outputs"][0]["sqnr_db"] == pytest.approx(compiled["fidelity"][0]["sqnr_db"], abs=0.01)


def test_evaluate_scores_both_models(cli):
    x = np.load("x.npy").astype(np.float32)
    labels = network()(torch.from_numpy(x)).argmax(1).numpy()
    labels[:2] = (labels[:2] + 1) % 5
    np.savez("labelled.npz", images=x, y=labels)
    cli("run net.pte x.npy -o outputs.npy")
    found = cli("evaluate net.pt2 labelled.npz --truth y --pte net.pte --json")
    expected = 8, 0.75, (np.load("outputs.npy").argmax(1) == labels).mean()
    assert (found["samples"], found["float_score"], found["compiled_score"]) == expected
    other = cli("evaluate other.pt2 labelled.npz --truth y --pte net.pte --json")
    assert other["float_score"] < other["compiled_score"] == found["compiled_score"]
    text = cli(f"evaluate net.pt2 labelled.npz --truth y --metric users_models:mean_label {FAST}")
    assert f"mean_label on 8 samples: {labels.mean():.4g} in float" in text


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("compile missing.pt2 x.npy", 3, "missing.pt2: No such file"),
        ("compile net.pt2 missing.npy", 3, "missing.npy: No such file"),
        ("compile checkpoint.pt x.npy", 3, "checkpoint"),
        ("compile net.pte x.npy", 3, "compiled already"),
        ("compile users_models.py x.npy", 3, "users_models.py:build"),
        ("compile users_models:broken x.npy", 3, "users_models.py:25: 'weights'"),
        ("compile users_models:absent x.npy", 3, "no attribute 'absent'"),
        ("compile absent:model x.npy", 3, "No module named 'absent'"),
        ("compile builtins:dict x.npy", 3, "gives dict"),
        ("compile users_models:streaming stream.npz stream.npz", 2, "--input-shape"),
        ("compile net.pt2 rows.npy", 3, "rows.npy: It has shape [8, 4]"),
        ("compile net.pt2 x.npy -t imx8", 2, "no target 'imx8'"),
        ("compile net.pt2 x.npy -o net.pt2", 2, "must end in .pte"),
        ("compile net.pt2 x.npy -o x.npy/a.pte", 2, "not a folder"),
        (f"compile net.pt2 x.npy --keep-on-cpu nothing {FAST}", 2, "nothing"),
        (f"compile net.pt2 x.npy --sram-budget 1K {FAST}", 4, "--io int8"),
        (f"compile net.pt2 x.npy --min-sqnr 90 {FAST}", 1, "--min-sqnr none"),
        ("validate net.pt2 x.npy --pte net.pte --io int8", 2, "--calibration"),
        ("evaluate net.pt2 x.npy --pte net.pte", 2, "give --truth"),
        ("evaluate net.pt2 x.npy --pte net.pte --truth absent.npy", 3, "absent.npy: No such file"),
        ("evaluate net.pt2 x.npy --pte net.pte --truth y", 3, "neither a file"),
        ("evaluate net.pt2 x.npy --pte net.pte --truth rows.npy --metric users_models:broken", 3, "broken fails"),
        ("run net.pt2 x.npy", 3, "compile it first"),
        ("run net.pte x.npy -o x.npy", 2, "among the files"),
        ("run net.pte x.npy --method other", 2, "no method"),
        ("inspect x.npy", 3, "neither a .pte nor a .tflite"),
        ("inspect net.pte -t imx93", 2, "compiled for imxrt700"),
        ("deploy net.pt2", 3, "compile it first"),
        ("deploy net.pte", 5, "SDK"),
    ],
)
def test_errors_have_a_code_and_a_cause_and_change_no_file(cli, line, code, message):
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    error = cli(f"{line} --json", code)["error"]
    assert message in error["message"] and error["exit_code"] == code
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


def test_nobody_else_gets_a_word_in(folder):
    run = in_new_process(folder, f"compile users_models:noisy rows.npy --json {FAST}")
    assert (run.returncode, run.stderr, json.loads(run.stdout)["files"]) == (0, "", ["noisy.pte"])


@pytest.mark.parametrize(
    ("line", "slow"), [("compile --help", "numpy"), ("inspect net.pte", "torch"), ("run net.pte x.npy", "torch")]
)
def test_quick_commands_import_nothing_slow(folder, line, slow):
    script = f"import atexit, runpy, sys; atexit.register(lambda: print({slow!r} in sys.modules)); "
    run = in_new_process(folder, line, "-c", script + "del sys.argv[1:3]; runpy.run_module('nxp_backend')")
    assert (run.returncode, run.stdout.splitlines()[-1]) == (0, "False")


def test_progress_shows_on_a_terminal_and_a_closed_pipe_is_quiet(folder):
    (screen, terminal), (reader, writer) = pty.openpty(), os.pipe()
    os.close(reader)
    run = in_new_process(folder, "run net.pte x.npy", stdout=writer, stderr=terminal)
    os.set_blocking(screen, False)
    shown = os.read(screen, 1 << 16).decode(errors="replace")
    for descriptor in (screen, terminal, writer):
        os.close(descriptor)
    assert run.returncode == 141 and "Running" in shown and "Error" not in shown


def test_the_docs_name_every_option_and_target(capsys):
    manual = (ROOT / "docs/command-line.md").read_text()
    for command in ("inspect", "deploy", "run", "validate", "evaluate", "compile"):
        with pytest.raises(SystemExit):
            parser().parse_args([command, "--help"])
        text = capsys.readouterr().out
        assert [flag for flag in re.findall(r"--[a-z-]+\w", text) if flag not in manual] == []
    assert all(name in manual for name in TARGETS)

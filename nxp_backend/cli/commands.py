"""The commands. Each checks what it can before it imports torch or does slow work."""

import os
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from .. import report
from ..errors import OptionError
from ..files import write_atomically
from ..program import read_program
from ..progress import step
from ..report.layout import counted, printable
from ..report.terminal import draw
from ..targets import DEFAULT_TARGET, get_target
from . import results
from .arguments import parser
from .checks import evaluate_model, validate_model
from .compiling import compile_with, load_model
from .data import Data
from .labels import read_names
from .saved import SavedModel, open_file
from .source import Source, is_tflite
from .terminal import Command, Note, Result

_VALIDATED_SAMPLES = 2
_REPORT_SUFFIXES = (".html", ".json", ".txt")
_FOR_TFLITE = (
    *("model", "target", "optimize", "sram_budget", "require_npu"),
    *("output", "report", "full", "json", "verbose"),
)


def compile_model(options: Namespace, note: Note) -> Result:
    if is_tflite(options.model):
        return _compile_tflite(options)
    source = Source.parse(options.model)
    if not options.data:
        raise OptionError(f"Give DATA too: {source} is a PyTorch model, and its scales come from calibration data.")
    data = Data(options.data, options, note)
    output = options.output or Path(f"{source.name}.pte")
    _require_writable(output, (".pte",), [Path(source.place), *data.files])
    _require_writable(options.report, _REPORT_SUFFIXES)
    model = load_model(source, options, data, note)
    compiled = compile_with(model, data, options, note)
    if not options.no_validate:
        compiled.validate(sample.arrays for sample in data.samples(model.inputs, "Validating", _VALIDATED_SAMPLES))
    found = compiled.report
    found.title = source.name
    if options.require_npu and found.cpu_operators:
        return _refused(found, options, output)
    _write(output, compiled.pte)
    planar = {x.shape for x in model.inputs if x.channel_axis == 1 and (x.known_axis == 1 or x.channels == 3)}
    if any(port.layout == "NCHW" and port.shape in planar and port.shape[1] > 1 for port in found.inputs):
        note("The NPU has to transpose the NCHW input. With --channels-last, the board gives it as NHWC instead.")
    return _reported(found, options, [output])


def _compile_tflite(options: Namespace) -> Result:
    from ..recompile import compile_tflite

    source, defaults = Path(options.model), vars(parser().parse_args(["compile", "MODEL"]))
    for key, value in vars(options).items():
        if key not in _FOR_TFLITE and (key not in defaults or value != defaults[key]):
            what = "DATA" if key == "data" else f"--{key.replace('_', '-')}"
            raise OptionError(f"{source} is quantized already and keeps its results, so {what} does not apply to it.")
    target = get_target(options.target or DEFAULT_TARGET).name
    output = options.output or Path(f"{source.stem}_{target}.tflite")
    _require_writable(output, (".tflite",), [source])
    _require_writable(options.report, _REPORT_SUFFIXES, [source])
    with step("Compiling"):
        compiled = compile_tflite(source, target, optimize=options.optimize or "speed", sram_budget=options.sram_budget)
    if options.require_npu and compiled.report.cpu_operators:
        return _refused(compiled.report, options, output)
    _write(output, compiled.tflite)
    return _reported(compiled.report, options, [output])


def _refused(found: report.Report, options: Namespace, output: Path) -> Result:
    left = counted(len(found.cpu_operators), "operator")
    return _reported(found, options, [], f"{left} would run on the CPU, so {output} was not written.")


def inspect_file(options: Namespace, note: Note) -> Result:
    _require_writable(options.report, _REPORT_SUFFIXES, [options.file])
    return _reported(report.inspect(options.file, options.target), options, [])


def run_file(options: Namespace, note: Note) -> Result:
    saved, data = open_file(options.file, options.method), Data(options.data, options, note)
    names = saved.output_names
    _require_writable(options.output, (".npz", ".npy")[: 1 + (len(names) == 1)], [options.file, *data.files])
    labels: list[str] = []
    kept: dict[str, list[np.ndarray]] = {name: [] for name in names}
    samples: list[dict[str, Any]] = []
    for sample in data.samples(saved.inputs, "Running"):
        outputs = saved.run(sample.arrays)
        outputs = outputs if options.integers else saved.real(outputs)
        if options.labels and not labels:
            labels = read_names(options.labels, [output.size for output in outputs])
        summaries = {name: results.summarize(output, options.top, labels) for name, output in zip(names, outputs)}
        for name, output in zip(names, outputs):
            if options.output:
                kept[name].append(output)
            elif options.json:
                summaries[name]["values"] = output.tolist()
        samples.append({"name": sample.name, "outputs": summaries})
    files = [options.output] if options.output else []
    for file in files:
        _write(file, results.encode(kept, file.suffix.lower()))
    return Result(
        lambda: {"samples": samples, "files": list(map(str, files))},
        lambda _: [*(results.line(sample["name"], sample["outputs"]) for sample in samples), *_wrote(files)],
    )


def deploy_file(options: Namespace, note: Note) -> Result:
    from ..deploy import write_board_files

    sample = None
    program = read_program(options.file.read_bytes(), options.file.name)
    if options.sample:
        saved = SavedModel(program, "forward")
        (first,) = Data([options.sample], options, note).samples(saved.inputs, "Reading", limit=1)
        sample = first.arrays
    with step("Making the board files"):
        deployment = write_board_files(
            options.file,
            options.output,
            runtime=options.runtime,
            target=options.target,
            cpu=options.cpu,
            name=options.name,
            sample=sample,
        )
    return Result(deployment.to_dict, lambda _: [Text(printable(line)) for line in str(deployment).split("\n")])


COMMANDS: dict[str, Command] = {
    "compile": compile_model,
    "run": run_file,
    "validate": validate_model,
    "evaluate": evaluate_model,
    "inspect": inspect_file,
    "deploy": deploy_file,
}


def _reported(found: report.Report, options: Namespace, files: list[Path], failure: str = "") -> Result:
    if options.report:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        found.save(options.report)
        files = [*files, options.report]
    return Result(
        lambda: found.to_dict() | {"files": list(map(str, files))},
        lambda width: [*draw(found, options.full, width), *[Text()] * bool(files), *_wrote(files)],
        failure,
    )


def _wrote(files: Iterable[Path]) -> list[Text]:
    return [Text.assemble(("Wrote ", "green"), printable(file)) for file in files]


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)


def _require_writable(path: Path | None, suffixes: Sequence[str], inputs: Iterable[Path] = ()) -> None:
    if path is None:
        return
    if path.is_dir():
        raise OptionError(f"{path} is a folder. Give the name of a file.")
    if path.suffix.lower() not in suffixes:
        raise OptionError(f"The name {path} must end in {' or '.join(suffixes)}.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise OptionError(f"{path} is among the files that this command reads. Choose another name.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OptionError(f"{path} cannot be written, because {folder} is not a folder that you can write to.")

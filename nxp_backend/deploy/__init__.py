"""Files for a board, made from a validated `.pte` or from a `.tflite`. See docs/deploy.md."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from ..errors import OptionError, UnsupportedError
from ..files import write_together
from ..program import Program, read_program, read_pte
from ..program.imported import fit_for_boards
from ..targets import Target, get_target
from .deployment import Deployment, Request
from .executorch import for_executorch
from .litert import for_litert
from .micro import for_micro

_ROUTES = {"executorch": for_executorch, "tflite-micro": for_micro, "litert": for_litert}


class _Compiled(Protocol):
    @property
    def program(self) -> Program: ...


def write_board_files(
    pte: str | os.PathLike[str] | bytes | _Compiled,
    directory: str | os.PathLike[str],
    *,
    runtime: str | None = None,
    target: str | None = None,
    cpu: bool = False,
    name: str = "model",
    sample: Sequence[Any] | None = None,
) -> Deployment:
    """Runs the vendor's compiler for the chip that `pte` was made for, and writes all the files or none.

    `pte` may be a `.tflite` too, or what `compile_tflite` gave. A saved one must be told its `target`. The `runtime` is
    by default executorch, or for a `.tflite` the chip's first other one.

    `name` starts each file name and C identifier. For the TFLite runtimes, `cpu` leaves the vendor's compiler out, and
    `sample` holds the model's inputs for the self-test.
    """
    if runtime is not None and runtime not in _ROUTES:
        raise OptionError(f"There is no runtime {runtime!r}. Choose one of {', '.join(_ROUTES)}.")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise OptionError(f"The name {name!r} goes into C, so it must be a letter and then letters, digits or _.")
    program = _program(pte, get_target(target) if target else None)
    directory, chip = Path(directory), program.target or _target(program)
    runtime = runtime or (next(r for r in chip.runtimes if r != "executorch") if program.is_tflite else "executorch")
    if runtime == "executorch":
        if program.is_tflite:
            raise OptionError("ExecuTorch runs no .tflite. Choose the runtime tflite-micro or litert.")
        if cpu or sample is not None:
            raise OptionError(f"The option {'cpu' if cpu else 'sample'} is only for tflite-micro and litert.")
        chip = _target(program)
    if runtime not in chip.runtimes and not cpu:
        choices = " or ".join(chip.runtimes)
        raise UnsupportedError(f"The runtime {runtime} has no backend for the {chip.chip}'s NPU. Use {choices}.")
    files, deployment = _ROUTES[runtime](Request(program, chip, name, directory, cpu, sample))
    deployment = replace(deployment, files=tuple(directory / file for file in files))
    if isinstance(pte, str | os.PathLike) and Path(pte).resolve() in [path.resolve() for path in deployment.files]:
        raise OptionError(f"The board files would replace {pte}, which they are made from. Choose another name.")
    _write_all(directory, files)
    return deployment


def _program(source: str | os.PathLike[str] | bytes | _Compiled, target: Target | None) -> Program:
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        data = Path(source).read_bytes() if isinstance(source, str | os.PathLike) else bytes(source)
        program = read_program(data, target=target) if data[4:8] == b"TFL3" else read_pte(data)
    else:
        program = source.program
    kind = ".tflite" if program.is_tflite else ".pte"
    models = [partition.model for method in program.methods.values() for partition in method.partitions]
    if any(model.is_compiled for model in models):
        raise UnsupportedError(f"This {kind} is already compiled for a board. Give the {kind} that it was made from.")
    if target and program.target not in (None, target):
        raise OptionError(f"The model was compiled for {' and '.join(program.target_names)}, not for {target.name}.")
    if not program.is_tflite:
        return program
    if not program.target:
        raise OptionError("A .tflite does not say which chip it is for. Give the option target.")
    if any(port.is_constant for port in (*models[0].graph.inputs, *models[0].graph.outputs)):
        raise UnsupportedError(
            "An input or output of the file is a string, empty or a constant, which has no board files."
        )
    data = fit_for_boards(program.file.data, models[0], program.target)
    return (
        program if data is program.file.data else replace(read_program(data, target=program.target), goal=program.goal)
    )


def _target(program: Program) -> Target:
    names = program.target_names
    if not names:
        raise UnsupportedError("The .pte has no NxpBackend partition. Give one from compile or NxpPartitioner.")
    if len(names) > 1:
        raise UnsupportedError(f"The .pte has partitions for different chips: {', '.join(names)}.")
    return get_target(names[0])


def _write_all(directory: Path, files: Mapping[str, bytes]) -> None:
    for name in files:
        if (directory / name).is_dir():
            raise OptionError(f"{directory / name} is a folder, and a board file needs its name.")
    folders = [directory.absolute(), *directory.absolute().parents]
    nearest = next(folder for folder in folders if folder.exists())
    if not nearest.is_dir():
        raise OptionError(f"The board files need a folder, and {nearest} is a file.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        write_together({directory / name: data for name, data in files.items()})
    except BaseException:
        for made in folders[: folders.index(nearest)]:
            with suppress(OSError):
                made.rmdir()
        raise

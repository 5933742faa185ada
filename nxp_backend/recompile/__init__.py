"""Rewrites and plans a `.tflite` that is quantized already. Nothing here imports torch. See docs/tflite.md."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..errors import FileFormatError, OptionError
from ..files import write_atomically
from ..program import read_program
from ..program.payload import MemoryGoal
from ..report import Report
from ..simulator import Simulator
from ..targets import DEFAULT_TARGET, Target, get_target
from .choice import Choice, choose


class CompiledTflite:
    """A `.tflite` made ready for one target. It runs on the host, and saves as a `.tflite`."""

    def __init__(self, original: bytes, choice: Choice, target: Target, goal: MemoryGoal, title: str) -> None:
        self.original, self.tflite, self.target = original, choice.data, target.name
        self.program = replace(read_program(choice.data, title, target, choice.plan), goal=goal)
        self.report = Report(self.program, title, rewriting=choice.rewriting)
        method = self.program.method("forward")
        self.inputs, self.outputs = method.inputs, method.outputs

    def run(self, *inputs: ArrayLike) -> tuple[np.ndarray, ...]:
        """One call, on arrays of the file's own types. Variables carry over to the next call."""
        return self._simulator.run(*inputs)

    def reset(self) -> None:
        """Puts the variables back to their initial values."""
        self._simulator.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.tflite)

    @cached_property
    def _simulator(self) -> Simulator:
        return Simulator(self.tflite)


def compile_tflite(
    source: str | os.PathLike[str] | bytes,
    target: str = DEFAULT_TARGET,
    *,
    optimize: str = "speed",
    sram_budget: int | None = None,
) -> CompiledTflite:
    """Gives a file with the same results, bit for bit, that takes less memory or time. If there is none, the original.

    `source` is the path or the bytes of a `.tflite`. The options are those of `compile`.
    """
    chip, goal = get_target(target), MemoryGoal(optimize, sram_budget, float_io=False)
    if isinstance(source, str | os.PathLike):
        title, data = Path(source).name, Path(source).read_bytes()
    elif isinstance(source, bytes | bytearray | memoryview):
        title, data = "model", bytes(source)
    else:
        raise OptionError(f"source must be the bytes or the path of a .tflite file, not {type(source).__name__}.")
    if data[4:8] != b"TFL3":
        raise FileFormatError(f"{title} is not a .tflite file. Convert a Keras model with tf.lite.TFLiteConverter.")
    return CompiledTflite(data, choose(data, chip, goal), chip, goal, title)

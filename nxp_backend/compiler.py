"""The one call that takes a model all the way."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from .accuracy.fidelity import MIN_SQNR_DB
from .compilation import Compilation
from .compiled import CompiledModel
from .errors import require_choice
from .frontend.capture import capture
from .frontend.limits import require_memory
from .frontend.preprocessing import Preprocess
from .fx.exclusive import exclusive
from .partitioner.options import KeepOnCpu
from .program.payload import MemoryGoal
from .quantizer.gradients import start_autograd
from .quantizer.options import Options
from .quantizer.precision.notes import FixedPrecision
from .targets import DEFAULT_TARGET, get_target


@exclusive()
def compile(
    model: torch.nn.Module | ExportedProgram,
    calibration: Iterable[Any],
    target: str = DEFAULT_TARGET,
    *,
    example_inputs: Any = None,
    preprocess: Preprocess | None = None,
    io: str = "float",
    optimize: str = "speed",
    sram_budget: int | None = None,
    effort: str = "accurate",
    activations: str = "auto",
    precision: Mapping[Any, str] | None = None,
    keep_on_cpu: Any = (),
    min_sqnr_db: float | None = MIN_SQNR_DB,
    leave_out: Sequence[str] = (),
) -> CompiledModel:
    """Quantizes `model` on `calibration`, and lowers it for `target`. The model itself is not changed.

    `calibration` is an iterable of tensors or input tuples, or a `DataLoader`. Its first item gives the shapes and
    the memory format, unless `example_inputs` does. docs/api.md describes each option.
    """
    chip, fixed = get_target(target), FixedPrecision(precision)
    keep = KeepOnCpu(keep_on_cpu, fixed.floats)
    require_choice("io", io, "float", "int8")
    options = Options(effort, activations, min_sqnr_db, leave_out, int8_io=io == "int8")
    goal = MemoryGoal(optimize, sram_budget, float_io=io == "float", is_thorough=effort != "fast")
    start_autograd()
    module, samples = capture(model, calibration, example_inputs, preprocess)
    require_memory(module, chip, sram_budget, goal.float_io)
    compiled = Compilation(chip, keep, fixed, options, goal).best(module, samples)
    compiled.lowered.require_kernels()
    return compiled


@exclusive()
def quantize(
    model: torch.nn.Module | ExportedProgram,
    calibration: Iterable[Any],
    target: str = DEFAULT_TARGET,
    *,
    example_inputs: Any = None,
    preprocess: Preprocess | None = None,
    effort: str = "accurate",
    activations: str = "auto",
    precision: Mapping[Any, str] | None = None,
    keep_on_cpu: Any = (),
    min_sqnr_db: float | None = MIN_SQNR_DB,
    leave_out: Sequence[str] = (),
) -> GraphModule:
    """The quantized graph that `compile` would lower, for an export script to export and lower itself."""
    chip, fixed = get_target(target), FixedPrecision(precision)
    keep, options = KeepOnCpu(keep_on_cpu, fixed.floats), Options(effort, activations, min_sqnr_db, leave_out)
    start_autograd()
    module, samples = capture(model, calibration, example_inputs, preprocess)
    goal = MemoryGoal(sram_budget=sys.maxsize, is_thorough=False)  # the script's own partitioner has the budget
    return Compilation(chip, keep, fixed, options, goal).quantized(module, samples)

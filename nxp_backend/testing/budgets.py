"""Assertions about where a model runs and what it takes. They take a compiled model or a saved file."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

from ..errors import OptionError, ToolError, ValidationError
from ..report import Report, inspect
from ..report.facts import Layer
from ..report.layout import counted, dimensions
from ..report.sections import effort

if TYPE_CHECKING:
    from ..compiled import CompiledModel
    from ..recompile import CompiledTflite

__tracebackhide__ = True
Model: TypeAlias = "CompiledModel | CompiledTflite | str | os.PathLike[str]"
_NAMED_LAYERS = 5


def assert_fully_delegated(model: Model, *, allow: str | Iterable[str] = ()) -> None:
    """No operator runs on the CPU, but for those that `allow` names by operator or by module."""
    report, allowed = _report(model), {allow} if isinstance(allow, str) else set(allow)

    def is_allowed(operator: str, module: str) -> bool:
        # A file has "aten::sin.out" for "aten.sin".
        names = (operator.replace("::", "."), module)
        return any(f"{name}.".startswith(f"{prefix}.") for name in names for prefix in allowed)

    if left := [item for item in report.cpu_operators if not is_allowed(item.operator, item.module)]:
        lines = (f"\n  {item}" + f"\n    {item.remedy}" * bool(item.remedy) for item in left)
        raise ValidationError(f"The CPU runs {counted(len(left), 'operator')}:{''.join(lines)}")
    if not any(method.partitions for method in report.program.working_methods) or (
        not allowed and report.other_delegates
    ):
        others = ", ".join(dict.fromkeys(report.other_delegates))
        raise ValidationError(f"{others} runs a part of the model." if others else "Nothing runs on the NPU.")


def assert_sram_within(model: Model, budget: int | None = None) -> None:
    """All that the report counts as RAM takes at most `budget` bytes, by default the chip's budget."""
    report = _measurable(model)
    ram = report.ram
    budget = ram.budget_bytes if budget is None else budget
    if budget is None:
        raise OptionError(f"{report.target or report.title} has no SRAM budget of its own. Give one, in bytes.")
    if ram.total_bytes > budget:
        parts = {
            "the arena": ram.arena_bytes or ram.activation_bytes,
            "ExecuTorch's buffers": ram.executorch_bytes,
            "fast memory": ram.fast_memory_bytes,
            "weights": ram.weight_bytes,
        }
        raise ValidationError(
            f"The model needs {ram.total_bytes:,} bytes of SRAM, {ram.total_bytes - budget:,} more than {budget:,}: "
            f"{', '.join(f'{count:,} for {part}' for part, count in parts.items() if count)}. "
            f"Live tensors peak in:{_largest(report, lambda layer: layer.live_bytes, 'bytes')}"
        )


def assert_cycles_within(model: Model, budget: int) -> None:
    """The NPU's estimated cycles for one call are at most `budget`. For an Ethos-U, the estimate is Vela's."""
    report = _measurable(model)
    if not report.estimate:
        raise OptionError(f"There is no cycle estimate for {report.target or f'{report.title}, which names no chip'}.")
    cycles = report.estimate.cycles
    if cycles > budget:
        raise ValidationError(
            f"The NPU takes an estimated {cycles:,} cycles, {cycles - budget:,} more than {budget:,}. "
            f"The costliest layers:{_largest(report, effort, 'cycles')}"
        )


def _report(model: Model) -> Report:
    return inspect(model) if isinstance(model, str | os.PathLike) else model.report


def _measurable(model: Model) -> Report:
    report = _report(model)
    if not report.partitions:
        raise ValidationError("The model has no NxpBackend partition, so there is nothing to hold against a budget.")
    if report.vela_problem:
        raise ToolError(report.vela_problem)
    return report


def _largest(report: Report, measure: Callable[[Layer], int], unit: str) -> str:
    layers = sorted(report.layers, key=measure, reverse=True)[:_NAMED_LAYERS]
    return "".join(f"\n  {measure(layer):>11,} {unit}  {layer}, giving {dimensions(layer.shape)}" for layer in layers)

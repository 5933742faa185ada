"""Runs a compiled model on real values, and compares it with a reference."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ..accuracy.comparison import Comparison, add_all
from ..accuracy.fidelity import MIN_SQNR_DB, shortfalls
from ..errors import OptionError, ValidationError
from ..recompile import CompiledTflite
from .tflite_subject import TfliteSubject

if TYPE_CHECKING:
    from ..compiled import CompiledModel
    from .torch_subject import TorchSubject

__tracebackhide__ = True
Compiled: TypeAlias = "CompiledModel | CompiledTflite"
Subject: TypeAlias = "TorchSubject | TfliteSubject"


def subject_of(compiled: Compiled) -> Subject:
    if isinstance(compiled, CompiledTflite):
        return TfliteSubject(compiled)
    from .torch_subject import TorchSubject

    return TorchSubject(compiled)


def assert_fidelity(compiled: "CompiledModel", samples: Iterable[Any], min_sqnr_db: float = MIN_SQNR_DB) -> None:
    """On these samples, each output meets the goal by the measure that `compile` uses."""
    if isinstance(compiled, CompiledTflite):
        raise OptionError("A .tflite holds no float model to measure against. Give yours to assert_close.")
    subject = subject_of(compiled)
    data = subject.read(samples)
    if faults := shortfalls(compiled.measure(data), min_sqnr_db):
        raise ValidationError(faults + subject.blame(data))


def assert_close(compiled: Compiled, reference: Callable[..., Any], samples: Iterable[Any], *, steps: float) -> None:
    """On each sample, every output is within `steps` quantization steps of what `reference` gives.

    Both start from their initial state, which runs on through the samples. Neither is changed.
    """
    subject = subject_of(compiled)
    expect, data, comparisons = subject.runner_of(reference), subject.read(samples), subject.comparisons()
    for sample, results in zip(data, subject.results(data)):
        add_all(comparisons, expect(sample), results)
    if faults := too_far(subject, comparisons, steps):
        raise ValidationError(faults + subject.blame(data))


def too_far(subject: Subject, comparisons: Sequence[Comparison], steps: float) -> str:
    """A sentence for each output that is further off than `steps`."""
    return "\n".join(
        f"Output {found.name}{f', from {source},' * bool(source)} is off by {found.worst_steps:.1f} steps "
        f"({found.worst_error:.4g}) on sample {found.worst_sample}."
        for found, source in zip(map(Comparison.result, comparisons), subject.sources())
        if found.worst_steps > steps
    )

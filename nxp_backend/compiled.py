"""What `compile` returns."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

from .accuracy.comparison import Comparison, compare
from .accuracy.diagnosis import measure_layers
from .accuracy.evaluation import Evaluation, Metric, evaluate
from .accuracy.fidelity import FEWEST_TO_JUDGE, Diagnosis, OutputFidelity, Widening, shortfalls
from .accuracy.measurement import Run, as_arrays, on_calibration, side_by_side
from .accuracy.validation import validate
from .errors import ValidationError
from .files import write_atomically
from .frontend.capture import signature_of
from .frontend.inputs import as_results, conform, is_result
from .frontend.rows import NORMS
from .frontend.samples import Samples, fitted, peek
from .fx.nodes import arguments, family, outputs
from .fx.qdq import checked_quantize, is_dequantize, is_quantize, quantization_of
from .fx.runner import Observer, Runner
from .partitioner.delegate_op import Call
from .partitioner.description import describe
from .partitioner.lowered import Lowered
from .partitioner.outline import output_names
from .program import Program
from .progress import track
from .quantizer.pipeline import Job
from .quantizer.subsets import Subset
from .report import Report

_DIAGNOSED_SAMPLES = 8


class CompiledModel:
    """A model lowered for one target. It runs on the host, and saves as a `.pte`."""

    def __init__(
        self, lowered: Lowered, reference: GraphModule, job: Job | None, widenings: Sequence[Widening] = ()
    ) -> None:
        """`reference` is the model as it was given. One that came quantized has no `job`."""
        self._given, self._job, self.widenings = reference, job, tuple(widenings)
        self.lowered = lowered
        self.target = lowered.target.name
        self.partitions = lowered.partitions
        self._signature = signature_of(lowered.outline.module)
        self.inputs = self._signature.inputs
        entering, leaving = lowered.encodings
        given = [is_result(value) for value in outputs(lowered.quantized.graph)]
        self.output_names = list(compress(output_names(lowered.quantized), given))
        self.input_quantization = [q for index, q in enumerate(entering) if index not in self._signature.fixed]
        self.output_quantization = list(compress(leaving, given))

    def run(self, *inputs: Any, **named: Any) -> tuple[torch.Tensor, ...]:
        """One call, with the NPU simulated. State carries over to the next call."""
        results = self._runner(conform(self._signature.flatten(inputs, named), self.inputs))
        return tuple(result.clone() for result in as_results(results))  # or one might be the program's own constant

    def reset(self) -> None:
        """Puts the state back to what it was in the model."""
        self._runner.reset()

    @cached_property
    def fidelity(self) -> tuple[OutputFidelity, ...]:
        """Of each output on the calibration data. A model that came quantized has no float one to compare with."""
        job = self._job
        return tuple(on_calibration(job, self._reference(), self.real_runner(), self.comparisons())) if job else ()

    def measure(self, samples: Iterable[Any]) -> tuple[OutputFidelity, ...]:
        """`fidelity`, on other data. State starts afresh, and this model's own is untouched."""
        calls = side_by_side(self._reference(), self.real_runner(), track(self.read(samples, "test"), "Measuring"))
        return tuple(compare(self.comparisons(), calls))

    def evaluate(self, data: Iterable[Any], metric: Metric | None = None) -> Evaluation:
        """The float model's score beside this one's. `metric(outputs, labels)` is top-1 accuracy by default."""
        return evaluate(self._reference(), self.real_runner(), signature_of(self.lowered.quantized), data, metric)

    def validate(self, samples: Iterable[Any]) -> None:
        """Raises `ValidationError` if an operator disagrees with PyTorch, or an output is below `min_sqnr_db`."""
        data = Samples(peek(samples, "validation")[1], signature_of(self.lowered.quantized), "validation")
        validate(self.lowered, self.partitions, data)
        goal = self._job.options.min_sqnr_db if self._job and len(data) >= FEWEST_TO_JUDGE else None
        if goal is not None and (missed := shortfalls(self.measure(data), goal)):
            raise ValidationError(f"{missed} Each operator is right, so is this data like the calibration data?")

    def diagnose(self, samples: Iterable[Any] | None = None) -> Diagnosis:
        """Which layers lose accuracy against the float model, on `samples` or on a few of the calibration samples."""
        if not self._job:
            return Diagnosis((), ())
        recipe, calibration = self._job.recipe, self._job.calibration.data
        if samples is None:
            return Diagnosis(self.fidelity, measure_layers(recipe, calibration.spread(_DIAGNOSED_SAMPLES)))
        data = Samples(peek(samples, "diagnosis")[1], calibration.samples.signature, "diagnosis")
        return Diagnosis(self.measure(data), measure_layers(recipe, Subset.of(data, recipe.module)))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.pte)

    @property
    def pte(self) -> bytes:
        return self.program.file.data

    @cached_property
    def program(self) -> Program:
        return describe(self.lowered)

    @cached_property
    def report(self) -> Report:
        return Report(self.program, fidelity=self.fidelity, diagnose=self.diagnose, widenings=self.widenings)

    @cached_property
    def _runner(self) -> Runner:
        return self.new_runner()

    def read(self, samples: Iterable[Any], purpose: str) -> Iterator[list[torch.Tensor]]:
        """Data in any form that calibration takes, as one list of real-valued inputs for each call."""
        return fitted(peek(samples, purpose)[1], signature_of(self.lowered.quantized), purpose)

    def real_runner(self) -> Callable[..., list[np.ndarray]]:
        """Takes and gives real values even with io="int8", and has a state of its own."""
        runner = self.new_runner()

        def run(sample: Sequence[torch.Tensor], observe: Observer | None = None) -> list[np.ndarray]:
            inputs = [
                spec.conform(q.quantize(x.numpy())) if q else x
                for x, q, spec in zip(sample, self.input_quantization, self.inputs)
            ]
            results = as_arrays(runner(inputs, observe))
            return [q.dequantize(y) if q else y for y, q in zip(results, self.output_quantization)]

        return run

    def comparisons(self) -> list[Comparison]:
        made, given = (filter(is_result, outputs(each.graph)) for each in (self.lowered.quantized, self._given))
        steps = (quantization_of(n).scale if isinstance(n, Node) and is_dequantize(n) else None for n in made)
        are_features = (isinstance(node, Node) and family(node) in NORMS for node in given)
        return list(map(Comparison, self.output_names, steps, are_features))

    def _reference(self) -> Run:
        runner = Runner(self._given)
        return lambda sample: as_arrays(runner(sample))

    def new_runner(self) -> Runner:
        """Runs the model on conforming tensors, with a state of its own."""
        outline = self.lowered.outline
        calls = {node: Call(p.tflite, arguments(node)["layout"]) for node, p in zip(outline.calls, self.partitions)}
        quantizers = dict.fromkeys(filter(is_quantize, outline.module.graph.nodes), checked_quantize)
        return Runner(outline.module, {**quantizers, **calls})

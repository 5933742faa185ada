"""Quantizes and lowers a captured model, measures the file, and repairs it until it is good enough."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import GraphModule, Node

from .accuracy.comparison import add_all
from .accuracy.fidelity import MIN_SQNR_DB, OutputFidelity, Widening, shortfalls
from .accuracy.measurement import as_arrays
from .compiled import CompiledModel
from .errors import BudgetError, FidelityError, spelled
from .frontend.normalize import simplified
from .frontend.samples import Samples
from .fx.constants import copied
from .fx.functional import functionalized
from .fx.nodes import origin
from .fx.qdq import is_dequantize
from .partitioner.lowered import Lowered, lower
from .partitioner.options import KeepOnCpu
from .program.payload import MemoryGoal
from .quantizer.emission import emit
from .quantizer.options import Options
from .quantizer.pipeline import Job, run_again, run_steps
from .quantizer.precision.notes import FixedPrecision
from .quantizer.precision.repairs import Action
from .quantizer.precision.rewriting import repaired
from .quantizer.precision.search import Chosen, choose, is_worth_searching
from .quantizer.precision.trials import Score
from .quantizer.subsets import Subset
from .targets import Target

_MOST_ROUNDS = 3  # trials only predict the file, so it may take another search on what the file then gives


@dataclass(frozen=True)
class Compilation:
    target: Target
    keep: KeepOnCpu
    fixed: FixedPrecision
    options: Options
    memory: MemoryGoal

    def best(self, module: GraphModule, samples: Samples) -> CompiledModel:
        quantized, reference, job = self._first(module, samples)
        if not job:
            return CompiledModel(self._lower(quantized), reference, None)
        compiled, repairs = CompiledModel(self._lower(quantized), reference, job, _bargains(job)), list[Widening]()
        for _ in range(_MOST_ROUNDS if self.options.may_search else 0):
            judged = [
                not each.is_dry_run or (self.options.min_sqnr_db or 0) > MIN_SQNR_DB for each in compiled.fidelity
            ]
            score, is_whole = _score(compiled.fidelity, judged), not compiled.lowered.cpu_operators
            if not is_worth_searching(job, score, is_whole):
                break
            if not (chosen := choose(job, partial(_judge, compiled, judged), score, is_whole)):
                break
            job = run_again(job, repaired(job.module, (each.repair for each in chosen)).module)
            repairs += map(_described, chosen)
            try:
                candidate = CompiledModel(self._lower(emit(job.recipe)), reference, job, [*repairs, *_bargains(job)])
            except BudgetError as error:
                if missed := shortfalls(compiled.fidelity, self.options.min_sqnr_db):
                    raise BudgetError(f"In int8 it fits, but loses too much. {missed} Once repaired: {error}") from None
                break
            if _score(candidate.fidelity, judged) <= score:
                break
            compiled = candidate
        self._require_fidelity(compiled)
        return compiled

    def quantized(self, module: GraphModule, samples: Samples) -> GraphModule:
        """The graph that `best` lowers. With nothing to measure, it need not be lowered."""
        graph = (
            self.best(module, samples).lowered.quantized if self.options.may_search else self._first(module, samples)[0]
        )
        graph.recompile()
        return graph

    def _first(self, module: GraphModule, samples: Samples) -> tuple[GraphModule, GraphModule, Job | None]:
        """The graph with no repairs, the model as it was given, and the job, unless the model came quantized."""
        module = functionalized(module)
        reference = copied(module)[0]
        self.fixed.note(module.graph)
        if any(map(is_dequantize, module.graph.nodes)):
            self.keep.require_matches(module.graph)
            return module, reference, None
        data = Subset.of(samples, module)
        job = run_steps(simplified(module, self.keep), data, self.target, self.keep, self.options)
        return emit(job.recipe), reference, job

    def _lower(self, quantized: GraphModule) -> Lowered:
        return lower(quantized, self.target, self.memory, self.keep)

    def _require_fidelity(self, compiled: CompiledModel) -> None:
        options = self.options
        if options.min_sqnr_db is None or not (missed := shortfalls(compiled.fidelity, options.min_sqnr_db)):
            return
        worst, far = compiled.diagnose().worst(3), list(compiled.fidelity[0].far_samples)
        names = [layer.name for layer in worst if layer.operator not in ("input", "state")]
        remedies = {
            f"calibration data without the samples {far}, which lie far outside the rest": bool(far),
            spelled("effort", "accurate"): options.effort == "fast",
            spelled("activations", "auto"): options.activations == "int8",
            f"{spelled('io', 'float')}, so that the first and last layers can be repaired": options.int8_io,
            spelled("keep_on_cpu", list(dict.fromkeys(names))): bool(names),
            "more calibration data, typical and preprocessed as in training": True,
            "quantization-aware training": True,
        }
        lines = [
            f"Quantization loses too much, and no repair is enough. {missed} The worst layers are:",
            *(f"  {layer}" for layer in worst),
            "Try:",
            *(f"  {remedy}" for remedy, applies in remedies.items() if applies),
            f"To go on regardless, pass {spelled('min_sqnr_db', None)}, and score the result with `evaluate`.",
        ]
        error = FidelityError("\n".join(lines))
        error.compiled = compiled
        raise error


def _judge(
    compiled: CompiledModel, judged: Sequence[bool], expected: Sequence[list[Any]], got: Sequence[list[Any]]
) -> Score:
    comparisons = compiled.comparisons()
    for want, have in zip(expected, got):
        add_all(comparisons, as_arrays(want), as_arrays(have))
    return _score([comparison.result() for comparison in comparisons], judged)


def _score(outputs: Sequence[OutputFidelity], judged: Sequence[bool]) -> Score:
    """Scores with an SQNR of 20 dB pick the same index about nine times in ten, which counts as 10 dB."""
    counted = [output for output, counts in zip(outputs, judged) if counts]
    figures = (2 * output.score_db if output.sqnr_db is None else output.sqnr_db for output in counted)
    return Score(min((output.score_db for output in counted), default=math.inf), min(figures, default=math.inf))


def _described(chosen: Chosen) -> Widening:
    repair = chosen.repair
    return Widening(
        _names(repair.nodes[:1] if repair.spread else repair.nodes), repair.action.value, chosen.gain_db, repair.cycles
    )


def _bargains(job: Job) -> list[Widening]:
    return [
        Widening(_names(each.operators), Action.INT16.value, gain_db, each.cycles) for each, gain_db in job.bargains
    ]


def _names(nodes: Sequence[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(place.module or place.operator for place in map(origin, nodes)))

"""Makes candidates for a file's place, measures each as a report would, and takes the first that is no worse."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property

from .. import memory, passes
from ..errors import BudgetError, ToolError, UnsupportedError
from ..ir import Graph
from ..ir.ops import has_calls
from ..program import read_program
from ..program.imported import write_in_place_of
from ..program.payload import MemoryGoal, plan_partitions
from ..report import Report
from ..report.facts import Figures, Rewriting
from ..targets import Target
from ..tflite.tables import tables_of
from ..vendor.arena import file_arena
from .equivalence import differs

_BESIDE = "Variables, other subgraphs and kernels that are not ours"
_LEAST_GAIN = 0.01  # With kernels that we do not know, less may be lost to their scratch.
_NO_GAIN = "no rewrite makes it smaller or faster"


@dataclass(frozen=True)
class Choice:
    data: bytes
    plan: memory.Plan | None
    rewriting: Rewriting


class _Candidate:
    def __init__(self, data: bytes, plan: memory.Plan | None, target: Target, goal: MemoryGoal) -> None:
        self.data, self.plan = data, plan
        self.report = Report(replace(read_program(data, target=target), goal=goal))
        self.model = self.report.program.method("forward").partitions[0].model

    @cached_property
    def figures(self) -> Figures:
        report = self.report
        if report.vela_problem:
            raise ToolError(report.vela_problem.partition("\n")[0])
        cycles = report.estimate.cycles if report.estimate else None
        return Figures(report.ram.arena_bytes or 0, cycles, len(report.cpu_operators), len(self.data))

    @cached_property
    def used_bytes(self) -> int:
        """Of TFLite Micro's arena once it has started, with everything on the CPU."""
        arena = file_arena(self.model, tables_of(self.data))
        return arena.head + arena.tail

    @property
    def fits(self) -> bool:
        ram = self.report.ram
        return not ram.budget_bytes or ram.total_bytes <= ram.budget_bytes


def choose(data: bytes, target: Target, goal: MemoryGoal) -> Choice:
    return _Chooser(data, target, goal).choice()


class _Chooser:
    def __init__(self, data: bytes, target: Target, goal: MemoryGoal) -> None:
        self.data, self.target, self.goal = data, target, goal
        self.original = self.baseline = _Candidate(data, None, target, goal)
        self.model = self.original.model
        self.objections: list[str] = []
        self.over_budget: BudgetError | None = None

    def choice(self) -> Choice:
        obstacle = "a vendor's compiler has made it" if self.model.is_compiled else self.model.obstacle
        if not obstacle and self.model.flaw:
            self.baseline = self.candidate(memory.plan(self.model.graph, self.target))
        if not obstacle and (problem := self.baseline.report.vela_problem):
            if self.goal.sram_budget:
                raise ToolError(problem)
            obstacle = f"only Vela can tell what is better. {problem.splitlines()[0].removesuffix('.')}"
        best = None if obstacle else next(filter(self.is_better, self.candidates()), None)
        best = self.unless_only_planning_is_better(best) if best else self.baseline
        if not best.fits and (self.goal.sram_budget or not obstacle):
            raise self.over_budget or BudgetError(self.does_not_fit(obstacle))
        kept = obstacle or next(iter(self.objections), _NO_GAIN)
        before, after = (None if each.report.vela_problem else each.figures for each in (self.baseline, best))
        if best is self.original:
            return Choice(self.data, None, Rewriting(kept, before, after, ()))
        return Choice(best.data, best.plan, Rewriting("", before, after, tuple(self.notes())))

    def unless_only_planning_is_better(self, best: _Candidate) -> _Candidate:
        """A file that is tiled already can lose a little by being rewritten and reordered."""
        if self.goal.optimize == "speed" or self.target.uses_vela or not best.plan:
            return best
        plan = memory.plan_as_given(self.model.graph, self.target)
        if plan.arena_bytes < best.plan.arena_bytes and self.is_better(plain := self.candidate(plan)):
            return plain
        return best

    def does_not_fit(self, obstacle: str) -> str:
        ram = self.baseline.report.ram
        return (
            f"The model takes {ram.total_bytes:,} bytes of SRAM on {self.target.name}, and only {ram.budget_bytes:,} "
            f"are available. It cannot be made to fit, because {obstacle or next(iter(self.objections), _NO_GAIN)}."
        )

    def notes(self) -> Iterator[str]:
        if self.model.flaw:
            yield f"TFLite Micro cannot run the original, since {self.model.flaw}. It is measured with that mended."
        if not self.baseline.fits:
            yield "The original is over the budget, so fitting came before speed."
        if self.model.has_open_batch:
            yield "The original leaves the size of its batch open. This file is for the size that the original states."
        if len(self.model.decoded) > 1:
            yield "Only the first subgraph is rewritten. The others are as they were."

    def candidate(self, plan: memory.Plan) -> _Candidate:
        # Vela makes a plan of its own, and would copy ours to where it no longer fits.
        data = write_in_place_of(self.data, plan, with_plans=not self.target.uses_vela)
        return _Candidate(data, plan, self.target, self.goal)

    def candidates(self) -> Iterator[_Candidate]:
        """The most ambitious first."""
        seen = set[bytes]()
        for make in self.recipes():
            try:
                candidate = self.candidate(make())
                if candidate.data not in seen and candidate.figures:
                    seen.add(candidate.data)
                    yield candidate
            except BudgetError as error:
                self.over_budget = self.over_budget or error
            except (ToolError, UnsupportedError) as error:
                self.objections.append(f"a rewritten file failed: {str(error).splitlines()[0].removesuffix('.')}")

    @cached_property
    def optimized(self) -> Graph:
        return passes.optimize_imported(self.model.graph, self.target)

    def recipes(self) -> Iterator[Callable[[], memory.Plan]]:
        target, goal = self.target, self.goal
        yield lambda: self.planned(self.optimized, goal)
        if goal.optimize == "memory":
            yield lambda: self.planned(self.optimized, replace(goal, optimize="speed"))
        yield lambda: memory.plan(self.optimized, target)
        yield lambda: memory.plan(passes.lower_imported(self.model.graph, target), target)
        yield lambda: memory.plan(self.model.graph, target)

    def planned(self, graph: Graph, goal: MemoryGoal) -> memory.Plan:
        """The planner knows nothing of what CALLs keep, or of other subgraphs."""
        beside = 0
        if not self.target.uses_vela and (len(self.model.decoded) > 1 or has_calls(graph)):
            plain = memory.plan(graph, self.target)
            beside = max(self.candidate(plain).figures.arena_bytes - plain.arena_bytes, 0)
        (plan,) = plan_partitions([graph], self.target, goal, beside, lambda: beside, _BESIDE)
        return plan

    def is_better(self, candidate: _Candidate) -> bool:
        objection = self.objection(candidate)
        if not objection and differs(self.model.graph, candidate.model.graph):
            objection = "a rewritten file gave other results, which is a bug in nxp-backend"
            warnings.warn(f"Some gains are lost: {objection}.", stacklevel=1)
        self.objections += [objection] * bool(objection)
        return not objection

    def objection(self, candidate: _Candidate) -> str:
        old, new, model = self.baseline.figures, candidate.figures, self.target.cycle_model
        if not candidate.fits:
            return "no rewritten file fits either"
        if not self.baseline.fits:
            return ""
        # Any band costs copies in a cycle model. Asking for memory allows that, if the arena shrinks by more.
        allowed = old.arena_bytes / new.arena_bytes if model and self.goal.optimize == "memory" else 1
        growth = new.arena_bytes - old.arena_bytes
        # Vela's arena is the one that ships. The CPU's gives way to taking operators off the CPU.
        if not (self.target.uses_vela and new.cpu_operators < old.cpu_operators):
            growth = max(growth, candidate.used_bytes - self.baseline.used_bytes)
        if growth > 0:
            return f"rewritten, it would take {growth:,} more bytes of arena"
        if (new.cycles or 0) > (old.cycles or 0) * allowed:
            return f"rewritten, its estimated cycles would grow from {old.cycles or 0:,} to {new.cycles:,}"
        if new.cpu_operators > old.cpu_operators:
            return "rewritten, it would leave more operators on the CPU"
        pairs = [*zip(astuple(new)[:3], astuple(old))]
        pairs += [(candidate.used_bytes, self.baseline.used_bytes)] * (not self.target.uses_vela)
        doubt = _LEAST_GAIN * has_calls(self.model.graph)
        return "" if any(now < (1 - doubt) * then for now, then in pairs if then) else _NO_GAIN

"""From the IR graphs of a method's partitions to the TFLite files that they ship as."""

import json
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Self

from .. import memory, passes, tflite, vendor
from ..errors import BudgetError, FileFormatError, OptionError, ToolError, require_choice, spelled
from ..ir import Graph
from ..targets import Target
from .prefetch import SMALLEST_PIECE, prefetch_bytes, with_narrow_layers

# Under Vela, tiling the zoo's models costs 1.5 to 2.2 times the cycles, so it has to save more than a sliver.
_LEAST_SAVING = 0.05
_TILING_STEP = 0.6
_CPU_OPERATOR_CYCLES = 1e12
_BUFFERS = "ExecuTorch's own buffers, for inputs, outputs and CPU operators,"


@dataclass(frozen=True)
class MemoryGoal:
    """`sram_budget` of None is the target's default."""

    optimize: str = "speed"
    sram_budget: int | None = None
    float_io: bool = True
    # Whether Vela's estimate chooses among the rewrites, and tiling searches further. It is no fact about the file.
    is_thorough: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        require_choice("optimize", self.optimize, "speed", "memory")
        if self.sram_budget is not None and not (isinstance(self.sram_budget, int) and self.sram_budget > 0):
            raise OptionError(f"sram_budget must be a positive number of bytes, not {self.sram_budget!r}.")

    def to_text(self) -> str:
        """For a delegate's compile spec, from which the report and the board files learn it."""
        return json.dumps({key: value for key, value in asdict(self).items() if key != "is_thorough"})

    @classmethod
    def from_text(cls, text: str) -> Self:
        try:
            return cls(**json.loads(text or "{}"))
        except (ValueError, TypeError, RecursionError):
            raise FileFormatError("The .pte is corrupt: its memory options are unreadable.") from None

    def budget(self, target: Target) -> int | None:
        return self.sram_budget or target.sram_budget

    def room(self, target: Target, beside: int = 0) -> int | None:
        """The RAM past which the vendor's compiler should trade speed for memory, with `beside` bytes taken."""
        budget = self.budget(target)
        return 0 if self.optimize == "memory" and target.uses_vela else budget and budget - beside


def plan_partitions(
    graphs: Sequence[Graph],
    target: Target,
    goal: MemoryGoal,
    at_most: int = 0,
    exactly: Callable[[], int] = int,
    beside: str = _BUFFERS,
) -> list[memory.Plan]:
    """Takes optimized graphs. They run one after another, so they can share one arena.

    ExecuTorch's own buffers count towards the budget. `exactly` measures them, which is slow; `at_most` bounds them.
    `beside` is what an error calls them.
    """
    budget = goal.budget(target)
    plans = [_without_budget(graph, target, goal) for graph in graphs]
    if budget is None or _ram(plans, target, goal.room(target, at_most)) + at_most <= budget:
        return plans
    buffers = exactly()
    try:
        if not plans and buffers > budget:
            raise BudgetError("Nothing runs on the NPU.")
        if target.uses_vela:
            return [_tiled_for_vela(*pair, target, goal, budget - buffers) for pair in zip(graphs, plans)]
        return _tiled(graphs, plans, target, goal, budget - buffers)
    except BudgetError as error:
        advice = f" With {spelled('io', 'int8')} they are much smaller." if goal.float_io else ""
        share = f" {beside} take {buffers:,} of them.{advice}" * bool(buffers)
        raise BudgetError(
            f"The model does not fit in {budget:,} bytes of SRAM on {target.name}.{share} {error}"
        ) from None


def _ram(plans: Sequence[memory.Plan], target: Target, room: int | None) -> int:
    """The least that the partitions can run in. Vela makes a plan of its own, so only it can say."""
    if target.uses_vela:
        return vendor.ram_bytes(vendor.compile_for_npu([*map(write_payload, plans)], target, room))
    arena = max((plan.arena_bytes for plan in plans), default=0)
    return arena + prefetch_bytes((plan.graph for plan in plans), target)


def _without_budget(graph: Graph, target: Target, goal: MemoryGoal) -> memory.Plan:
    # Tuning spends operators and memory on speed, so tiling starts from the graph without it.
    if goal.optimize == "memory" and not target.uses_vela:
        return memory.plan(graph, target, "memory", is_thorough=goal.is_thorough)
    asks = goal.is_thorough and target.uses_vela and vendor.vela.is_installed()
    fastest = memory.plan(passes.tune(graph, target, partial(_velas_cycles, target) if asks else None), target)
    if goal.optimize == "speed":
        return fastest
    if not vendor.vela.is_installed():
        warnings.warn(
            f"Without Vela nothing says what tiling saves, so none is done: {vendor.vela.INSTALL}.", stacklevel=1
        )
        return fastest

    def arena(plan: memory.Plan) -> int:
        """Vela fills what fast memory there is, so only the arena shows a saving."""
        return vendor.compile_for_npu([write_payload(plan)], target, 0)[0].arena_bytes

    best, least = fastest, arena(fastest)
    for plan in (memory.plan(graph, target), memory.plan(graph, target, "memory")):
        with suppress(ToolError):
            if (size := arena(plan)) <= (1 - _LEAST_SAVING) * least:
                best, least = plan, size
    return best


def _velas_cycles(target: Target, graph: Graph) -> float:
    """What Vela leaves on the CPU costs it no cycles, but takes far longer than all the rest."""
    try:
        (model,) = vendor.compile_for_npu([write_payload(memory.plan(graph, target))], target)
    except ToolError:
        return math.inf
    return (model.cycles or 0) + _CPU_OPERATOR_CYCLES * len(model.cpu_operators)


def _tiled_for_vela(graph: Graph, plan: memory.Plan, target: Target, goal: MemoryGoal, room: int) -> memory.Plan:
    """Tiles ever further by our own plan's measure, until Vela's figure fits."""
    least, arena, is_last = _ram([plan], target, room), plan.arena_bytes, False
    while least > room and not is_last:
        try:
            plan = memory.plan(graph, target, goal.optimize, arena)
        except BudgetError:
            plan, is_last = memory.plan(graph, target, "memory"), True
        arena = int(_TILING_STEP * plan.arena_bytes)
        with suppress(ToolError):  # Vela overruns its fast memory on some tilings.
            least = min(least, _ram([plan], target, room))
    if least > room:
        raise BudgetError(f"By Vela's figures, the arena and the NPU's fast memory take at least {least:,} bytes.")
    return plan


def _tiled(
    graphs: Sequence[Graph], plans: Sequence[memory.Plan], target: Target, goal: MemoryGoal, room: int
) -> list[memory.Plan]:
    """Where weights pass through SRAM, the arena and their buffer share `room`, and large layers are cut to suit."""
    spare = room - max((plan.arena_bytes for plan in plans), default=0)
    whole = prefetch_bytes(graphs, target)
    piece = whole if whole <= spare else min(whole, max(spare // 2, room // 8, SMALLEST_PIECE))
    while True:
        narrow = [with_narrow_layers(graph, piece, target) for graph in graphs] if piece < whole else graphs
        tried = [p if new is old else _without_budget(new, target, goal) for new, old, p in zip(narrow, graphs, plans)]
        buffer = prefetch_bytes(narrow, target)
        try:
            return [
                plan if plan.arena_bytes + buffer <= room else memory.plan(graph, target, goal.optimize, room - buffer)
                for graph, plan in zip(narrow, tried)
            ]
        except BudgetError as error:
            if piece <= SMALLEST_PIECE:
                weights = f"Weights take {buffer:,} on their way from flash, which the NPU cannot read. " * bool(buffer)
                raise BudgetError(f"{weights}{error}") from None
            piece = SMALLEST_PIECE


def write_payload(plan: memory.Plan) -> bytes:
    return tflite.write(plan.graph, plan.offline, plan.strided)


def with_inputs_merged(payload: bytes, sources: Sequence[object], target: Target) -> bytes:
    """ExecuTorch merges CPU operators that compute the same, and then passes the delegate their result only once."""
    if len(set(sources)) == len(sources):
        return payload
    graph = tflite.read(payload).graph
    first = dict(reversed(list(zip(sources, graph.inputs, strict=True))))
    kept = {tensor: first[source] for source, tensor in zip(sources, graph.inputs)}
    nodes = tuple(replace(node, inputs=tuple(kept.get(t, t) for t in node.inputs)) for node in graph.nodes)
    return write_payload(memory.plan(Graph(tuple(dict.fromkeys(kept.values())), nodes, graph.outputs), target))

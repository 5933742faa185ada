"""Measures one partition."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

from .. import memory
from ..ir import Arena, Graph, Node, Op, Tensor, multiply_adds
from ..ir.ops import has_unquantized_values, operators, results
from ..memory.liveness import Block, aligned, profile
from ..memory.views import interior
from ..program import Partition, Program
from ..targets import Evidence, Target
from ..vendor import VendorModel
from .facts import Fusion, Layer, MemoryPlan, PartitionFacts, Placement
from .ram import arena_bytes, micro_arena

_UNRECORDED = "The copy stays. Only the report of compile says why."


def measure(
    method: str, index: int, partition: Partition, program: Program, by_vela: Mapping[bytes, VendorModel]
) -> PartitionFacts:
    """A `Plan` knows more than a file does: why fusions were skipped, and what tiling cost."""
    model, plan, target = partition.plan or partition.model, partition.plan, program.target
    graph, micro = model.graph, micro_arena(partition, program)
    # A plan that was made and then left out of the file is not shown.
    offline, strided = partition.model.offline and model.offline, partition.model.strided and model.strided
    arena = arena_bytes(partition, program, by_vela, micro)
    if offline and partition.model.is_compiled:
        return _measure_compiled(method, index, partition, micro.head if micro else offline.size, arena)
    live = memory.live_bytes(graph, offline) if offline else _unplanned_live_bytes(graph)
    cycles = target.cycle_model.cycles if target and target.cycle_model else None
    listed = [(node, size) for node, size in zip(graph.nodes, live) if node.op is not Op.RESULT]
    estimates = [cycles(node) if cycles and not has_unquantized_values(node) else None for node, _ in listed]
    if by_vela:
        compiled = by_vela[partition.payload]
        estimates = [
            n for node, n in zip(compiled.source.graph.nodes, compiled.layer_cycles) if node.op is not Op.RESULT
        ]
    return PartitionFacts(
        method,
        index,
        len(partition.payload),
        sum(map(len, {tensor.data.tobytes() for tensor in graph.tensors if tensor.data is not None})),
        micro.head if micro else max(live),
        arena,
        plan.extra_work if plan else None,
        tuple(_layer(n, graph, *row, estimate, target) for n, (row, estimate) in enumerate(zip(listed, estimates))),
        _memory_plan(graph, offline, memory.Addressing.CONTIGUOUS, plan),
        _memory_plan(graph, strided, memory.Addressing.STRIDED, plan),
    )


def _measure_compiled(method: str, index: int, partition: Partition, head: int, arena: int | None) -> PartitionFacts:
    """Of a command stream only the sizes of its memory regions are known."""
    graph = partition.model.graph
    weights = sum(map(len, {node["call"].constants for node in graph.nodes if "call" in node.options}))
    layers = tuple(_layer(number, graph, node, head, None, None) for number, node in enumerate(operators(graph)))
    return PartitionFacts(method, index, len(partition.payload), weights, head, arena, None, layers, None, None)


def _unplanned_live_bytes(graph: Graph) -> list[int]:
    blocks = (Block(*lifetime, 0, aligned(tensor.nbytes)) for tensor, lifetime in memory.lifetimes(graph).items())
    return profile(blocks, len(graph.nodes)).tolist()


def _layer(index: int, graph: Graph, node: Node, live: int, estimate: int | None, target: Target | None) -> Layer:
    weights = sum(tensor.nbytes for tensor in node.inputs if tensor.is_constant)
    output = next(iter(results(node, graph)), node.inputs[-1])
    shape, dtype = output.shape, output.dtype.name
    is_taken = target is not None and node.op in target.operators and not has_unquantized_values(node)
    assumed = target is not None and is_taken and target.evidence(node) in (Evidence.INFERRED, Evidence.ASSUMED)
    return Layer(index, node.name, node.origin, shape, dtype, multiply_adds(node), weights, live, estimate, assumed)


def _memory_plan(
    graph: Graph, arena: Arena | None, rule: memory.Addressing, plan: memory.Plan | None
) -> MemoryPlan | None:
    if arena is None:
        return None
    roles = dict.fromkeys((node.output for node in graph.nodes if arena.is_free(node)), "view")
    roles |= dict.fromkeys(graph.inputs, "input") | dict.fromkeys(graph.outputs, "output")

    numbers = list(accumulate((node.op is not Op.RESULT for node in graph.nodes), initial=-1))  # as operators

    def placement(tensor: Tensor, lifetime: memory.Lifetime) -> Placement:
        view = arena.accessors[tensor]
        first, last = (numbers[step + 1] for step in lifetime)
        return Placement(
            first, last, view.offset, view.end - view.offset, tensor.shape, roles.get(tensor, "activation")
        )

    fusions = _recorded_fusions(plan, rule) if plan else _visible_fusions(graph, arena)
    placements = tuple(placement(tensor, life) for tensor, life in memory.lifetimes(graph).items() if tensor.size)
    return MemoryPlan(arena.size, placements, tuple(replace(f, operator=numbers[f.operator + 1]) for f in fusions))


def _recorded_fusions(plan: memory.Plan, rule: memory.Addressing) -> Iterator[Fusion]:
    for found in plan.fusions:
        if found.rule is rule:
            yield Fusion(
                found.operator, found.origin, str(found.kind), str(found.outcome), found.reason, found.bytes_saved
            )


def _visible_fusions(graph: Graph, arena: Arena) -> Iterator[Fusion]:
    for index, node in enumerate(graph.nodes):
        if node.op.name not in memory.Kind.__members__:
            continue
        if node.op is Op.PAD:
            source = node.inputs[0]
            if arena.accessors.get(source) != interior(node)(arena.accessors[node.output]):
                continue
            saved, made = source.nbytes, "The input is written between the borders."
        elif node.op is Op.CONCATENATION:
            copied = [part.nbytes for part, _ in arena.moves(node)]
            saved = node.output.nbytes - sum(copied)
            made = f"{len(node.inputs) - len(copied)} of {len(node.inputs)} inputs lie inside the output."
        else:
            saved, made = node.output.nbytes * arena.is_free(node), "The output is a view of its source."
        outcome, reason = (memory.Outcome.MADE, made) if saved else (memory.Outcome.SKIPPED, _UNRECORDED)
        yield Fusion(index, node.origin, str(memory.Kind[node.op.name]), str(outcome), reason, saved)

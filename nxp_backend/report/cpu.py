"""Measures the CPU's part of a program, in the one TFLite file that holds all of it."""

from .. import memory
from ..errors import NxpError
from ..ir import Node, multiply_adds
from ..ir.ops import MOVES, has_unquantized_values, operators
from ..program import File, Program
from ..whole import whole_method
from .facts import CpuShare
from .ram import arena_bytes, ask_vela, micro_arena, total_ram


def cpu_share(program: Program) -> CpuShare | str:
    """Or why there can be no such file."""
    try:
        method = whole_method(program)
    except NxpError as error:
        return str(error)
    (partition,) = method.partitions
    file = File(partition.payload, None)
    whole = Program({method.name: method}, program.target, lambda: file, program.goal, is_tflite=program.is_tflite)
    by_vela = ask_vela(whole)[0]
    ram = total_ram(whole, by_vela, 0, arena_bytes(partition, whole, by_vela, micro_arena(partition, whole)))
    graph, offline = partition.model.graph, partition.model.offline
    on_cpu = [node for node in operators(graph) if has_unquantized_values(node)]
    own, total = (sum(map(_operations, nodes)) for nodes in (on_cpu, operators(graph)))
    live = zip(graph.nodes, memory.live_bytes(graph, offline) if offline else ())
    return CpuShare(
        len(on_cpu),
        sum(map(multiply_adds, on_cpu)),
        own,
        own / (total or 1),
        max((size for node, size in live if has_unquantized_values(node)), default=None),
        ram.arena_bytes,
        ram.arena_bytes and ram.total_bytes,
        len(partition.payload),
    )


def _operations(node: Node) -> int:
    """One for each multiply-add, or else for each value computed on. Moving values is not counted."""
    return multiply_adds(node) or (node.op not in MOVES) * max(x.size for x in (*node.activations, node.output))

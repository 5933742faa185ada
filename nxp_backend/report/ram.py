"""The RAM that a program takes on its chip."""

from collections.abc import Mapping

from .. import memory, vendor
from ..errors import NxpError
from ..program import Partition, Program
from ..program.prefetch import prefetch_bytes
from ..tflite.tables import tables_of
from ..vendor import VendorModel
from ..vendor.arena import file_arena
from .facts import Ram


def ask_vela(program: Program) -> tuple[dict[bytes, VendorModel], str]:
    """What Vela makes of each payload, on a chip that it compiles for. Or nothing, and why not."""
    chip, partitions = program.target, _partitions(program)
    payloads = [partition.payload for partition in partitions if not partition.model.is_compiled]
    if not (chip and chip.uses_vela and payloads):
        return {}, ""
    room = program.goal.room(chip, program.file.planned_bytes or 0)
    try:
        return dict(zip(payloads, vendor.compile_for_npu(payloads, chip, room))), ""
    except NxpError as error:
        return {}, str(error)


def micro_arena(partition: Partition, program: Program) -> memory.MicroArena | None:
    """On the CPU, or for a `.tflite` that is compiled already, on its NPU."""
    model = partition.model
    if program.is_tflite:
        return file_arena(model, tables_of(partition.payload))
    if partition.plan or model.is_compiled or not model.offline:
        return partition.plan.micro if partition.plan else None
    return memory.micro_arena(model.graph, model.offline)


def arena_bytes(
    partition: Partition, program: Program, by_vela: Mapping[bytes, VendorModel], micro: memory.MicroArena | None
) -> int | None:
    """Enough for TFLite Micro to allocate, if that is known. Vela has no use for our plan."""
    if program.target and program.target.uses_vela and not partition.model.is_compiled:
        return by_vela[partition.payload].arena_bytes if by_vela else None
    return micro.needed if micro else None


def total_ram(program: Program, by_vela: Mapping[bytes, VendorModel], activations: int, arena: int | None) -> Ram:
    """`activations` stands in for an arena that is not known."""
    chip, partitions, file = program.target, _partitions(program), program.file
    fast = max((model.fast_memory_bytes or 0 for model in by_vela.values()), default=None)
    total = (arena or activations) + (file.planned_bytes or 0) + (fast or 0)
    budget = program.goal.budget(chip) if chip else None
    weights, fetches = None, False
    if chip and partitions and not chip.npu_reads_flash:
        fetches = budget is not None and total + len(file.data) > budget
        weights = prefetch_bytes((p.model.graph for p in partitions), chip) if fetches else len(file.data)
    sram = chip.sram_bytes if chip else None
    return Ram(activations, arena, file.planned_bytes, fast, weights, fetches, total + (weights or 0), budget, sram)


def _partitions(program: Program) -> list[Partition]:
    return [p for method in program.working_methods for p in method.partitions if p.model.graph.nodes]

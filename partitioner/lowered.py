"""Lowers a quantized ATen graph: what `compile` and `to_edge_transform_and_lower` both do."""

from dataclasses import dataclass

from torch.fx import GraphModule

from ..fx.constants import Constants
from ..fx.runner import seeded
from ..program import CpuOperator
from ..program.payload import MemoryGoal
from ..targets import Target
from .cleanup import clean_up
from .cpu_kernels import doubtful_operators, use_available_kernels
from .int8_io import Encodings, no_encodings, strip_boundary_quantization
from .options import KeepOnCpu
from .outline import Boundaries, Outline
from .payload import LoweredPartition, build
from .selection import select


@dataclass(frozen=True, eq=False)
class Lowered:
    target: Target
    goal: MemoryGoal
    quantized: GraphModule
    outline: Outline
    partitions: list[LoweredPartition]
    cpu_operators: list[CpuOperator]
    encodings: tuple[Encodings, Encodings]  # of the inputs and outputs

    def require_kernels(self) -> None:
        """Refuses a program that ExecuTorch could not lower or load."""
        with seeded(0):  # trying an operator draws random numbers
            if doubtful_operators(self.outline.module):
                from .program import require_kernels

                require_kernels(self.outline.module, self.target)


def lower(quantized: GraphModule, target: Target, goal: MemoryGoal, keep: KeepOnCpu) -> Lowered:
    """`quantized` must be functionalized, and is cleaned up in place."""
    clean_up(quantized)
    constants = Constants(quantized)
    constants.fold()
    selection = select(quantized.graph, constants, target, keep, Boundaries(quantized))
    outline = Outline(quantized, selection)
    use_available_kernels(outline.module)
    module, on_cpu = outline.module, selection.cpu_operators
    encodings = no_encodings(module) if goal.float_io else strip_boundary_quantization(module, on_cpu)

    def buffer_bytes() -> int:
        from .program import planned_bytes, to_executorch

        return planned_bytes(to_executorch(outline.module, target))

    partitions = build(list(selection.conversions.values()), target, goal, outline.buffer_bytes_at_most(), buffer_bytes)
    outline.fill([partition.tflite for partition in partitions])
    return Lowered(target, goal, quantized, outline, partitions, selection.cpu_operators, encodings)

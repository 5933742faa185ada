"""What a chip can run, and the sentence that says why it cannot run something."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal

from ..ir import Node, Op
from ..ir.ops import ELEMENTWISE, RESIZES, WINDOWED
from ..refusals import Code, Refusal
from .cycles import CycleModel
from .limits import Limit, first_breach, is_int16
from .micro import KERNEL_LIMITS

# What the firmware around the model is assumed to need: stacks, drivers, input buffers and ExecuTorch's own structures.
FIRMWARE_RESERVE = 96 * 1024


class Evidence(StrEnum):
    DOCUMENTED = auto()  # the vendor says so, in a manual or in its own backend's source
    OBSERVED = auto()  # the vendor's compiler was seen to take it
    INFERRED = auto()  # documented for another NPU of the family, which has the same compiler
    ASSUMED = auto()


@dataclass(frozen=True)
class Support:
    """One operator on one chip."""

    limits: tuple[Limit, ...] = ()
    evidence: Evidence = Evidence.DOCUMENTED
    int16: Evidence | None = None  # None where it takes only int8
    proven: tuple[Limit, ...] = ()  # past these it is only assumed, so another form is preferred


@dataclass(frozen=True)
class Strides:
    """The operators that read and write views with gaps between rows or pixels. The last axis is always dense."""

    operators: frozenset[Op] = WINDOWED | ELEMENTWISE | RESIZES | {Op.PAD, Op.TRANSPOSE_CONV}
    evidence: Evidence = Evidence.ASSUMED


@dataclass(frozen=True)
class Compiler:
    """The vendor's tool, and the arguments that tell it the chip."""

    name: Literal["Vela", "Neutron"]
    arguments: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    chip: str
    npu: str
    operators: Mapping[Op, Support]
    compiler: Compiler
    runtimes: tuple[str, ...]  # that have a driver for the NPU
    macs_per_cycle: int
    clock_hz: int
    sram_bytes: int | None  # None where the arena is in DRAM
    flash_bytes: int | None = None
    npu_reads_flash: bool = True  # or else weights lie in SRAM, or pass through it
    needs_uncached_arena: bool = False
    linux_delegate: str = ""  # the library that LiteRT loads
    strides: Strides = Strides()
    cycle_model: CycleModel | None = None

    @property
    def uses_vela(self) -> bool:
        return self.compiler.name == "Vela"

    @property
    def sram_budget(self) -> int | None:
        """What a model may take by default."""
        return self.sram_bytes and self.sram_bytes - FIRMWARE_RESERVE

    def limits(self, op: Op) -> tuple[Limit, ...]:
        return KERNEL_LIMITS[op] + self.operators[op].limits

    def evidence(self, node: Node) -> Evidence:
        """What says that this chip runs a node that it does not refuse."""
        support = self.operators[node.op]
        if first_breach(support.proven, node, self.name):
            return Evidence.ASSUMED
        return support.int16 if support.int16 and is_int16(node) else support.evidence

    def assumes(self, node: Node) -> bool:
        """Whether the chip takes the node with nothing to show that it runs."""
        return node.op in self.operators and self.evidence(node) is Evidence.ASSUMED and not self.refusal(node)

    def demands(self, op: Op, limit: Limit) -> bool:
        return op in self.operators and limit in self.limits(op)

    def refusal(self, node: Node) -> Refusal | None:
        """Why this chip cannot run the node, or None if it can."""
        support = self.operators.get(node.op)
        if support is None:
            return Refusal(Code.NO_OPERATOR, f"{self.name} has no {node.name}")
        if node.output.dtype == "uint8" and node.op not in (Op.QUANTIZE, Op.RESHAPE):
            return Refusal(Code.NO_OPERATOR, f"{self.name} has no uint8 {node.op}")
        if not support.int16 and is_int16(node):
            return Refusal(Code.NO_INT16, f"{self.name} has no int16 {node.op}")
        return first_breach(self.limits(node.op), node, self.name)

"""What a chip can run, and the sentence that says why it cannot run something."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum, auto

from ..ir import Node, Op
from ..ir.ops import BINARY, RESIZES, UNARY, WINDOWED
from .limits import FORMAT_LIMITS, Limit


class Evidence(StrEnum):
    DOCUMENTED = auto()
    OBSERVED = auto()
    ASSUMED = auto()


@dataclass(frozen=True)
class Support:
    """One operator on one chip."""

    limits: tuple[Limit, ...] = ()
    evidence: Evidence = Evidence.DOCUMENTED
    int16: bool = False


@dataclass(frozen=True)
class Strides:
    """The operators that read and write views with gaps between rows or pixels. The last axis is always dense."""

    operators: frozenset[Op] = WINDOWED | UNARY | BINARY | RESIZES | {Op.PAD, Op.TRANSPOSE_CONV}
    evidence: Evidence = Evidence.ASSUMED


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    chip: str
    npu: str
    operators: Mapping[Op, Support]
    macs_per_cycle: int
    clock_hz: int
    sram_bytes: int | None  # None where the arena is in DRAM
    flash_bytes: int | None = None
    strides: Strides = Strides()

    def limits(self, op: Op) -> tuple[Limit, ...]:
        return FORMAT_LIMITS.get(op, ()) + self.operators[op].limits

    def demands(self, op: Op, limit: Limit) -> bool:
        return op in self.operators and limit in self.limits(op)

    def refusal(self, node: Node) -> str | None:
        """Why this chip cannot run the node, or None if it can."""
        support = self.operators.get(node.op)
        if support is None:
            return f"{self.name} has no {node.op}"
        if not support.int16 and any(t.dtype == "int16" for t in (*node.inputs, node.output)):
            return f"{self.name} has no int16 {node.op}"
        for limit in self.limits(node.op):
            if (found := limit.breach(node)) is not None:
                return f"{node.op} on {self.name} needs {limit.demand}, but has {found}"
        return None

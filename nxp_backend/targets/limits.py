"""Limits that decide, explain and document themselves, and those that TFLite Micro sets for every chip."""

from collections.abc import Callable
from dataclasses import dataclass

from ..ir import Node, Op
from ..ir.ops import BINARY, REDUCTIONS, RESIZES


@dataclass(frozen=True)
class Limit:
    """`breach` gives the offending value, or None when the node is within the limit."""

    demand: str
    breach: Callable[[Node], object | None]


def limit(demand: str, value: Callable[[Node], object], holds: Callable[[Node], bool]) -> Limit:
    return Limit(demand, lambda node: None if holds(node) else value(node))


def at_most(what: str, bound: int, measure: Callable[[Node], int]) -> Limit:
    return limit(f"{what} of at most {bound}", measure, lambda node: measure(node) <= bound)


def rank_at_most(bound: int) -> Limit:
    return at_most("a rank", bound, lambda node: max(t.rank for t in (*node.inputs, node.output)))


def input_shapes(node: Node) -> str:
    return " and ".join(str(list(t.shape)) for t in node.inputs)


def largest_stride(node: Node) -> int:
    return max(node["stride"])


def resize_factors(node: Node) -> tuple[float, ...]:
    ends = int(node["align_corners"])
    sizes = zip(node.inputs[0].shape[1:3], node["size"])
    return tuple(1.0 if old == new else (new - ends) / (old - ends) if old > ends else 0.0 for old, new in sizes)


SAME_QUANTIZATION = limit(
    "equal input and output quantization",
    lambda node: " against ".join(dict.fromkeys(str(t.quantization) for t in (*node.inputs, node.output))),
    lambda node: all(t.quantization == node.output.quantization for t in node.inputs),
)

FORMAT_LIMITS: dict[Op, tuple[Limit, ...]] = {
    **dict.fromkeys(BINARY | REDUCTIONS | {Op.SLICE, Op.PAD, Op.MIRROR_PAD, Op.TRANSPOSE}, (rank_at_most(5),)),
    **dict.fromkeys(RESIZES | {Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D}, (SAME_QUANTIZATION,)),
    **dict.fromkeys([Op.MAXIMUM, Op.MINIMUM, Op.REDUCE_MAX, Op.REDUCE_MIN], (rank_at_most(5), SAME_QUANTIZATION)),
    Op.PRELU: (rank_at_most(4),),
    Op.CONCATENATION: (rank_at_most(6),),
    Op.RESHAPE: (rank_at_most(6),),
}

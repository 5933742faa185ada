"""Leaves in float the operators whose calibrated ranges show that int8 would ruin them, for `compile` and PT2E."""

from collections.abc import Iterator, Mapping

from torch.fx import GraphModule, Node

from ..converters.driver import is_move
from ..converters.float_fallback import float_fallbacks
from ..converters.pointwise import is_inside_function
from ..fx.constants import Constants
from ..fx.nodes import aten, first_input, float_reason, is_float, is_getitem, leave_in_float
from ..refusals import Code, Refusal
from .ranges import Range, hull

Ranges = Mapping[Node, Range]
_NOT_FINITE = Refusal(Code.NOT_FINITE, "it met NaN or infinity in calibration, or a number too large for any scale")
_UNLIKE_PARTS = Refusal(Code.UNLIKE_PARTS, "one scale would erase its smallest part, so the parts are joined in float")
_AS_GOOD_AS_INFINITE = 1e30  # as where the least float stands for minus infinity
_WIDEST_RATIO = 8  # three of the eight bits


def fall_back_to_float(module: GraphModule, constants: Constants, ranges: Ranges) -> None:
    """The first reason for an operator stands. A tensor that has no range is not judged."""
    ranges = {node: span for node, span in ranges.items() if not is_inside_function(node)}
    for guard in (_not_finite, lambda *given: float_fallbacks(*given).items(), _unlike_parts):
        for node, reason in guard(module, constants, ranges):
            leave_in_float(node, float_reason(node) or reason)


def output_concatenations(module: GraphModule) -> dict[Node, list[Node]]:
    """Each concatenation whose values only move on to outputs, with the operators that move them, itself first."""
    tails: dict[Node, list[Node]] = {module.graph.output_node(): []}
    for node in reversed(module.graph.nodes):
        if not float_reason(node) and is_move(node) and all(user in tails for user in node.users):
            tails[node] = list(dict.fromkeys([node, *(later for user in node.users for later in tails[user])]))
    return {node: tail for node, tail in reversed(tails.items()) if node.target is aten.cat.default and is_float(node)}


def _not_finite(module: GraphModule, constants: Constants, ranges: Ranges) -> Iterator[tuple[Node, Refusal]]:
    for tensor, (low, high) in ranges.items():
        if not high - low < _AS_GOOD_AS_INFINITE and tensor not in constants:
            for node in (first_input(tensor) if is_getitem(tensor) else tensor, *tensor.users):
                yield node, _NOT_FINITE


def _unlike_parts(module: GraphModule, constants: Constants, ranges: Ranges) -> Iterator[tuple[Node, Refusal]]:
    """As where boxes are joined to scores."""
    for joined, tail in output_concatenations(module).items():
        spans = [hull([ranges.get(part), (0.0, 0.0)]) for part in joined.all_input_nodes]
        low, high = hull(spans)
        if any(0 < top - bottom < (high - low) / _WIDEST_RATIO for bottom, top in spans):
            yield from ((node, _UNLIKE_PARTS) for node in tail)

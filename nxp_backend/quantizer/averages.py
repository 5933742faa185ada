"""Averages that make a model's output, and are too small for the scale of their input."""

from collections.abc import Mapping

from torch.fx import Node

from ..converters.driver import converter_of, refusal, rule_of
from ..converters.registry import Kind
from ..fx.constants import Constants
from ..fx.nodes import first_input, float_reason
from ..ir import Quantization
from ..targets import Target
from .encodings import covering
from .ranges import Range
from .scheme import averages

_WIDEST_RATIO = 8  # three of the eight bits


def drowned_averages(target: Target, constants: Constants, ranges: Mapping[Node, Range]) -> set[Node]:
    """Those that should have a scale of their own. Inside a model, only the measured noise can say if that pays."""
    return {
        node
        for node in ranges
        if node not in constants
        and converter_of(node)
        and not float_reason(node)
        and averages(node)
        and _is_returned(node)
        and covering(*ranges[node]).scale * _WIDEST_RATIO < covering(*ranges[first_input(node)]).scale
        and not refusal(node, target, constants, wanted=Quantization.of(1 / 1024))
    }


def _is_returned(node: Node) -> bool:
    return all(
        user.op == "output"
        or (converter_of(user) and rule_of(user).kind in (Kind.MOVES, Kind.RENAMES) and _is_returned(user))
        for user in node.users
    )

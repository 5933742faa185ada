"""The values that each tensor takes in calibration, and which of them its scale has to cover."""

import math
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from ..converters.driver import converter_of, rule_of
from ..converters.pointwise import evaluate, is_pointwise, is_uniform
from ..converters.registry import Kind
from ..fx.constants import Constants
from ..fx.nodes import is_float

Range = tuple[float, float]
_LONGEST_FUNCTION = 16  # operators


def constant_ranges(module: GraphModule, constants: Constants) -> dict[Node, Range]:
    floats = (node for node in module.graph.nodes if node in constants and is_float(node))
    return {node: range_of(constants[node]) for node in floats if constants[node].numel()}


def range_of(value: torch.Tensor) -> Range:
    low, high = map(float, torch.aminmax(value.permute(value.dim_order())))
    return (-math.inf, math.inf) if math.isnan(low) else (low, high)


def hull(ranges: Iterable[Range | None]) -> Range:
    lows, highs = zip(*filter(None, ranges))
    return min(lows), max(highs)


def unsaturated(tensor: Node, span: Range, constants: Constants) -> Range:
    """Bounds beyond which the readers of `tensor` give the same results, such as -3 before a hardswish.

    A side on which they are still changing at the end of `span` is infinite.
    """
    body = function_of(tensor, constants)
    # An input's quantization would take over a clamp's work, and might leave the partition with none.
    only_clamped = tensor.op == "placeholder" and all(rule_of(node).kind is Kind.CLAMPS for node in body)
    if not body or only_clamped or span[0] == span[1]:
        return -math.inf, math.inf
    # Dense near zero, where activation functions bend, however far the span reaches.
    grid = torch.linspace(math.asinh(span[0]), math.asinh(span[1]), 1024).sinh()
    values = evaluate(body, constants, grid)
    results = torch.stack([values[node] for node in body if not values.keys() >= node.users.keys()])
    tolerance = (results.amax(1, True) - results.amin(1, True)).clamp(max=4) / 1024
    if not results.isfinite().all():
        return -math.inf, math.inf

    def flat_run(curves: torch.Tensor) -> int:
        return int(((curves - curves[:, :1]).abs() <= tolerance).all(0).cumprod(0).sum())

    below, above = flat_run(results), flat_run(results.flip(1))
    least = len(grid) // 16  # every smooth function is flat for a few points
    if below + above >= len(grid):
        return -math.inf, math.inf
    return float(grid[below - 1]) if below > least else -math.inf, float(grid[-above]) if above > least else math.inf


def function_of(tensor: Node, constants: Constants) -> list[Node]:
    """The operators that depend on `tensor` alone, element by element, if nothing else reads it."""
    inside = [tensor]
    for known in inside:
        for user in known.users:
            fits = user not in inside and len(inside) <= _LONGEST_FUNCTION and _runs_pointwise(user)
            if fits and all(n in inside or (n in constants and is_uniform(constants[n])) for n in user.all_input_nodes):
                inside.append(user)
    return inside[1:] if all(user in inside for user in tensor.users) else []


def _runs_pointwise(node: Node) -> bool:
    kind = rule_of(node).kind if converter_of(node) and is_float(node) else Kind.RENAMES
    return kind is Kind.CLAMPS or (kind is not Kind.RENAMES and is_pointwise(node))

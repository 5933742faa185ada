"""Which operators treat a tensor's last axis as a whole, so that a linear map along it can be moved past them."""

from collections.abc import Callable

import torch
from torch.fx import Node

from ..fx.nodes import aten, example, family, first_input, has_static_shape, is_float
from ..fx.runner import call, seeded

RowMap = Callable[[torch.Tensor], torch.Tensor]
NORMS = {aten.layer_norm, aten.rms_norm}
RESHAPES = {aten.reshape, aten.view, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze}
SHUFFLES = {aten.transpose, aten.permute, aten.select, aten.slice, aten.roll, aten.clone, aten.contiguous}
_LINEAR = {aten.add, aten.sub, aten.mul, aten.div, aten.cat, aten.stack, aten.expand, aten.pad, aten.mean, aten.sum}


def has_rows(node: Node, width: int) -> bool:
    """Whether its last axis is one row of that width, or several side by side."""
    return (
        is_float(node) and has_static_shape(node) and example(node).dim() > 0 and example(node).shape[-1] % width == 0
    )


def axis_before_reshape(node: Node, axis: int) -> int | None:
    """Which axis of its input becomes this one, whole."""
    old, new = example(first_input(node)).shape, example(node).shape
    return next((i for i, n in enumerate(old) if (n, old[:i].numel()) == (new[axis], new[:axis].numel())), None)


def commutes(node: Node, width: int, before: RowMap, after: RowMap) -> bool:
    """Whether mapping its inputs' rows by `before` maps its result's by `after`. Trying it covers every spelling."""
    sources = node.all_input_nodes
    if family(node) not in NORMS | RESHAPES | SHUFFLES | _LINEAR or not has_rows(node, width):
        return False
    if not all(is_float(source) and has_static_shape(source) for source in sources):
        return False
    rows = [source for source in sources if has_rows(source, width)]
    if not rows or any(example(source).shape[-1] > example(node).shape[-1] for source in rows):
        return False
    with seeded(0):
        plain = {source: torch.rand(example(source).shape) + 0.5 for source in sources}
    mapped = plain | {source: each_row(before, plain[source], width) for source in rows}
    expected, got = each_row(after, call(node, plain.__getitem__), width), call(node, mapped.__getitem__)
    return bool((got - expected).norm() <= 1e-4 * expected.norm())


def each_row(function: RowMap, x: torch.Tensor, width: int) -> torch.Tensor:
    return function(x.unflatten(-1, (-1, width))).flatten(-2)

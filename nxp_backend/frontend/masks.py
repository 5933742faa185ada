"""Finds the masks that are put on scores before a softmax, however they are spelt."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ..converters.attention import HIDING, PREPARES_MASK, masked
from ..converters.pointwise import is_pointwise
from ..fx.constants import Constants
from ..fx.copies import is_cast
from ..fx.nodes import aten, example, family, leave_in_float
from ..fx.tracing import expand, is_constant
from ..partitioner.options import KeepOnCpu
from .driver import rewrite
from .rows import RESHAPES

RESHAPES_AND_COPIES = RESHAPES | {aten.clone, aten.contiguous}
_MOVES = RESHAPES_AND_COPIES | {aten.expand, aten.slice, aten.repeat}
_PRODUCTS = {aten.matmul, aten.bmm, aten.einsum}
_HUGE = 1000  # code that has no use for infinity hides with -1e4, -1e9 or the least float


@rewrite(aten.masked_fill, aten.add, aten.where)
def bound_mask(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: softmax(scores with minus infinity, or nearly, in places).  After: softmax(`masked` scores)."""
    if not goes_only_to_softmax(node):
        return
    operands = [each for each in node.all_input_nodes if each not in constants]
    if family(node) is not aten.add or len(operands) < 2 or node.kwargs:
        return expand(node, _MASKINGS[family(node)], constants)
    for scores, mask in (operands, operands[::-1]):
        makers, sources = _making(mask, constants)
        is_given = all(each.op == "placeholder" for each in sources)
        is_attention = any(family(each) in _PRODUCTS for each in _making(scores, constants)[1])
        if is_given and (is_attention or any(_has_huge_number(each, constants) for each in makers)):
            for each in makers:
                leave_in_float(each, PREPARES_MASK)
            node.args = scores, mask
            return expand(node, masked, constants)


def _making(result: Node, constants: Constants) -> tuple[set[Node], set[Node]]:
    """The pointwise operators and moves that make it, and the tensors that they start from."""
    makers, sources, pending = set[Node](), set[Node](), [result]
    while pending:
        node = pending.pop()
        if node.op != "call_function" or not (is_pointwise(node) or is_cast(node) or family(node) in _MOVES):
            sources.add(node)
        elif node not in makers:
            makers.add(node)
            pending += [each for each in node.all_input_nodes if each not in constants]
    return makers, sources


def _has_huge_number(node: Node, constants: Constants) -> bool:
    sizes = [constants[each].float().abs().max() for each in node.all_input_nodes if each in constants]
    return max([0, *sizes, *(abs(each) for each in node.args if isinstance(each, int | float))]) >= _HUGE


def _hides(value: torch.Tensor | float) -> bool:
    value = torch.as_tensor(value)
    return is_constant(value) and bool(value.max() <= HIDING)


def _added(x: torch.Tensor, y: torch.Tensor | float, alpha: float = 1) -> torch.Tensor:
    scores, mask = (torch.as_tensor(y), x) if is_constant(x) else (x, torch.as_tensor(y))
    return masked(scores, mask) if alpha == 1 and is_constant(mask) and _hides(mask.min()) else NotImplemented


def _chosen(condition: torch.Tensor, x: Any, y: Any) -> torch.Tensor:
    scores, other = (y, x) if _hides(x) else (x, y)
    fits = _hides(other) and isinstance(scores, torch.Tensor) and scores.dim()
    return masked(scores, condition, hides=other is x) if fits else NotImplemented


_MASKINGS: dict[Any, Callable[..., torch.Tensor]] = {
    aten.add: _added,
    aten.where: _chosen,
    aten.masked_fill: lambda x, mask, value: _chosen(mask, value, x),
}


def goes_only_to_softmax(node: Node) -> bool:
    def reads_rows(user: Node) -> bool:
        if family(user) in RESHAPES_AND_COPIES:
            return example(user).shape[-1:] == example(node).shape[-1:] and goes_only_to_softmax(user)
        return family(user) in (aten.softmax, aten._softmax) and user.args[1] in (-1, example(user).dim() - 1)

    return example(node).dim() > 0 and all(map(reads_rows, node.users))
